//! Follows each name that a file mentions, through re-exports, to the file that defines it.

use std::collections::BTreeMap;

use crate::source::{Mention, Method, ModuleId, Tree};

/// The first use that one file makes of another.
pub struct Import {
    pub from: ModuleId,
    pub to: ModuleId,
    line: usize,
    what: String,
}

impl Import {
    pub fn describe(&self, tree: &Tree) -> String {
        let from = tree[self.from].file.display();
        let to = tree[self.to].file.display();
        format!("{from}:{} uses {} of {to}", self.line, self.what)
    }
}

#[derive(PartialEq)]
enum Meaning {
    Module(ModuleId),
    Item(ModuleId, String),
    /// Something in another crate.
    Foreign,
}

struct Resolver<'a> {
    tree: &'a Tree,
    /// The look-ups in progress, since globs may import each other.
    open: Vec<(ModuleId, &'a str)>,
}

impl<'a> Resolver<'a> {
    fn path(&mut self, at: ModuleId, path: &'a [String]) -> Option<Meaning> {
        let mut module = at;
        for (index, name) in path.iter().enumerate() {
            let child = self.tree[module].children.get(name);
            module = match (name.as_str(), child) {
                ("crate", _) => Tree::ROOT,
                ("self", _) => module,
                ("super", _) => self.tree[module].parent?,
                // A function may share its name with a module.
                (_, Some(&child)) if index + 1 < path.len() => child,
                _ => match self.name(module, name) {
                    Some(Meaning::Module(next)) => next,
                    None if index > 0 => return self.generated(module, name),
                    other => return other,
                },
            };
        }
        Some(Meaning::Module(module))
    }

    fn name(&mut self, at: ModuleId, name: &'a str) -> Option<Meaning> {
        let module = &self.tree[at];
        if let Some(&child) = module.children.get(name) {
            return Some(Meaning::Module(child));
        }
        if module.items.contains(name) {
            return Some(Meaning::Item(at, name.into()));
        }
        if self.open.contains(&(at, name)) {
            return None;
        }
        self.open.push((at, name));
        let meaning = match module.use_of(name) {
            Some(used) => self.path(at, &used.target.path).or(Some(Meaning::Foreign)),
            None => self.through_globs(at, name),
        };
        self.open.pop();
        meaning
    }

    fn through_globs(&mut self, at: ModuleId, name: &'a str) -> Option<Meaning> {
        let tree = self.tree;
        let is_visible = |source: &ModuleId| {
            tree.lineage(at).contains(source)
                || !tree[*source].use_of(name).is_some_and(|it| it.is_private)
        };
        let mut sources = self.globbed(at).into_iter().filter(is_visible);
        sources.find_map(|source| self.name(source, name))
    }

    /// The modules of this crate that `at` imports whole.
    fn globbed(&mut self, at: ModuleId) -> Vec<ModuleId> {
        let mut sources = Vec::new();
        if self.open.contains(&(at, "*")) {
            return sources;
        }
        self.open.push((at, "*"));
        for glob in &self.tree[at].globs {
            if let Some(Meaning::Module(source)) = self.path(at, &glob.path) {
                sources.push(source);
            }
        }
        self.open.pop();
        sources
    }

    /// A name that a module has but does not spell out must come from a macro.
    fn generated(&mut self, at: ModuleId, name: &str) -> Option<Meaning> {
        let mut candidates = std::iter::once(at).chain(self.globbed(at));
        let source = candidates.find(|&id| self.tree[id].has_generated_items)?;
        Some(Meaning::Item(source, name.into()))
    }

    /// The module that `at` depends on by writing `path`. To name a module that encloses `at`
    /// is not yet to use anything in it.
    fn source(&mut self, at: ModuleId, path: &'a [String]) -> Option<ModuleId> {
        match self.path(at, path)? {
            Meaning::Item(source, _) => Some(source),
            Meaning::Module(source) if !self.tree.lineage(at).contains(&source) => Some(source),
            _ => None,
        }
    }

    /// `#[macro_use]` lets a macro be called with no import.
    fn macro_source(&mut self, at: ModuleId, path: &'a [String]) -> Option<ModuleId> {
        let tree = self.tree;
        let name = path.last()?;
        if path.len() > 1 || tree[at].use_of(name).is_some() {
            return self.source(at, path);
        }
        let mut nearest_first = tree.lineage(at).into_iter().rev().chain(tree.ids());
        nearest_first.find(|&id| tree[id].macros.contains(name))
    }

    fn method_source(&mut self, at: ModuleId, call: &'a Method) -> Option<ModuleId> {
        let tree = self.tree;
        let owner @ Meaning::Item(..) = self.path(at, &call.of)? else {
            return None;
        };
        std::iter::once(at).chain(tree.ids()).find(|&id| {
            let mut named = tree[id].methods.iter().filter(|it| it.name == call.name);
            named.any(|method| self.path(id, &method.of).as_ref() == Some(&owner))
        })
    }
}

/// One import for each pair of files that has any.
pub fn of(tree: &Tree) -> Vec<Import> {
    let mut resolver = Resolver {
        tree,
        open: Vec::new(),
    };
    let mut imports = BTreeMap::new();
    for id in tree.ids() {
        let module = &tree[id];
        let from = tree.file_owner(id);
        let mut add = |source: Option<ModuleId>, line, what| {
            let to = source.map_or(from, |source| tree.file_owner(source));
            if to != from {
                imports.entry((from, to)).or_insert(Import {
                    from,
                    to,
                    line,
                    what,
                });
            }
        };
        let uses = module.uses.iter().map(|it| &it.target);
        // A lone name that is a module's is a variable here.
        let is_variable =
            |it: &Mention| it.path.len() == 1 && module.children.contains_key(&it.path[0]);
        let paths = module.paths.iter().filter(|it| !is_variable(it));
        for Mention { path, line } in uses.chain(paths).chain(&module.globs) {
            add(resolver.source(id, path), *line, path.join("::"));
            // Reaching a name through another module's re-export uses that module too.
            let through = path.split_last().map_or(&[][..], |(_, rest)| rest);
            add(resolver.source(id, through), *line, path.join("::"));
        }
        for Mention { path, line } in &module.macro_calls {
            add(
                resolver.macro_source(id, path),
                *line,
                path.join("::") + "!",
            );
        }
        for call in &module.method_calls {
            let what = format!("{}::{}", call.of.join("::"), call.name);
            add(resolver.method_source(id, call), call.line, what);
        }
    }
    imports.into_values().collect()
}
