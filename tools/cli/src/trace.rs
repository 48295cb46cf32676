//! Reads traces: those that `FI_WEFT_TRACE` records, and plain `src dst bytes` text.

use std::io::BufRead;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hashbrown::HashMap;
use weft_rdm::Policy;
use weft_rdm::stats::{TRACE_DATAGRAMS, TRACE_FORMAT, TRACE_MAGIC};
use weft_settings::Transport;
use weft_sim::replay::Message;

use crate::input;
use crate::rows::{self, Layout};

pub const MOST_ENDPOINTS: usize = 1 << 16;
pub const LONGEST_LINE: usize = 4096;

/// What a recording says joined two endpoints. If the two ends disagree, the later one here holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    Shm,
    VerbsWithDatagrams,
    Verbs,
    Tcp,
}

impl Link {
    fn parse(word: &str) -> Result<Link> {
        let words = [
            (Transport::Shm.label(), Link::Shm),
            (TRACE_DATAGRAMS, Link::VerbsWithDatagrams),
            (Transport::Verbs.label(), Link::Verbs),
            (Transport::Tcp.label(), Link::Tcp),
        ];
        let found = words
            .iter()
            .find(|(known, _)| *known == word)
            .map(|(_, link)| *link);
        found.with_context(|| {
            format!(
                "the link is {word:?}, but it takes one of {}",
                words.map(|(known, _)| known).join(", ")
            )
        })
    }
}

/// Two endpoints, the lower first.
pub type Pair = [u32; 2];

pub fn pair_of(message: &Message) -> Pair {
    [message.from.min(message.to), message.from.max(message.to)]
}

fn note_link(links: &mut HashMap<Pair, Link>, pair: Pair, link: Link) {
    let noted = links.entry(pair).or_insert(link);
    *noted = link.max(*noted);
}

/// Takes the spellings of `FI_WEFT_POLICY`.
pub fn parse_policy(text: &str) -> Result<Policy, String> {
    Ok(match weft_settings::policy(text)? {
        weft_settings::Policy::Lru => Policy::Lru,
        weft_settings::Policy::LruM => Policy::LruM,
    })
}

/// Endpoints and processes are numbered from 0 with no gaps.
pub struct Trace {
    pub process_of: Vec<u32>,
    pub messages: Vec<Message>,
    /// Text and format 1 give neither links nor policies.
    pub links: HashMap<Pair, Link>,
    /// Each that an endpoint used.
    pub policies: Vec<Policy>,
    /// How many recordings ended in a line that was dropped because it may be cut.
    pub cut_lines: usize,
}

