//! Reads traces: those that `FI_WEFT_TRACE` records, and plain `src dst bytes` text.

use std::io::BufRead;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hashbrown::HashMap;
use weft_rdm::stats::TRACE_MAGIC;
use weft_sim::replay::Message;

use crate::input;

pub const MOST_ENDPOINTS: usize = 1 << 16;
pub const LONGEST_LINE: usize = 4096;
const FORMAT: u64 = 1;
/// What a spreadsheet writes in place of a value. Such a row must not pass for a comment.
const LOST_CELLS: [&str; 6] = ["#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!"];
/// What a header row may call each column.
const COLUMNS: [&[&str]; 3] = [
    &["src", "source", "from", "sender"],
    &["dst", "dest", "destination", "to", "receiver"],
    &["bytes", "size", "length"],
];

/// Endpoints and processes are numbered from 0 with no gaps.
pub struct Trace {
    pub process_of: Vec<u32>,
    pub messages: Vec<Message>,
}

impl Trace {
    /// A recorded folder, a file, or `-` for standard input.
    pub fn load(path: &Path) -> Result<Trace> {
        let files = if path.is_dir() { input::files(path, "trace", "FI_WEFT_TRACE")? } else { vec![path.into()] };
        let mut reader = Reader::default();
        for file in files {
            reader.read(input::open(&file)?).with_context(|| input::name(&file))?;
        }
        reader.finish().with_context(|| input::name(path))
    }

    /// Text, or any number of recorded files one after another.
    pub fn read(input: impl BufRead) -> Result<Trace> {
        let mut reader = Reader::default();
        reader.read(input)?;
        reader.finish()
    }
}

#[derive(Default)]
struct Reader {
    /// Numbers every rank, incarnation and place that has been mentioned.
    labels: HashMap<String, u32>,
    /// From a recorded endpoint's place to its incarnation.
    aliases: HashMap<u32, u32>,
    /// The process of each recorded incarnation.
    owners: HashMap<u32, String>,
    /// Whose recorded sends are being read.
    sender: Option<u32>,
    /// Where a text's source, destination and size stand, once its first row is past.
    columns: Option<[usize; 3]>,
    /// With their times. The endpoints are labels.
    messages: Vec<(u64, Message)>,
}

fn number(what: &str, text: &str) -> Result<u64> {
    text.parse()
        .ok()
        .with_context(|| format!("the {what} is {text:?}, but it takes a whole number in plain digits, below 2^64"))
}

impl Reader {
    fn read(&mut self, input: impl BufRead) -> Result<()> {
        self.sender = None;
        input::lines(input, LONGEST_LINE, |line, whole| {
            ensure!(!line.contains('\r'), "it has a carriage return inside it; lines must end in LF or CRLF");
            let is_lost_cell = LOST_CELLS.iter().any(|cell| line.starts_with(cell));
            let line = if is_lost_cell { line } else { line.split('#').next().unwrap_or_default() };
            let mut fields: Vec<_> = match line.chars().find(|one| [',', ';'].contains(one)) {
                Some(separator) => line.split(separator).collect(),
                None => line.split_whitespace().collect(),
            };
            fields.iter_mut().for_each(|field| *field = field.trim().trim_matches('"'));
            while fields.pop_if(|field| field.is_empty()).is_some() {}
            match (&fields[..], self.sender) {
                ([], _) => Ok(()),
                // A process that is killed leaves its last line cut.
                (_, Some(_)) if !whole => Ok(()),
                ([TRACE_MAGIC, rest @ ..], _) => self.header(rest),
                (_, Some(from)) => self.recorded(from, &fields),
                (_, None) => self.row(&fields),
            }
        })
    }

    fn label(&mut self, text: &str) -> Result<u32> {
        let next = self.labels.len();
        let label = *self.labels.entry_ref(text).or_insert(next as u32);
        // A recorded endpoint has two labels.
        ensure!(self.labels.len() <= 2 * MOST_ENDPOINTS, "the trace passes the limit of {MOST_ENDPOINTS} endpoints");
        Ok(label)
    }

