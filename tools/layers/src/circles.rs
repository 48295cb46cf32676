//! Finds import circles.
//!
//! Each module is judged alone. Its parts are its own file and its children, each child with all
//! that lies under it. That finds every circle of files, and also two folders that need each other.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::imports::Import;
use crate::source::{ModuleId, Tree};

/// For each part, the parts that it uses, with an import that shows it.
type Graph<'a> = BTreeMap<ModuleId, BTreeMap<ModuleId, &'a Import>>;

pub fn among(tree: &Tree, imports: &[Import]) -> Vec<String> {
    let mut graphs = BTreeMap::<ModuleId, Graph>::new();
    for import in imports {
        let (from, to) = (tree.lineage(import.from), tree.lineage(import.to));
        let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
        let module = from[shared - 1];
        let part = |lineage: &[ModuleId]| lineage.get(shared).copied().unwrap_or(module);
        let used = graphs.entry(module).or_default().entry(part(&from));
        used.or_default().entry(part(&to)).or_insert(import);
    }

    let mut problems = Vec::new();
    for graph in graphs.values() {
        let mut circles: Vec<_> = (graph.keys())
            .filter_map(|&part| shortest_circle(graph, part))
            .collect();
        circles.sort_by_key(Vec::len);
        let mut reported = BTreeSet::new();
        for circle in circles {
            if reported.contains(&circle[0].0) {
                continue;
            }
            let mut text = String::from("an import circle:\n");
            for (part, import) in circle {
                reported.insert(part);
                text += &format!("  {}\n", import.describe(tree));
            }
            problems.push(
                text + "  Move what they share into a file below them, or have the lower one \
                        return a value that the upper one acts on.",
            );
        }
    }
    problems
}

/// Each part on the way from `start` back to it, with its import of the next.
fn shortest_circle<'a>(graph: &Graph<'a>, start: ModuleId) -> Option<Vec<(ModuleId, &'a Import)>> {
    let mut seen = BTreeSet::new();
    let mut queue = VecDeque::from([(start, Vec::new())]);
    while let Some((part, way)) = queue.pop_front() {
        for (&next, &import) in graph.get(&part).into_iter().flatten() {
            let mut way = way.clone();
            way.push((part, import));
            if next == start {
                return Some(way);
            }
            if seen.insert(next) {
                queue.push_back((next, way));
            }
        }
    }
    None
}
