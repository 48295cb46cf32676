//! Reads a crate's modules: what each defines, and what each mentions.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use proc_macro2::{Delimiter, Ident, TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, ExprLit, Item, ItemMod, Lit, Meta, Token, Type, UseTree, Visibility};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModuleId(usize);

/// A path, and the line that it is written on.
pub struct Mention {
    pub path: Vec<String>,
    pub line: usize,
}

/// One name that a `use` binds.
pub struct Use {
    pub name: String,
    pub target: Mention,
    pub is_private: bool,
}

/// A function of an `impl` block, or a call of one through `self` or `Self`.
pub struct Method {
    pub of: Vec<String>,
    pub name: String,
    pub line: usize,
}

#[derive(Default)]
pub struct Module {
    pub name: String,
    /// Relative to the workspace. An inline module has its parent's.
    pub file: PathBuf,
    pub parent: Option<ModuleId>,
    pub children: BTreeMap<String, ModuleId>,
    pub items: BTreeSet<String>,
    /// Whether a macro is called among the items, and so may define others.
    pub has_generated_items: bool,
    pub macros: BTreeSet<String>,
    /// A `use` inside a function counts for the whole module.
    pub uses: Vec<Use>,
    pub globs: Vec<Mention>,
    pub paths: Vec<Mention>,
    pub macro_calls: Vec<Mention>,
    pub methods: Vec<Method>,
    pub method_calls: Vec<Method>,
    /// The lines that hold a raw pointer type.
    pub raw_pointers: BTreeSet<usize>,
}

impl Module {
    pub fn use_of(&self, name: &str) -> Option<&Use> {
        self.uses.iter().find(|it| it.name == name)
    }
}

pub struct Tree(Vec<Module>);

impl Index<ModuleId> for Tree {
    type Output = Module;

    fn index(&self, id: ModuleId) -> &Module {
        &self.0[id.0]
    }
}

impl Tree {
    pub const ROOT: ModuleId = ModuleId(0);

    pub fn read(workspace: &Path, file: &Path) -> Result<Self> {
        let mut tree = Self(vec![Module {
            file: file.into(),
            ..Module::default()
        }]);
        let items = parse(workspace, file)?;
        tree.fill(workspace, Self::ROOT, &items, &file.with_file_name(""))?;
        Ok(tree)
    }

    pub fn ids(&self) -> impl Iterator<Item = ModuleId> + use<> {
        (0..self.0.len()).map(ModuleId)
    }

    /// The modules from the crate's root down to this one.
    pub fn lineage(&self, id: ModuleId) -> Vec<ModuleId> {
        let mut lineage: Vec<_> = std::iter::successors(Some(id), |&id| self[id].parent).collect();
        lineage.reverse();
        lineage
    }

    /// The name of the top module that holds this one. The root is in none.
    pub fn top(&self, id: ModuleId) -> Option<&str> {
        Some(&self[*self.lineage(id).get(1)?].name)
    }

    /// The module whose file this one is written in.
    pub fn file_owner(&self, id: ModuleId) -> ModuleId {
        match self[id].parent {
            Some(parent) if self[parent].file == self[id].file => self.file_owner(parent),
            _ => id,
        }
    }

    /// `folder` is where the files of the module's children lie.
    fn fill(
        &mut self,
        workspace: &Path,
        id: ModuleId,
        items: &[Item],
        folder: &Path,
    ) -> Result<()> {
        for item in items.iter().filter(|item| !is_test(attributes(item))) {
            if let Item::Mod(child) = item {
                self.add_child(workspace, id, child, folder)?;
                continue;
            }
            let module = &mut self.0[id.0];
            module.items.extend(name(item).map(Ident::to_string));
            if let Item::Macro(call) = item
                && call.ident.is_none()
            {
                module.has_generated_items = true;
            }
            Scanner {
                module,
                self_type: None,
            }
            .visit_item(item);
        }
        Ok(())
    }