impl Trace {
    /// A recorded folder, a file, or `-` for standard input.
    pub fn load(path: &Path) -> Result<Trace> {
        let files = if path.is_dir() {
            input::files(path, &["trace"], "FI_WEFT_TRACE")?
        } else {
            vec![path.into()]
        };
        let mut reader = Reader::default();
        for file in files {
            reader
                .read(input::open(&file)?)
                .with_context(|| input::name(&file))?;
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
    sender: Option<Sender>,
    layout: Layout,
    /// By pair of labels.
    links: HashMap<Pair, Link>,
    policies: Vec<Policy>,
    cut_lines: usize,
    /// With their times. The endpoints are labels.
    messages: Vec<(u64, Message)>,
}

#[derive(Clone, Copy)]
struct Sender {
    label: u32,
    format: u64,
}

fn number(what: &str, text: &str) -> Result<u64> {
    text.parse().ok().with_context(|| {
        format!("the {what} is {text:?}, but it takes a whole number in plain digits, below 2^64")
    })
}

impl Reader {
    fn read(&mut self, input: impl BufRead) -> Result<()> {
        self.sender = None;
        input::lines(input, LONGEST_LINE, |line, whole| {
            match (&rows::fields(line)[..], self.sender) {
                ([], _) => Ok(()),
                // A process that is killed leaves its last line cut. Only a link at its end shows that it is not.
                (fields, Some(sender)) if !whole => {
                    if sender.format == 1 || self.recorded(sender, fields).is_err() {
                        self.cut_lines += 1;
                    }
                    Ok(())
                }
                ([TRACE_MAGIC, rest @ ..], _) => self.header(rest),
                (fields, Some(sender)) => self.recorded(sender, fields),
                (_, None) => self.row(line),
            }
        })
    }

    fn label(&mut self, text: &str) -> Result<u32> {
        let next = self.labels.len();
        let label = *self.labels.entry_ref(text).or_insert(next as u32);
        // A recorded endpoint has two labels.
        ensure!(
            self.labels.len() <= 2 * MOST_ENDPOINTS,
            "the trace passes the limit of {MOST_ENDPOINTS} endpoints"
        );
        Ok(label)
    }

    fn header(&mut self, fields: &[&str]) -> Result<()> {
        let format = number("format number", fields.first().unwrap_or(&""))?;
        ensure!(
            (1..=TRACE_FORMAT).contains(&format),
            "the trace is in format {format}, but this weft reads formats 1 to {TRACE_FORMAT}; use the weft that came with the job's plugin"
        );
        ensure!(
            matches!(self.layout, Layout::Unknown),
            "a recorded trace follows plain text; replay them one at a time"
        );
        let (process, endpoint, place) = match (format, &fields[1..]) {
            (1, [process, endpoint, place]) => (process, endpoint, place),
            (1, _) => {
                bail!("the header is damaged: it takes `{TRACE_MAGIC} 1 process endpoint place`")
            }
            (_, [process, endpoint, place, policy]) => {
                let policy = parse_policy(policy)
                    .map_err(|cause| anyhow!("the policy is {policy:?}, but {cause}"))?;
                if !self.policies.contains(&policy) {
                    self.policies.push(policy);
                }
                (process, endpoint, place)
            }
            _ => bail!(
                "the header is damaged: it takes `{TRACE_MAGIC} {format} process endpoint place policy`"
            ),
        };
        let (endpoint, place) = (self.label(endpoint)?, self.label(place)?);
        self.aliases.insert(place, endpoint);
        self.owners.insert(endpoint, process.to_string());
        Ok(self.sender = Some(Sender {
            label: endpoint,
            format,
        }))
    }

    fn recorded(&mut self, sender: Sender, fields: &[&str]) -> Result<()> {
        let (time, to, bytes, link) = match (sender.format, fields) {
            (1, [time, to, bytes]) => (time, to, bytes, None),
            (1, _) => bail!(
                "it takes the 3 fields `time destination bytes`, but has {}",
                fields.len()
            ),
            (_, [time, to, bytes, link]) => (time, to, bytes, Some(Link::parse(link)?)),
            _ => bail!(
                "it takes the 4 fields `time destination bytes link`, but has {}",
                fields.len()
            ),
        };
        let (time, bytes) = (number("time", time)?, number("size", bytes)?);
        let message = Message {
            from: sender.label,
            to: self.label(to)?,
            bytes,
        };
        if let Some(link) = link {
            note_link(&mut self.links, pair_of(&message), link);
        }
        Ok(self.messages.push((time, message)))
    }

    fn row(&mut self, line: &str) -> Result<()> {
        ensure!(
            self.owners.is_empty(),
            "the file does not start with a {TRACE_MAGIC} header, as the folder's others do"
        );
        let Some([from, to, bytes]) = self.layout.read(line)? else {
            return Ok(());
        };
        let mut rank = |what, text| {
            let rank = rows::whole_number(what, text)?;
            ensure!(
                rank < MOST_ENDPOINTS as u64,
                "the {what} is {rank}, but the limit on ranks is {}",
                MOST_ENDPOINTS - 1
            );
            self.label(&rank.to_string())
        };
        let message = Message {
            from: rank("source", from)?,
            to: rank("destination", to)?,
            bytes: rows::whole_number("size", bytes)?,
        };
        Ok(self.messages.push((0, message)))
    }

    fn finish(mut self) -> Result<Trace> {
        ensure!(
            !self.messages.is_empty(),
            "it has no messages; a trace is `src dst bytes` lines, or an FI_WEFT_TRACE folder"
        );
        self.messages.sort_by_key(|(time, _)| *time);
        let (mut endpoints, mut processes, mut process_of) =
            (HashMap::new(), HashMap::new(), Vec::new());
        let mut endpoint = |label: u32| {
            let label = *self.aliases.get(&label).unwrap_or(&label);
            *endpoints.entry(label).or_insert_with(|| {
                // An endpoint that recorded nothing is a process of its own.
                let next = processes.len() as u32;
                process_of.push(
                    *processes
                        .entry(self.owners.get(&label).ok_or(label))
                        .or_insert(next),
                );
                process_of.len() as u32 - 1
            })
        };
        let renumber = |(_, old): (u64, Message)| Message {
            from: endpoint(old.from),
            to: endpoint(old.to),
            ..old
        };
        let messages = self.messages.into_iter().map(renumber).collect();
        let mut links = HashMap::new();
        for (labels, link) in self.links {
            let mut pair = labels.map(&mut endpoint);
            pair.sort();
            note_link(&mut links, pair, link);
        }
        ensure!(
            process_of.len() <= MOST_ENDPOINTS,
            "the trace passes the limit of {MOST_ENDPOINTS} endpoints"
        );
        Ok(Trace {
            process_of,
            messages,
            links,
            policies: self.policies,
            cut_lines: self.cut_lines,
        })
    }
}
