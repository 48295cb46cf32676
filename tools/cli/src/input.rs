//! Files, folders and standard input, as numbered lines of bounded length.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

const PACKED: [(&[u8], &str); 3] = [
    (b"\xfd7zXZ", "xzcat"),
    (b"\x1f\x8b", "zcat"),
    (b"\x28\xb5\x2f\xfd", "zstdcat"),
];

/// `-` is standard input.
pub fn open(path: &Path) -> Result<Box<dyn BufRead>> {
    if path == Path::new("-") {
        return Ok(Box::new(std::io::stdin().lock()));
    }
    Ok(Box::new(BufReader::new(File::open(path).with_context(
        || format!("cannot open {}", path.display()),
    )?)))
}

pub fn name(path: &Path) -> String {
    if path == Path::new("-") {
        "standard input".into()
    } else {
        path.display().to_string()
    }
}

/// The folder's files with these extensions, by name. `setting` is what fills such a folder.
pub fn files(folder: &Path, extensions: &[&str], setting: &str) -> Result<Vec<PathBuf>> {
    let list = || {
        folder
            .read_dir()?
            .map(|entry| Ok(entry?.path()))
            .collect::<std::io::Result<Vec<_>>>()
    };
    let mut files = list().with_context(|| format!("cannot read {}", folder.display()))?;
    files.retain(|file| {
        extensions
            .iter()
            .any(|one| file.extension() == Some(one.as_ref()))
    });
    files.sort();
    if files.is_empty() {
        bail!(
            "{} has no .{} files; run the job with {setting} set to this folder",
            folder.display(),
            extensions[0]
        );
    }
    Ok(files)
}

/// Reads up to a LF, CRLF or CR, which is left out, or until `line` is longer than `longest`. Returns whether it
/// found the line's end.
fn read_line(
    input: &mut impl BufRead,
    longest: usize,
    line: &mut Vec<u8>,
) -> std::io::Result<bool> {
    while line.len() <= longest {
        let bytes = input.fill_buf()?;
        let len = bytes
            .iter()
            .position(|byte| b"\r\n".contains(byte))
            .unwrap_or(bytes.len());
        let end = bytes.get(len).copied();
        line.extend_from_slice(&bytes[..len]);
        input.consume(len + usize::from(end.is_some()));
        if end == Some(b'\r') && input.fill_buf()?.starts_with(b"\n") {
            input.consume(1);
        }
        if end.is_some() || len == 0 {
            return Ok(end.is_some());
        }
    }
    Ok(false)
}

/// Calls `take` with each line, and whether it has a line ending. Errors gain the line's number.
pub fn lines(
    mut input: impl BufRead,
    longest: usize,
    mut take: impl FnMut(&str, bool) -> Result<()>,
) -> Result<()> {
    let start = input.fill_buf()?;
    if let Some((_, tool)) = PACKED.iter().find(|(magic, _)| start.starts_with(magic)) {
        bail!("it is compressed; pipe it through {tool}, and give - in place of the file");
    } else if start.starts_with(b"\xff\xfe") || start.starts_with(b"\xfe\xff") {
        bail!("it is UTF-16; convert it with iconv -f UTF-16 -t UTF-8");
    }
    let mut line = Vec::new();
    for number in 1u64.. {
        line.clear();
        let whole = read_line(&mut input, longest, &mut line)?;
        if line.len() > longest {
            bail!("line {number} is longer than the limit of {longest} bytes");
        } else if line.is_empty() && !whole {
            break;
        }
        take(
            String::from_utf8_lossy(&line).trim_start_matches('\u{feff}'),
            whole,
        )
        .with_context(|| format!("line {number}"))?;
    }
    Ok(())
}