    fn add_child(
        &mut self,
        workspace: &Path,
        parent: ModuleId,
        child: &ItemMod,
        folder: &Path,
    ) -> Result<()> {
        let name = child.ident.to_string();
        let mut inner = folder.join(&name);
        let mut file = self[parent].file.clone();
        let parsed;
        let items = if let Some((_, items)) = &child.content {
            items
        } else {
            if let Some(path) = path_attribute(&child.attrs) {
                file.set_file_name(path);
                inner = file.with_file_name("");
            } else if workspace.join(&inner).join("mod.rs").exists() {
                file = inner.join("mod.rs");
            } else {
                file = inner.with_extension("rs");
            }
            parsed = parse(workspace, &file)?;
            &parsed
        };
        let id = ModuleId(self.0.len());
        self.0[parent.0].children.insert(name.clone(), id);
        self.0.push(Module {
            name,
            file,
            parent: Some(parent),
            ..Module::default()
        });
        self.fill(workspace, id, items, &inner)
    }
}

fn parse(workspace: &Path, file: &Path) -> Result<Vec<Item>> {
    let text = std::fs::read_to_string(workspace.join(file))
        .with_context(|| format!("cannot read {}", file.display()))?;
    let parsed = syn::parse_file(&text)
        .map_err(|error| anyhow!("{}:{}: {error}", file.display(), error.span().start().line))?;
    Ok(if is_test(&parsed.attrs) {
        Vec::new()
    } else {
        parsed.items
    })
}

fn name(item: &Item) -> Option<&Ident> {
    match item {
        Item::Const(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Macro(item) => item.ident.as_ref(),
        Item::Static(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        Item::Union(item) => Some(&item.ident),
        _ => None,
    }
}

fn attributes(item: &Item) -> &[Attribute] {
    match item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Union(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => &[],
    }
}

/// Whether the attributes leave something out of every build but that of the tests.
fn is_test(attributes: &[Attribute]) -> bool {
    fn needs_test(condition: &Meta) -> bool {
        match condition {
            Meta::Path(path) => path.is_ident("test"),
            Meta::List(list) if list.path.is_ident("cfg") || list.path.is_ident("all") => list
                .parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)
                .is_ok_and(|conditions| conditions.iter().any(needs_test)),
            _ => false,
        }
    }
    attributes.iter().any(|it| needs_test(&it.meta))
}

fn path_attribute(attributes: &[Attribute]) -> Option<String> {
    let attribute = attributes.iter().find(|it| it.path().is_ident("path"))?;
    match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit {
            lit: Lit::Str(path),
            ..
        }) => Some(path.value()),
        _ => None,
    }
}

fn line(ident: &Ident) -> usize {
    ident.span().start().line
}

fn mention<'a>(idents: impl IntoIterator<Item = &'a Ident>) -> Mention {
    let idents: Vec<_> = idents.into_iter().collect();
    Mention {
        path: idents.iter().map(ToString::to_string).collect(),
        line: idents.last().map_or(0, |last| line(last)),
    }
}

fn segments(path: &syn::Path) -> Mention {
    mention(path.segments.iter().map(|segment| &segment.ident))
}

/// Records what one item mentions.
struct Scanner<'a> {
    module: &'a mut Module,
    /// The type of the `impl` block that is being read.
    self_type: Option<Vec<String>>,
}

