//! Sends real messages over one link. A process's links are fixed, so each probe is a child: `weft probe ROLE`.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};
use clap::ValueEnum;
use libfabric_sys::{FI_MSG, fi_addr_t};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weft_transport::Name;

use crate::buffer::{Buffer, Place};
use crate::fabric::{Completion, Endpoint, Hints, Op};
use crate::libfabric::Libfabric;

pub const PATIENCE: Duration = Duration::from_secs(10);
/// How long latency and bandwidth are each measured.
const SPAN: Duration = Duration::from_millis(500);
const LONGEST_LINE: usize = 4096;
const LAST: u64 = u64::MAX;
/// The longest message, and how many can be under way in each direction.
const LONGEST: usize = 1 << 20;
const WINDOW: usize = 4;
/// Every byte of a long message.
const FILL: u8 = 0x5a;
/// The memory has what long messages are sent from, a slot for each receive, and then what words are sent from.
const WORD: usize = (1 + WINDOW) * LONGEST;

/// Both ends of a ping have a socket to the other as standard input.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Role {
    Measure,
    Echo,
    /// Both ends, briefly, in one process.
    Both,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Figures {
    /// The first round trip, less a warm one.
    pub connect_us: f64,
    /// Half of the median round trip of 8 bytes.
    pub latency_us: f64,
    pub bytes_per_second: f64,
}

/// Runs a probe with these `FI_WEFT_*` settings. The plugin's own complaints become part of the error.
pub fn spawn(
    role: Role,
    place: Place,
    folder: &Path,
    settings: &[(&str, String)],
    input: Stdio,
) -> Result<Option<Figures>> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args([
            "probe",
            &format!("{role:?}").to_lowercase(),
            &format!("{place:?}").to_lowercase(),
        ])
        .stdin(input)
        .envs(settings.iter().cloned());
    command
        .env("FI_PROVIDER", "weft")
        .env("FI_PROVIDER_PATH", folder)
        .env("FI_WEFT_DATAGRAMS", "0");
    let output = crate::child::output(
        command
            .env_remove("FI_WEFT_TRACE")
            .env_remove("FI_WEFT_STATS"),
        4 * PATIENCE,
    )?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        let causes: Vec<_> = said
            .lines()
            .filter_map(|line| line.strip_prefix("weft: "))
            .collect();
        bail!(if causes.is_empty() {
            format!("the test ended with {}", output.status)
        } else {
            causes.join("; ")
        });
    }
    Ok(serde_json::from_slice(&output.stdout)?)
}

pub fn send_line(mut socket: impl Write, value: &impl Serialize) -> Result<()> {
    Ok(socket.write_all((serde_json::to_string(value)? + "\n").as_bytes())?)
}

/// Reads one line and no further, since another process may read the next.
pub fn receive_line<T: DeserializeOwned>(mut socket: impl Read) -> Result<T> {
    let (mut line, mut byte) = (Vec::new(), [0]);
    while byte != *b"\n" && line.len() < LONGEST_LINE {
        socket
            .read_exact(&mut byte)
            .context("the other end has gone or is silent; see what it printed")?;
        line.extend(byte);
    }
    serde_json::from_slice(&line)
        .ok()
        .context("the other end is not weft ping, or is from another release")
}

/// It has one peer, and keeps [`WINDOW`] receives posted.
struct End {
    endpoint: Endpoint,
    peer: fi_addr_t,
}

impl End {
    fn open(libfabric: &Libfabric, place: Place) -> Result<End> {
        let hints = Hints {
            provider: c"weft",
            caps: FI_MSG,
        };
        let mut memory = Buffer::allocate(WORD + 8, place)?;
        memory.fill(0, &vec![FILL; LONGEST]);
        let endpoint = Endpoint::open(libfabric, &hints, memory)?;
        let mut end = End { endpoint, peer: 0 };
        for slot in 1..=WINDOW {
            end.post_receive(slot)?;
        }
        Ok(end)
    }

    fn post(&mut self, op: Op, context: usize) -> Result<()> {
        let is_posted = self.endpoint.post(&op, self.peer, context)?;
        ensure!(is_posted, "the endpoint's queue is full");
        Ok(())
    }

    fn post_receive(&mut self, slot: usize) -> Result<()> {
        self.post(Op::Receive(slot * LONGEST..(slot + 1) * LONGEST), slot)
    }

    fn send_word(&mut self, word: u64) -> Result<()> {
        self.endpoint.fill(WORD, &word.to_le_bytes());
        self.post(Op::Inject(WORD..WORD + 8), 0)
    }

    fn send_longest(&mut self) -> Result<()> {
        self.post(Op::Send(0..LONGEST), 0)
    }

