//! The target's side of emulated one-sided operations: checking them against our regions, and carrying them out.

use parking_lot::Mutex;
use std::sync::Arc;
use weft_transport::{Host, Link, RemoteAccess, Span, Transports, View};

use super::exposed::Exposed;

use super::job::{Destination, Job, Payload, Reassembly, Served, Then};
use crate::context::Context;
use crate::keys::PeerId;
use crate::op::{Cause, Completion, Error, OpContext};
use crate::reduce::{MAX_BYTES, Operator, Reduction};
use crate::region::{Grant, RegionCache, Regions, Term};
use crate::wire::{Frame, FrameFlags, Header, Malformed, NO_ID, Targets};

/// What the frames of all one-sided operations have.
pub struct Remote<'a> {
    pub peer: PeerId,
    pub link: Link,
    pub header: Header,
    pub payload: View<'a>,
    pub id: u64,
    pub data: u64,
    pub targets: &'a Targets,
}

pub struct Responder<T: Transports> {
    pub regions: RegionCache,
    atomics: Arc<Mutex<()>>,
    /// The accesses that are reported, to whichever region.
    pub(super) counted: RemoteAccess,
    pub(super) exposed: Exposed<T>,
}

impl Remote<'_> {
    /// Counts the operation, and prepares the completion that it may yield here.
    #[inline(always)]
    fn count<T: Transports>(&self, cx: &mut Context<T>, cause: Cause) -> Completion {
        let len = self.targets.total() as usize;
        cx.stats.on(self.link).served += 1;
        cx.streams.count_use(self.peer, len);
        let context = self.targets.list().first().map_or(0, |first| first.key);
        let op = OpContext {
            context,
            route: self.header.queue().0.into(),
        };
        Completion {
            len,
            source: self.peer,
            cause,
            ..Completion::success(op)
        }
    }
}

#[inline(always)]
fn finish<T: Transports>(cx: &mut Context<T>, peer: PeerId, id: u64, outcome: Result<(), Error>) {
    if let Err(error) = outcome {
        let name = &cx.peers[peer].name;
        log::warn!("refused a one-sided operation from {name}: {error}");
    }
    if id != NO_ID || outcome.is_err() {
        cx.control(peer, Frame::fin(id, outcome));
    }
}

/// Counts the bytes of a write that came in frames, if they went to device memory.
#[inline(always)]
pub fn count_copied<T: Transports>(cx: &mut Context<T>, grant: &Result<Grant, Error>, len: usize) {
    if grant.as_ref().is_ok_and(|grant| grant.device().is_some()) {
        cx.stats.events.device_staged_bytes += len as u64;
    }
}

impl<T: Transports> Responder<T> {
    /// `atomics` is held for each element that no CPU instruction covers.
    pub fn new(regions: Regions, atomics: Arc<Mutex<()>>) -> Self {
        Responder {
            regions: RegionCache::new(regions),
            atomics,
            counted: RemoteAccess::empty(),
            exposed: Exposed::default(),
        }
    }

    /// The completion that an operation yields here, if any.
    #[inline(always)]
    pub(super) fn report(&self, mut completion: Completion, grant: &Grant) -> Option<Completion> {
        completion.op.route |= u64::from(grant.counter) << 8;
        let is_counted = !self.counted.is_empty() || grant.counter != 0;
        (completion.data.is_some() || is_counted).then_some(completion)
    }

    /// Returns the write if it has more segments. The first has then not been stored.
    #[inline]
    pub fn on_write(&mut self, cx: &mut Context<T>, write: &Remote) -> Option<Reassembly> {
        let (header, id, targets) = (write.header, write.id, write.targets);
        let envelope = Completion {
            data: header.data(write.data),
            ..write.count(cx, Cause::Written)
        };
        let access = RemoteAccess::WRITE;
        if !header.flags().contains(FrameFlags::PLACED) && write.payload.len() != envelope.len {
            let grant = self.regions.grant(targets, access, Term::Lasting);
            let to = Destination::Region { id, grant };
            return Some(Reassembly::new(header.queue(), envelope, to));
        }
        let grant = self.regions.grant(targets, access, Term::Call);
        let grant = grant.and_then(|grant| grant.store(0, write.payload).map(|()| grant));
        count_copied(cx, &grant, write.payload.len());
        self.finish_write(cx, id, envelope, grant);
        None
    }