impl Scanner<'_> {
    fn add_use<'a>(
        &mut self,
        visibility: &Visibility,
        mut path: Vec<&'a Ident>,
        tree: &'a UseTree,
    ) {
        let (last, alias) = match tree {
            UseTree::Path(step) => {
                path.push(&step.ident);
                return self.add_use(visibility, path, &step.tree);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(visibility, path.clone(), tree);
                }
                return;
            }
            UseTree::Glob(_) => return self.module.globs.push(mention(path)),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(&leaf.rename)),
        };
        if last != "self" {
            path.push(last);
        }
        if let Some(name) = alias.or(path.last().copied()) {
            self.module.uses.push(Use {
                name: name.to_string(),
                target: mention(path),
                is_private: matches!(visibility, Visibility::Inherited),
            });
        }
    }

    fn method(&self, name: String, line: usize) -> Option<Method> {
        let of = self.self_type.clone()?;
        Some(Method { of, name, line })
    }

    fn add_path(&mut self, mention: Mention) {
        match &mention.path[..] {
            [of, name] if of == "Self" => {
                let call = self.method(name.clone(), mention.line);
                self.module.method_calls.extend(call);
            }
            _ => self.module.paths.push(mention),
        }
    }

    /// A macro's tokens need not be Rust, so this looks only at each name's neighbours.
    fn add_tokens(&mut self, stream: TokenStream) {
        use TokenTree::{Group, Ident, Punct};
        let is = |token: Option<&TokenTree>, mark| matches!(token, Some(Punct(it)) if it.as_char() == mark);
        let tokens: Vec<_> = stream.into_iter().collect();
        let mut at = 0;
        while let Some(token) = tokens.get(at) {
            let back = |steps| tokens.get(at.checked_sub(steps)?);
            let (second_last, last) = (back(2), back(1));
            at += 1;
            match (token, last) {
                (Group(group), _) => self.add_tokens(group.stream()),
                (Ident(word), _) if is(last, '*') && (word == "const" || word == "mut") => {
                    self.module.raw_pointers.insert(line(word));
                }
                (Ident(word), Some(Ident(keyword))) if keyword == "struct" || keyword == "enum" => {
                    self.module.items.insert(word.to_string());
                }
                (Ident(word), _) if is(last, '$') && word != "crate" => {}
                (Ident(word), _) if is(last, '.') && !is(second_last, '.') => {
                    let on_self = matches!(second_last, Some(Ident(it)) if it == "self");
                    if on_self
                        && let Some(Group(next)) = tokens.get(at)
                        && next.delimiter() == Delimiter::Parenthesis
                    {
                        let call = self.method(word.to_string(), line(word));
                        self.module.method_calls.extend(call);
                    }
                }
                (Ident(word), _) => {
                    let mut path = vec![word];
                    while is(tokens.get(at), ':')
                        && is(tokens.get(at + 1), ':')
                        && let Some(Ident(next)) = tokens.get(at + 2)
                    {
                        path.push(next);
                        at += 3;
                    }
                    if is(tokens.get(at), '!') && matches!(tokens.get(at + 1), Some(Group(_))) {
                        self.module.macro_calls.push(mention(path));
                    } else {
                        self.add_path(mention(path));
                    }
                }
                _ => {}
            }
        }
    }
}

impl<'a> Visit<'a> for Scanner<'_> {
    fn visit_item(&mut self, item: &'a Item) {
        if !is_test(attributes(item)) {
            visit::visit_item(self, item);
        }
    }

    fn visit_field(&mut self, field: &'a syn::Field) {
        if !is_test(&field.attrs) {
            visit::visit_field(self, field);
        }
    }

    fn visit_attribute(&mut self, _: &'a Attribute) {}

    fn visit_item_use(&mut self, item: &'a syn::ItemUse) {
        if item.leading_colon.is_none() {
            self.add_use(&item.vis, Vec::new(), &item.tree);
        }
    }

    fn visit_item_macro(&mut self, item: &'a syn::ItemMacro) {
        let defined = item.ident.iter().map(Ident::to_string);
        self.module.macros.extend(defined);
        self.visit_macro(&item.mac);
    }

    fn visit_macro(&mut self, call: &'a syn::Macro) {
        self.module.macro_calls.push(segments(&call.path));
        self.add_tokens(call.tokens.clone());
    }

    fn visit_item_impl(&mut self, block: &'a syn::ItemImpl) {
        let inner = match &*block.self_ty {
            Type::Path(named) => Some(segments(&named.path).path),
            _ => None,
        };
        let outer = std::mem::replace(&mut self.self_type, inner);
        for item in &block.items {
            if let syn::ImplItem::Fn(function) = item
                && block.trait_.is_none()
                && !is_test(&function.attrs)
            {
                let name = &function.sig.ident;
                let method = self.method(name.to_string(), line(name));
                self.module.methods.extend(method);
            }
        }
        visit::visit_item_impl(self, block);
        self.self_type = outer;
    }

    fn visit_impl_item_fn(&mut self, function: &'a syn::ImplItemFn) {
        if !is_test(&function.attrs) {
            visit::visit_impl_item_fn(self, function);
        }
    }

    fn visit_expr_method_call(&mut self, call: &'a syn::ExprMethodCall) {
        if matches!(&*call.receiver, Expr::Path(receiver) if receiver.path.is_ident("self")) {
            let method = self.method(call.method.to_string(), line(&call.method));
            self.module.method_calls.extend(method);
        }
        visit::visit_expr_method_call(self, call);
    }

    fn visit_path(&mut self, path: &'a syn::Path) {
        if path.leading_colon.is_none() {
            self.add_path(segments(path));
        }
        visit::visit_path(self, path);
    }

    fn visit_type_ptr(&mut self, pointer: &'a syn::TypePtr) {
        let line = pointer.star_token.span.start().line;
        self.module.raw_pointers.insert(line);
        visit::visit_type_ptr(self, pointer);
    }
}
