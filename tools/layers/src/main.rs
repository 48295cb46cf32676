//! Checks the workspace against `layers.txt`, and for import circles.
//!
//! Usage: `weft-layers [WORKSPACE [LIST]]`. It exits with 1 if a rule is broken, and with 2 if it
//! cannot read its input. It reads source and compiles nothing, so it knows no types: of method
//! calls it follows only those on `self`. Test code is exempt.

mod circles;
mod imports;
mod list;
mod rules;
mod source;
mod workspace;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use list::List;

fn problems() -> Result<Vec<String>> {
    let mut arguments = std::env::args_os().skip(1).map(PathBuf::from);
    let root = arguments.next().unwrap_or_else(|| ".".into());
    let list = arguments
        .next()
        .unwrap_or_else(|| root.join("tools/layers/layers.txt"));
    ensure!(
        root.is_dir() && arguments.next().is_none(),
        "usage: weft-layers [WORKSPACE [LIST]]"
    );
    let list = List::read(&list)?;
    let crates = workspace::crates(&root)?;

    let mut problems = rules::among_crates(&list, &crates);
    for package in &crates {
        for target in &package.targets {
            let tree = source::Tree::read(&root, &target.file)?;
            let imports = imports::of(&tree);
            problems.extend(circles::among(&tree, &imports));
            if target.is_library {
                problems.extend(rules::among_modules(&list, &package.name, &tree, &imports));
                problems.extend(rules::raw_pointers(&list, &package.name, &tree));
            }
        }
    }
    Ok(problems)
}

fn main() -> ExitCode {
    match problems() {
        Ok(problems) if problems.is_empty() => ExitCode::SUCCESS,
        Ok(problems) => {
            println!("{}", problems.join("\n\n"));
            ExitCode::from(1)
        }
        Err(error) => {
            eprintln!("weft-layers: {error:#}");
            ExitCode::from(2)
        }
    }
}