    /// The last eight bytes of a message that has arrived, if one has.
    fn poll(&mut self) -> Result<Option<u64>> {
        let Some(Completion {
            context: slot,
            received: Some(len),
        }) = self.endpoint.poll()?
        else {
            return Ok(None);
        };
        ensure!(
            (1..=WINDOW).contains(&slot) && (8..=LONGEST).contains(&len),
            "a message has a wrong length"
        );
        let word = self.endpoint.memory().word(slot * LONGEST + len - 8);
        self.post_receive(slot)?;
        Ok(Some(u64::from_le(word)))
    }
}

/// Opens an endpoint and swaps addresses, or the reasons for having none.
fn meet(mut socket: impl Read + Write, place: Place) -> Result<End> {
    let opened = Libfabric::load().and_then(|libfabric| End::open(&libfabric, place));
    let opened = opened.and_then(|end| Ok((end.endpoint.name()?, end)));
    let told = send_line(
        &mut socket,
        &opened
            .as_ref()
            .map(|(name, _)| name)
            .map_err(|error| format!("{error:#}")),
    );
    let (_, mut end) = opened?;
    let theirs = receive_line::<Result<Vec<u8>, String>>(socket)?
        .map_err(Error::msg)
        .context("at the other end")?;
    let name = Name::parse(&theirs)
        .map_err(|bad| Error::msg(bad.text()))
        .context("the other end's address is unusable")?;
    end.peer = end.endpoint.insert(name.bytes())?;
    told.map(|()| end)
}

fn receive(end: &mut End) -> Result<u64> {
    let start = Instant::now();
    loop {
        for _ in 0..64 {
            if let Some(word) = end.poll()? {
                return Ok(word);
            }
        }
        ensure!(
            start.elapsed() < PATIENCE,
            "nothing arrived in {} seconds; check routes, firewalls and FI_WEFT_JOB_KEY",
            PATIENCE.as_secs()
        );
        // The other end may need this core.
        std::thread::yield_now();
    }
}

fn echo(mut socket: impl Read + Write, place: Place) -> Result<()> {
    let (mut end, mut word) = (meet(&mut socket, place)?, 0);
    while word != LAST {
        word = receive(&mut end)?;
        end.send_word(word)?;
    }
    receive_line(socket)
}

fn round_trip(end: &mut End, word: u64) -> Result<Duration> {
    let start = Instant::now();
    end.send_word(word)?;
    ensure!(receive(end)? == word, "a short message came back changed");
    Ok(start.elapsed())
}

/// Streams long messages for `span`, or one window of them if that takes longer, and returns bytes per second.
fn stream(end: &mut End, span: Duration) -> Result<f64> {
    let (start, mut sent, mut answered) = (Instant::now(), 0, 0);
    while answered < sent || sent == 0 {
        while sent < answered + WINDOW && (sent < WINDOW || start.elapsed() < span) {
            end.send_longest()?;
            sent += 1;
        }
        ensure!(
            receive(end)?.to_le_bytes() == [FILL; 8],
            "a long message arrived changed"
        );
        answered += 1;
    }
    Ok((sent * LONGEST) as f64 / start.elapsed().as_secs_f64())
}

fn measure(mut socket: impl Read + Write, place: Place, span: Duration) -> Result<Figures> {
    let mut end = meet(&mut socket, place)?;
    let first = round_trip(&mut end, 0)?;
    let (start, mut trips) = (Instant::now(), Vec::new());
    while trips.len() < 3 || start.elapsed() < span {
        trips.push(round_trip(&mut end, trips.len() as u64 + 1)?);
    }
    trips.sort();
    let median = trips[trips.len() / 2];
    // The first window pays for faulting in and registering the buffers.
    let cold = stream(&mut end, Duration::ZERO)?;
    let bytes_per_second = if span.is_zero() {
        cold
    } else {
        stream(&mut end, span)?
    };
    round_trip(&mut end, LAST)?;
    send_line(socket, &())?;
    let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
    Ok(Figures {
        connect_us: microseconds(first.saturating_sub(median)),
        latency_us: microseconds(median) / 2.0,
        bytes_per_second,
    })
}

pub fn run(role: Role, place: Place) -> Result<()> {
    let input = || {
        std::io::stdin()
            .as_fd()
            .try_clone_to_owned()
            .map(TcpStream::from)
    };
    let figures = match role {
        Role::Measure => Some(measure(input()?, place, SPAN)?),
        Role::Echo => echo(input()?, place).map(|()| None)?,
        Role::Both => {
            let (near, far) = UnixStream::pair()?;
            let other = std::thread::spawn(move || echo(far, place));
            let figures = measure(near, place, Duration::ZERO);
            let echoed = other.join().ok().context("the receiving thread panicked")?;
            Some(figures.and_then(|figures| echoed.map(|()| figures))?)
        }
    };
    Ok(crate::text::print_json(&figures)?)
}
