//! Text for the terminal.

use std::io::{self, Write};

pub fn print(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes())?;
    out.flush()
}

pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    print(&(serde_json::to_string(value)? + "\n"))
}

/// Spells out control characters, so that text from a file or a peer cannot drive the terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|one| {
            if one.is_control() {
                one.escape_default().to_string()
            } else {
                one.into()
            }
        })
        .collect()
}

/// Text for an element or a quoted attribute of a page or a picture.
pub fn markup(text: &str) -> String {
    printable(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
}

pub fn size(bytes: u64) -> String {
    match bytes.max(1).ilog(1024) {
        0 => format!("{bytes} B"),
        power => {
            let unit = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize - 1];
            format!("{:.1} {unit}", bytes as f64 / 1024f64.powi(power as i32))
        }
    }
}

/// To three figures, with the unit of its power of 1,000.
fn scaled(value: f64, units: [&str; 3]) -> String {
    let (value, unit) = match value {
        999_500.0.. => (value / 1e6, units[2]),
        999.5.. => (value / 1e3, units[1]),
        _ => (value, units[0]),
    };
    let places = match value {
        ..10.0 => 100.0,
        ..100.0 => 10.0,
        _ => 1.0,
    };
    format!("{}{unit}", (value * places).round() / places)
}

pub fn magnitude(value: f64) -> String {
    scaled(value, ["", "k", "M"])
}

pub fn microseconds(value: f64) -> String {
    scaled(value, [" us", " ms", " s"])
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

pub fn plural(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

/// Lays out columns. A heading that starts with `>` is aligned to the right, with its column.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let top = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let rows: Vec<_> = [top]
        .into_iter()
        .chain(rows)
        .map(|row| row.map(|cell| printable(&cell)))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|at| {
        rows.iter()
            .fold(0, |most, row| row[at].chars().count().max(most))
    });
    let line = |row: &[String; N]| {
        let cells: [String; N] = std::array::from_fn(|at| {
            let (cell, width) = (&row[at], widths[at].min(80));
            if headings[at].starts_with('>') {
                format!("{cell:>width$}")
            } else {
                format!("{cell:width$}")
            }
        });
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
