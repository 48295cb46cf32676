//! What cargo knows of the workspace.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Paths are relative to the workspace.
pub struct Crate {
    pub name: String,
    pub manifest: PathBuf,
    /// Without those that only tests use.
    pub dependencies: Vec<String>,
    /// The library, programs and examples.
    pub targets: Vec<Target>,
}

pub struct Target {
    pub file: PathBuf,
    pub is_library: bool,
}

pub fn crates(root: &Path) -> Result<Vec<Crate>> {
    let output = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
        .args(["metadata", "--format-version=1", "--no-deps", "--offline"])
        .arg("--manifest-path")
        .arg(root.join("Cargo.toml"))
        .output()
        .context("cannot run cargo")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "cargo metadata: {complaint}");

    let metadata: Value = serde_json::from_slice(&output.stdout)?;
    let relative = |path: &Value| {
        let path = Path::new(text(path));
        let inside = path.strip_prefix(text(&metadata["workspace_root"]));
        inside.unwrap_or(path).to_path_buf()
    };
    let target = |target: &Value| {
        let is_library = match text(&target["kind"][0]) {
            "test" | "bench" | "custom-build" => return None,
            "bin" | "example" => false,
            _ => true,
        };
        let file = relative(&target["src_path"]);
        Some(Target { file, is_library })
    };
    let package = |package: &Value| Crate {
        name: text(&package["name"]).into(),
        manifest: relative(&package["manifest_path"]),
        dependencies: each(&package["dependencies"])
            .filter(|dependency| dependency["kind"] != "dev")
            .map(|dependency| text(&dependency["name"]).into())
            .collect(),
        targets: each(&package["targets"]).filter_map(target).collect(),
    };
    Ok(each(&metadata["packages"]).map(package).collect())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn each(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