    #[inline(always)]
    pub fn finish_write(
        &self,
        cx: &mut Context<T>,
        id: u64,
        envelope: Completion,
        grant: Result<Grant, Error>,
    ) {
        let outcome = grant.and_then(|grant| {
            let addr = grant.buffers()?.addr();
            if let Some(completion) = self.report(envelope, &grant) {
                cx.completions.push_back(Completion { addr, ..completion });
            }
            Ok(())
        });
        finish(cx, envelope.source, id, outcome);
    }

    /// Grants an operation that outlasts this call, or refuses it.
    fn admit(
        &mut self,
        cx: &mut Context<T>,
        op: &Remote,
        access: RemoteAccess,
        envelope: Completion,
    ) -> Option<Served> {
        let grant = self.regions.grant(op.targets, access, Term::Lasting);
        let refuse = |error: &Error| finish(cx, op.peer, op.id, Err(*error));
        let grant = grant.inspect_err(refuse).ok()?;
        Some(Served { grant, envelope })
    }

    pub(super) fn admit_read(&mut self, cx: &mut Context<T>, read: &Remote) -> Option<Served> {
        let envelope = read.count(cx, Cause::Read);
        self.admit(cx, read, RemoteAccess::READ, envelope)
    }

    pub(super) fn admit_write(&mut self, cx: &mut Context<T>, write: &Remote) -> Option<Served> {
        let envelope = Completion {
            data: write.header.data(write.data),
            ..write.count(cx, Cause::Written)
        };
        self.admit(cx, write, RemoteAccess::WRITE, envelope)
    }

    /// The job that sends a read's data in frames.
    pub(super) fn reply_to_read(&self, read: &Remote, Served { grant, envelope }: Served) -> Job {
        let report = self.report(envelope, &grant);
        let then = report.map_or(Then::Nothing, |completion| Then::Report(completion.into()));
        let (payload, queue) = (Payload::Region(grant.into()), read.header.queue());
        Job::data(read.id, payload, 0..envelope.len, queue, then)
    }

    pub fn on_atomic(
        &mut self,
        cx: &mut Context<T>,
        atomic: &Remote,
        reduction: u64,
    ) -> Result<(), Malformed> {
        let (peer, id, targets, payload) = (atomic.peer, atomic.id, atomic.targets, atomic.payload);
        let (reduction, fetch) =
            Reduction::unpack(reduction).ok_or(Malformed("an atomic operation is undefined"))?;
        let size = reduction.size() as u64;
        if targets.list().iter().any(|target| target.len % size != 0)
            || targets.total() > MAX_BYTES as u64
            || payload.len() != targets.total() as usize * reduction.arrays()
        {
            return Err(Malformed("an atomic operation's sizes do not agree"));
        }
        let (access, cause) = match (reduction.operator(), fetch) {
            (Operator::Read, _) => (RemoteAccess::READ, Cause::Read),
            (_, true) => (RemoteAccess::all(), Cause::Fetched),
            (_, false) => (RemoteAccess::WRITE, Cause::Updated),
        };
        let completion = Completion {
            data: atomic.header.data(atomic.data),
            ..atomic.count(cx, cause)
        };
        let mut old = Vec::with_capacity(completion.len);
        let grant = self.regions.grant(targets, access, Term::Call);
        let outcome = grant.and_then(|grant| {
            if let Some(device) = grant.device() {
                // Only a copy can be computed on, so all of the process's atomics on device memory take turns.
                let (_turn, mut copy) = (self.atomics.lock(), vec![0; completion.len]);
                let memory = Span::from(&mut copy[..]);
                cx.copy(device, 0, Host::Sink(memory))?;
                reduction.execute(&[memory], payload, &mut old, &Mutex::new(()));
                if access.contains(RemoteAccess::WRITE) && copy != old {
                    cx.copy(device, 0, Host::Source(copy[..].into()))?;
                }
            } else {
                let spans = grant.mapped(access)?.spans();
                reduction.execute(spans, payload, &mut old, &self.atomics);
            }
            cx.completions.extend(self.report(completion, &grant));
            Ok(())
        });
        match outcome {
            Ok(()) if fetch => {
                cx.control_with(peer, Frame::Data { id, at: 0 }, FrameFlags::empty(), &old)
            }
            outcome => finish(cx, peer, id, outcome),
        }
        Ok(())
    }
}