    fn header(&mut self, fields: &[&str]) -> Result<()> {
        let format = number("format number", fields.first().unwrap_or(&""))?;
        ensure!(
            format == FORMAT,
            "the trace is in format {format}, but this weft reads format {FORMAT}; use the weft that came with the job's plugin"
        );
        ensure!(self.columns.is_none(), "a recorded trace follows plain text; replay them one at a time");
        let [_, process, endpoint, place] = fields else {
            bail!("the header is damaged: it takes `{TRACE_MAGIC} {FORMAT} process endpoint place`")
        };
        let (endpoint, place) = (self.label(endpoint)?, self.label(place)?);
        self.aliases.insert(place, endpoint);
        self.owners.insert(endpoint, process.to_string());
        Ok(self.sender = Some(endpoint))
    }

    fn recorded(&mut self, from: u32, fields: &[&str]) -> Result<()> {
        let [time, to, bytes] = fields else {
            bail!("it takes the 3 fields `time destination bytes`, but has {}", fields.len())
        };
        let message = Message { from, to: self.label(to)?, bytes: number("size", bytes)? };
        Ok(self.messages.push((number("time", time)?, message)))
    }

    fn row(&mut self, fields: &[&str]) -> Result<()> {
        ensure!(
            self.owners.is_empty(),
            "the file does not start with a {TRACE_MAGIC} header, as the folder's others do"
        );
        ensure!(
            fields.len() == 3,
            "it takes the 3 fields `src dst bytes`, but has {}; start a comment with #",
            fields.len()
        );
        if self.columns.is_none() && fields.iter().all(|field| field.starts_with(char::is_alphabetic)) {
            let find = |names: &[&str]| fields.iter().position(|field| names.contains(&field.to_lowercase().as_str()));
            let named = COLUMNS.map(find);
            let columns = [0, 1, 2].map(|usual| named[usual].unwrap_or(usual));
            ensure!(
                (0..3).all(|at| columns.contains(&at)),
                "the order of the columns is unclear; call them src, dst and bytes"
            );
            return Ok(self.columns = Some(columns));
        }
        let [from, to, bytes] = self.columns.get_or_insert([0, 1, 2]).map(|at| fields[at]);
        let mut rank = |what, text| {
            let rank = number(what, text)?;
            ensure!(
                rank < MOST_ENDPOINTS as u64,
                "the {what} is {rank}, but the limit on ranks is {}",
                MOST_ENDPOINTS - 1
            );
            self.label(&rank.to_string())
        };
        let message =
            Message { from: rank("source", from)?, to: rank("destination", to)?, bytes: number("size", bytes)? };
        Ok(self.messages.push((0, message)))
    }

    fn finish(mut self) -> Result<Trace> {
        ensure!(
            !self.messages.is_empty(),
            "it has no messages; a trace is `src dst bytes` lines, or an FI_WEFT_TRACE folder"
        );
        self.messages.sort_by_key(|(time, _)| *time);
        let (mut endpoints, mut processes, mut process_of) = (HashMap::new(), HashMap::new(), Vec::new());
        let mut endpoint = |label: u32| {
            let label = *self.aliases.get(&label).unwrap_or(&label);
            *endpoints.entry(label).or_insert_with(|| {
                // An endpoint that recorded nothing is a process of its own.
                let next = processes.len() as u32;
                process_of.push(*processes.entry(self.owners.get(&label).ok_or(label)).or_insert(next));
                process_of.len() as u32 - 1
            })
        };
        let renumber = |(_, old): (u64, Message)| Message { from: endpoint(old.from), to: endpoint(old.to), ..old };
        let messages = self.messages.into_iter().map(renumber).collect();
        ensure!(process_of.len() <= MOST_ENDPOINTS, "the trace passes the limit of {MOST_ENDPOINTS} endpoints");
        Ok(Trace { process_of, messages })
    }
}
