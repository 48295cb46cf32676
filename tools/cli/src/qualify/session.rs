//! A trial's endpoints, and waiting for their operations with a deadline.

use std::ops::Range;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use libfabric_sys::{FI_ATOMIC, FI_MSG, FI_RMA, FI_TAGGED, fi_addr_t};

use super::trial::{Address, Carrier, Fault, Kind, Measured, RXM, Symptom, Trial};
use super::wire::Said;
use crate::buffer::{Buffer, Place};
use crate::fabric::{Endpoint, Hints, Op, RemoteBuffer};
use crate::libfabric::Libfabric;
use crate::text::print_json;

/// An endpoint's memory has three areas, each with room for the longest transfer, and then some words.
pub const LONGEST: usize = 4 << 20;
const AREA: usize = LONGEST + (64 << 10);
pub const SOURCE: usize = 0;
pub const SINK: usize = AREA;
pub const REGION: usize = 2 * AREA;
pub const WORDS: usize = 3 * AREA;
const TOLD: usize = WORDS + 64;
const HEARD: usize = WORDS + 128;
const MEMORY: usize = WORDS + 192;

const WORD_TAG: u64 = 1 << 40;
const SIGNAL_TAG: u64 = 1 << 41;
/// The context of a signal's receive. That of any other is its length.
const SIGNAL: usize = usize::MAX;
/// Lets the plugin's own timeout come first, since that names the peer and the cause.
const GRACE: Duration = Duration::from_secs(3);
/// A longer wait yields the core, which the other side may need. A card's round trip is shorter.
const SPIN: Duration = Duration::from_micros(15);

/// One of this side's endpoints, and one of the other's.
#[derive(Clone, Copy, Default)]
struct Route {
    endpoint: usize,
    peer: fi_addr_t,
    region: RemoteBuffer,
}

pub struct Session {
    pub trial: Trial,
    pub measured: Measured,
    /// What is being done, in words.
    pub stage: String,
    /// What it would mean if nothing completed now.
    pub silence: Symptom,
    endpoints: Vec<Endpoint>,
    addresses: Vec<Address>,
    routes: Vec<Route>,
    route: Route,
    sends: usize,
    receives: usize,
    /// How many have arrived.
    signals: u64,
    shared: Receiver<Vec<Address>>,
}

impl Session {
    /// `shared` gives what the other side shares.
    pub fn open(trial: Trial, shared: Receiver<Vec<Address>>) -> Result<Session> {
        anyhow::ensure!(
            trial.carrier != Carrier::Rxm || trial.options.memory == Place::Host,
            "it takes GPU memory only in regions, so it is measured only without --device"
        );
        let libfabric = Libfabric::load()?;
        let is_one_sided = matches!(trial.kind, Kind::Data | Kind::Break);
        let hints = Hints {
            provider: match trial.carrier {
                Carrier::Rxm => RXM,
                _ => c"weft",
            },
            caps: FI_MSG | FI_TAGGED | if is_one_sided { FI_RMA | FI_ATOMIC } else { 0 },
        };
        let (mut endpoints, mut addresses) = (Vec::new(), Vec::new());
        for _ in 0..trial.endpoints() {
            let memory = Buffer::allocate(MEMORY, trial.options.memory)?;
            let mut endpoint = Endpoint::open(&libfabric, &hints, memory)?;
            let region = if is_one_sided {
                endpoint.expose(REGION..REGION + AREA)?
            } else {
                RemoteBuffer::default()
            };
            let name = endpoint.name()?;
            addresses.push(Address { name, region });
            endpoints.push(endpoint);
        }
        Ok(Session {
            trial,
            measured: Measured::default(),
            stage: "the first message".into(),
            silence: Symptom::Unreachable,
            endpoints,
            addresses,
            routes: Vec::new(),
            route: Route::default(),
            sends: 0,
            receives: 0,
            signals: 0,
            shared,
        })
    }

    /// Waits for the other side, and not through the fabric. The leader ends a wait that is too long.
    pub fn rendezvous(&mut self) -> Result<Vec<Address>> {
        print_json(&Said::Share(std::mem::take(&mut self.addresses)))?;
        loop {
            if let Ok(theirs) = self.shared.recv_timeout(Duration::from_millis(1)) {
                return Ok(theirs);
            }
            self.poll()?;
        }
    }

    /// Swaps addresses, and sends a first message each way.
    pub fn connect(&mut self) -> Result<()> {
        let theirs = self.rendezvous()?;
        let side = self.trial.side.other();
        let expected = Trial { side, ..self.trial }.endpoints();
        ensure!(theirs.len() == expected, "the other side has no address");
        for index in 0..theirs.len().max(self.endpoints.len()) {
            let (endpoint, address) = (index % self.endpoints.len(), &theirs[index % expected]);
            self.routes.push(Route {
                endpoint,
                peer: self.endpoints[endpoint].insert(&address.name)?,
                region: address.region,
            });
        }
        self.take_route(0);
        self.sync()?;
        self.silence = Symptom::Stalled;
        Ok(())
    }

    pub fn routes(&self) -> usize {
        self.routes.len()
    }

    /// Later calls use this pair of endpoints.
    pub fn take_route(&mut self, index: usize) {
        self.route = self.routes[index];
    }

