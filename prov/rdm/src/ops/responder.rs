//! The target's side of one-sided operations: checking them against our regions, and giving out rkeys.

use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::Mutex;
use weft_transport::{Access, ConnId, Link, RemoteAccess, RemoteBuffer, Transports, View};

use super::job::{Destination, Job, Payload, Reassembly, Then};
use crate::context::Context;
use crate::keys::{PeerId, SideTable};
use crate::op::{Cause, Completion, Error, OpContext};
use crate::reduce::{MAX_BYTES, Operator, Reduction};
use crate::region::{Grant, Regions, Term};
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
    regions: Regions,
    atomics: Arc<Mutex<()>>,
    /// Report every remote access, to any region.
    count_all: bool,
    /// Regions that peers may reach by rkey.
    exposed: HashMap<u64, (T::Registration, RemoteBuffer)>,
    /// Whether the peer may have cached rkeys of ours.
    has_rkeys: SideTable<ConnId, bool>,
}

impl Remote<'_> {
    /// Counts the operation, and prepares the completion that it may yield here.
    #[inline(always)]
    fn count<T>(&self, cx: &mut Context<T>, cause: Cause) -> Completion {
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

impl<T: Transports> Responder<T> {
    /// `atomics` is held during each atomic operation, since no CPU instruction covers some.
    pub fn new(regions: Regions, atomics: Arc<Mutex<()>>) -> Self {
        Responder {
            regions,
            atomics,
            count_all: false,
            exposed: HashMap::new(),
            has_rkeys: SideTable::default(),
        }
    }

    pub fn count_all(&mut self) {
        self.count_all = true;
    }

    fn is_reported(&self, completion: &Completion, grant: &Grant) -> bool {
        completion.data.is_some() || self.count_all || grant.counted
    }

    /// Returns the write if it has more segments. The first has then not been stored.
    #[inline]
    pub fn on_write(&self, cx: &mut Context<T>, write: &Remote) -> Option<Reassembly> {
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
        if let Ok(Ok(buffers)) = grant.as_ref().map(Grant::buffers) {
            buffers.scatter(0, write.payload);
        }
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
            if self.is_reported(&envelope, &grant) {
                cx.completions.push_back(Completion { addr, ..envelope });
            }
            Ok(())
        });
        finish(cx, envelope.source, id, outcome);
    }

    /// Returns the job that sends the data.
    pub fn on_read(&self, cx: &mut Context<T>, read: &Remote) -> Option<Job> {
        let completion = read.count(cx, Cause::Read);
        let (id, access) = (read.id, RemoteAccess::READ);
        let grant = self.regions.grant(read.targets, access, Term::Lasting);
        let refuse = |error: &Error| finish(cx, read.peer, id, Err(*error));
        let grant = grant.inspect_err(refuse).ok()?;
        let then = if self.is_reported(&completion, &grant) {
            Then::Report(completion.into())
        } else {
            Then::Nothing
        };
        let (payload, queue) = (Payload::Region(grant.into()), read.header.queue());
        Some(Job::data(id, payload, 0..completion.len, queue, then))
    }

    pub fn on_atomic(
        &self,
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
            let _one_at_a_time = self.atomics.lock();
            reduction.execute(grant.buffers()?.spans(), payload, &mut old);
            if self.is_reported(&completion, &grant) {
                cx.completions.push_back(completion);
            }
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

    /// Gives the peer a region's rkeys, if the region and the transport allow that.
    pub fn on_rkey_request(&mut self, cx: &mut Context<T>, peer: PeerId, key: u64, serial: u64) {
        // If the connection that it asked for is gone, so is the request.
        let Some(conn) = cx.streams[peer].conn_with_serial(serial) else {
            return;
        };
        self.has_rkeys[conn] = true;
        let region = self.regions.get(key);
        let (base, len) = region
            .as_ref()
            .map_or((0, 0), |region| (region.base, region.memory.len() as u64));
        let region = region
            .filter(|region| !self.count_all && !region.is_counted() && !region.access.is_empty());
        if let Some(region) = region.as_ref().filter(|_| !self.exposed.contains_key(&key)) {
            let access = Access::Region(region.access);
            // SAFETY: a region's memory is valid until `revoke`, which drops the registration.
            let exposed = unsafe { cx.transports.register(conn.link(), region.memory, access) };
            self.exposed.extend(exposed.map(|exposed| (key, exposed)));
        }
        let (access, remote) = match region.zip(self.exposed.get(&key)) {
            Some((region, (_, remote))) => (region.access.bits().into(), *remote),
            None => Default::default(),
        };
        let reply = Frame::RkeyReply {
            key,
            serial,
            base,
            len,
            access,
            remote,
        };
        cx.control(peer, reply);
    }

    /// Ends access by rkey to a region, and returns whether there was any.
    pub fn revoke(&mut self, cx: &mut Context<T>, key: u64) -> bool {
        if self.exposed.remove(&key).is_none() {
            return false;
        }
        let holders = cx.streams.conns().filter(|conn| self.has_rkeys[conn.id]);
        for peer in holders.map(|conn| conn.peer).collect::<Vec<_>>() {
            cx.control(peer, Frame::RkeyRevoke { key });
        }
        true
    }

    pub fn on_closed(&mut self, conn: ConnId) {
        self.has_rkeys[conn] = false;
    }
}
