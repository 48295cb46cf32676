//! The rows of a text trace, as people, scripts and spreadsheets write them.

use anyhow::{Context, Result, bail, ensure};

/// What a spreadsheet writes in place of a value. Such a row must not pass for a comment.
const LOST_CELLS: [&str; 6] = ["#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!"];
/// What a header row may call each column, the usual name first.
const COLUMNS: [&[&str]; 3] = [
    &["src", "source", "from", "sender"],
    &["dst", "dest", "destination", "to", "receiver"],
    &["bytes", "size", "length"],
];
/// Up to here a double holds every whole number.
const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

/// Where a text's source, destination and size stand.
#[derive(Clone, Copy, Default)]
pub enum Layout {
    /// No row has been read.
    #[default]
    Unknown,
    Narrow([usize; 3]),
    /// There are other columns, which may hold any text. So every row must be cut as the header was.
    Wide {
        columns: [usize; 3],
        separator: Option<char>,
        width: usize,
    },
}

/// Splits at the characters that `is_break` picks, except between quotes.
fn split_unquoted(line: &str, is_break: impl Fn(char) -> bool) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    line.split(move |one| {
        quoted ^= one == '"';
        !quoted && is_break(one)
    })
}

fn find_separator(line: &str, among: &[char]) -> Option<char> {
    let first = split_unquoted(line, |one| among.contains(&one)).next()?;
    line[first.len()..].chars().next()
}

/// With no separator, any run of white space is one.
fn cells(line: &str, separator: Option<char>) -> Vec<&str> {
    split_unquoted(line, |one| {
        separator.map_or(one.is_whitespace(), |separator| one == separator)
    })
    .filter(|cell| separator.is_some() || !cell.is_empty())
    .map(|cell| cell.trim().trim_matches('"'))
    .collect()
}

fn without_comment(line: &str) -> &str {
    if LOST_CELLS
        .iter()
        .any(|cell| line.trim_start().starts_with(cell))
    {
        return line;
    }
    split_unquoted(line, |one| one == '#')
        .next()
        .unwrap_or_default()
}

/// A line's fields, with no comment and no empty ones at the end.
pub fn fields(line: &str) -> Vec<&str> {
    let line = without_comment(line);
    let mut fields = cells(line, find_separator(line, &[',', ';']));
    while fields.pop_if(|field| field.is_empty()).is_some() {}
    fields
}

/// The cell that names a column. The usual name goes before the others, and a tie is no answer.
fn find_column(header: &[&str], names: &[&str]) -> Option<usize> {
    let named = |names: &[&str]| -> Vec<usize> {
        (0..header.len())
            .filter(|at| names.contains(&header[*at].to_lowercase().as_str()))
            .collect()
    };
    match (&named(&names[..1])[..], &named(names)[..]) {
        ([at], _) | ([], [at]) => Some(*at),
        _ => None,
    }
}

impl Layout {
    /// The source, destination and size in a line that is not blank, or nothing for a header.
    pub fn read<'a>(&mut self, line: &'a str) -> Result<Option<[&'a str; 3]>> {
        match *self {
            Layout::Unknown => self.read_first(line),
            Layout::Narrow(columns) => {
                let row = fields(line);
                ensure!(
                    row.len() == 3,
                    "it takes the 3 fields `src dst bytes`, but has {}; start a comment with #",
                    row.len()
                );
                Ok(Some(columns.map(|at| row[at])))
            }
            Layout::Wide {
                columns,
                separator,
                width,
            } => {
                let row = cells(without_comment(line), separator);
                ensure!(
                    row.len() == width,
                    "it has {} fields, but the header has {width}; put quotes around a field with a separator or # in it",
                    row.len()
                );
                Ok(Some(columns.map(|at| row[at])))
            }
        }
    }

    fn read_first<'a>(&mut self, line: &'a str) -> Result<Option<[&'a str; 3]>> {
        let row = fields(line);
        match row.len() {
            // Excel's hint of the separator.
            1 if row[0].starts_with("sep=") => {}
            3 if row
                .iter()
                .all(|field| field.starts_with(char::is_alphabetic)) =>
            {
                let columns =
                    [0, 1, 2].map(|usual| find_column(&row, COLUMNS[usual]).unwrap_or(usual));
                ensure!(
                    (0..3).all(|at| columns.contains(&at)),
                    "the order of the columns is unclear; call them src, dst and bytes"
                );
                *self = Layout::Narrow(columns);
            }
            _ => {
                *self = Layout::of_wide_header(line).unwrap_or(Layout::Narrow([0, 1, 2]));
                if let Layout::Narrow(_) = self {
                    ensure!(
                        row.len() <= 3,
                        "it takes the 3 fields `src dst bytes`, but has {}; start a comment with #, or add a header \
                         row that names src, dst and bytes once each",
                        row.len()
                    );
                    return self.read(line);
                }
            }
        }
        Ok(None)
    }

    fn of_wide_header(line: &str) -> Option<Layout> {
        let line = without_comment(line);
        [Some('\t'), Some(';'), Some(','), None]
            .into_iter()
            .find_map(|separator| {
                let header = cells(line, separator);
                let [from, to, bytes] = COLUMNS.map(|names| find_column(&header, names));
                Some(Layout::Wide {
                    columns: [from?, to?, bytes?],
                    separator,
                    width: header.len(),
                })
            })
    }
}

/// A whole number, also as a program that keeps it in a double writes it: `8.0`, `8,0` or `1.024e+03`.
pub fn whole_number(what: &str, text: &str) -> Result<u64> {
    if let Ok(number) = text.parse() {
        return Ok(number);
    }
    if let Some((lead, "000")) = text.split_once(['.', ','])
        && lead
            .parse()
            .is_ok_and(|lead: u32| (1..1000).contains(&lead))
    {
        bail!(
            "the {what} is {text:?}, which may mean {lead} or {lead}000; write it in plain digits"
        );
    }
    let number = text.replace(',', ".").parse().ok();
    number
        .filter(|number: &f64| (0.0..EXACT).contains(number) && number.fract() == 0.0)
        .map(|number| number as u64)
        .with_context(|| {
            format!(
                "the {what} is {text:?}, but it takes a whole number in plain digits, below 2^64"
            )
        })
}
