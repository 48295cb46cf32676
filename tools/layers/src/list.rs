//! The list of layers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

/// The names of one section, each with the number of its line. A higher line is a higher layer.
pub type Layers = BTreeMap<String, usize>;

#[derive(Default)]
pub struct List {
    pub file: PathBuf,
    pub crates: Layers,
    /// By crate.
    pub modules: BTreeMap<String, Layers>,
    /// By crate.
    pub raw_pointers: BTreeMap<String, Layers>,
}

impl List {
    pub fn read(file: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(file)
            .with_context(|| format!("cannot read {}", file.display()))?;
        let mut list = Self {
            file: file.strip_prefix(".").unwrap_or(file).into(),
            ..Self::default()
        };
        let mut heading = "";
        for (number, line) in (1..).zip(text.lines()) {
            let line = line.split('#').next().unwrap_or_default().trim();
            let mut names = line;
            if let Some(title) = line.strip_prefix('[') {
                heading = title.trim_end_matches(']');
                names = "";
            }
            if !line.is_empty() {
                list.add(heading, names, number)
                    .with_context(|| format!("{}:{number}", file.display()))?;
            }
        }
        Ok(list)
    }

    fn add(&mut self, heading: &str, names: &str, number: usize) -> Result<()> {
        let layers = if heading == "crates" {
            &mut self.crates
        } else if let Some(name) = heading.strip_prefix("modules of ") {
            self.modules.entry(name.into()).or_default()
        } else if let Some(name) = heading.strip_prefix("raw pointers in ") {
            self.raw_pointers.entry(name.into()).or_default()
        } else {
            bail!("expected [crates], [modules of CRATE] or [raw pointers in CRATE]");
        };
        for name in names.split_whitespace() {
            let earlier = layers.insert(name.into(), number);
            ensure!(earlier.is_none(), "{name} is named twice");
        }
        Ok(())
    }
}
