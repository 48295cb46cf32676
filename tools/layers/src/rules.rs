//! Holds crates and modules against the list of layers.

use crate::imports::Import;
use crate::list::List;
use crate::source::Tree;
use crate::workspace::Crate;

const GO_DOWN: &str = "Move what is needed down a layer, or have the caller pass it in.";

pub fn among_crates(list: &List, crates: &[Crate]) -> Vec<String> {
    let file = list.file.display();
    let mut problems = Vec::new();
    let sections = list.modules.keys().chain(list.raw_pointers.keys());
    for name in list.crates.keys().chain(sections) {
        if !crates.iter().any(|package| package.name == *name) {
            problems.push(format!(
                "{file} names the crate {name}, which does not exist.\n  Rename or remove it there."
            ));
        }
    }
    for package in crates {
        let (name, manifest) = (&package.name, package.manifest.display());
        let Some(layer) = list.crates.get(name) else {
            problems.push(format!(
                "{manifest}: the crate {name} has no layer.\n  Add it to [crates] in {file}."
            ));
            continue;
        };
        for used in &package.dependencies {
            if list.crates.get(used).is_some_and(|other| other >= layer) {
                problems.push(format!(
                    "{manifest}: {name} depends on {used}, which is not below it in {file}.\n  {GO_DOWN}"
                ));
            }
        }
    }
    problems
}

pub fn among_modules(list: &List, name: &str, tree: &Tree, imports: &[Import]) -> Vec<String> {
    let file = list.file.display();
    let mut problems = Vec::new();
    let Some(layers) = list.modules.get(name) else {
        return problems;
    };
    let tops = &tree[Tree::ROOT].children;
    for (top, line) in layers.iter().filter(|(top, _)| !tops.contains_key(*top)) {
        problems.push(format!(
            "{file}:{line}: {name} has no module {top}.\n  Rename or remove it there."
        ));
    }
    for (top, &id) in tops.iter().filter(|(top, _)| !layers.contains_key(*top)) {
        problems.push(format!(
            "{}: the module {top} has no layer.\n  Add it to [modules of {name}] in {file}.",
            tree[id].file.display()
        ));
    }
    // The crate's root lies above all its modules.
    let layer = |top: Option<&str>| top.map_or(Some(usize::MAX), |top| layers.get(top).copied());
    for import in imports {
        let (from, to) = (tree.top(import.from), tree.top(import.to));
        if let (Some(user), Some(used)) = (layer(from), layer(to))
            && from != to
            && used >= user
        {
            problems.push(format!(
                "{}, but {} is not below {} in {file}.\n  {GO_DOWN}",
                import.describe(tree),
                to.unwrap_or("the crate's root"),
                from.unwrap_or_default(),
            ));
        }
    }
    problems
}

pub fn raw_pointers(list: &List, name: &str, tree: &Tree) -> Vec<String> {
    let mut problems = Vec::new();
    let Some(allowed) = list.raw_pointers.get(name) else {
        return problems;
    };
    let places = Vec::from_iter(allowed.keys().map(String::as_str)).join(" or ");
    for id in tree.ids() {
        let lines = Vec::from_iter(tree[id].raw_pointers.iter().map(usize::to_string));
        if !lines.is_empty() && !tree.top(id).is_some_and(|top| allowed.contains_key(top)) {
            problems.push(format!(
                "{}:{}: a raw pointer type outside {places}.\n  \
                 Check it there, and pass down a reference, a slice or a key.",
                tree[id].file.display(),
                lines.join(","),
            ));
        }
    }
    problems
}