    /// A place in the peer's region.
    pub fn remote(&self, offset: usize) -> RemoteBuffer {
        let RemoteBuffer { address, key } = self.route.region;
        let address = address.wrapping_add(offset as u64);
        RemoteBuffer { address, key }
    }

    pub fn fill(&mut self, at: usize, bytes: &[u8]) {
        self.endpoints[self.route.endpoint].fill(at, bytes)
    }

    pub fn memory(&self) -> &Buffer {
        self.endpoints[self.route.endpoint].memory()
    }

    /// Returns whether anything has completed.
    fn poll(&mut self) -> Result<bool> {
        let before = self.sends + self.receives;
        for endpoint in &mut self.endpoints {
            let Some(completion) = endpoint.poll()? else {
                continue;
            };
            let wrong = |detail: String| Fault::new(Symptom::WrongData, detail);
            let pending = match completion.received {
                None => &mut self.sends,
                Some(0) if completion.context == SIGNAL => {
                    self.signals += 1;
                    &mut self.receives
                }
                Some(len) if len == completion.context => &mut self.receives,
                Some(len) => bail!(wrong(format!(
                    "a message of {} bytes arrived with {len}",
                    completion.context
                ))),
            };
            ensure!(*pending > 0, wrong("an operation completed twice".into()));
            *pending -= 1;
        }
        Ok(self.sends + self.receives < before)
    }

    fn poll_until(&mut self, mut is_done: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        let (mut polls, mut quiet_since) = (0u32, None);
        while !is_done(self)? {
            if self.poll()? {
                (polls, quiet_since) = (0, None);
            }
            polls = polls.wrapping_add(1);
            if polls % 64 == 0 {
                let quiet = quiet_since.get_or_insert_with(Instant::now).elapsed();
                if quiet > self.trial.patience() + GRACE {
                    let detail = format!("nothing completed in {} seconds", quiet.as_secs());
                    bail!(Fault::new(self.silence, detail));
                }
                if quiet > SPIN {
                    std::thread::yield_now();
                }
            }
        }
        Ok(())
    }

    /// A receive must be as long as its message.
    pub fn post(&mut self, op: Op) -> Result<()> {
        let expected = match &op {
            Op::ReceiveTagged(_, SIGNAL_TAG) => Some(SIGNAL),
            Op::Receive(to) | Op::ReceiveTagged(to, _) => Some(to.len()),
            Op::ReceiveScattered(to, _) => Some(to.iter().map(Range::len).sum()),
            _ => None,
        };
        let (Route { endpoint, peer, .. }, context) = (self.route, expected.unwrap_or(0));
        self.poll_until(|this| this.endpoints[endpoint].post(&op, peer, context))?;
        match (expected, op) {
            (Some(_), _) => self.receives += 1,
            (None, Op::Inject(_)) => {}
            (None, _) => self.sends += 1,
        }
        Ok(())
    }

    pub fn wait_for_receives(&mut self) -> Result<()> {
        self.poll_until(|this| Ok(this.receives == 0))
    }

    pub fn wait(&mut self) -> Result<()> {
        self.poll_until(|this| Ok(this.sends + this.receives == 0))
    }

    /// An empty message, which arrives after all earlier ones.
    pub fn signal(&mut self) -> Result<()> {
        self.post(Op::SendTagged(TOLD..TOLD, SIGNAL_TAG))
    }

    pub fn expect_signal(&mut self) -> Result<()> {
        self.post(Op::ReceiveTagged(HEARD..HEARD, SIGNAL_TAG))
    }

    /// Returns when the other side has got here too. Earlier operations may still be under way.
    pub fn ready(&mut self) -> Result<()> {
        let signals = self.signals;
        self.expect_signal()?;
        self.signal()?;
        self.poll_until(|this| Ok(this.signals > signals))
    }

    /// Returns when the other side has got here too, and all of this side's operations have ended.
    pub fn sync(&mut self) -> Result<()> {
        self.swap(0).map(drop)
    }

    /// As [`Session::sync`], with a word each way.
    pub fn swap(&mut self, word: u64) -> Result<u64> {
        self.fill(TOLD, &word.to_ne_bytes());
        self.post(Op::ReceiveTagged(HEARD..HEARD + 8, WORD_TAG))?;
        self.post(Op::SendTagged(TOLD..TOLD + 8, WORD_TAG))?;
        self.wait()?;
        Ok(self.memory().word(HEARD))
    }

    /// Compares what has arrived with what was sent.
    pub fn check(&mut self, at: usize, expected: &[u8]) -> Result<()> {
        let mut found = vec![0; expected.len()];
        self.memory().read(at, &mut found);
        if found != expected {
            let mut wrong = (0..found.len()).filter(|at| found[*at] != expected[*at]);
            let first = wrong.next().unwrap_or_default();
            let count = crate::text::plural(1 + wrong.count(), "byte", "bytes");
            let detail = format!(
                "{count} arrived changed: at offset {first} is {:#04x}, where {:#04x} was sent",
                found[first], expected[first]
            );
            bail!(Fault::new(Symptom::WrongData, detail));
        }
        self.measured.checked_bytes += expected.len() as u64;
        Ok(())
    }
}

/// Bytes that differ for each seed, and have no period for a misplaced piece to hide in.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
