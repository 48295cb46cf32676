//! Peers' one-sided operations on our regions.

use super::Engine;
use super::state::*;
use crate::atomic::{MAX_BYTES, Op, Operation};
use crate::link::{Kind, Links, Purpose, Window};
use crate::mem::View;
use crate::op::{Cause, Completion, Error, PeerId, Queue, Token};
use crate::region::{Access, Grant};
use crate::wire::{Frame, Header, Malformed, NO_ID, PLACED, Targets};

impl<L: Links> Engine<L> {
    /// Counts a peer's operation, and prepares the completion that it may yield here.
    #[inline(always)]
    fn serve(
        &mut self,
        source: PeerId,
        kind: Kind,
        queue: Queue,
        targets: &Targets,
        cause: Cause,
    ) -> Completion {
        let len = targets.total() as usize;
        self.stats.on(kind).served += 1;
        self.count_use(source, len);
        let token = Token {
            context: targets.list().first().map_or(0, |first| first.key),
            label: queue.0.into(),
        };
        Completion {
            len,
            source,
            cause,
            ..Completion::of(token, None)
        }
    }

    fn is_reported(&self, report: &Completion, grant: &Grant) -> bool {
        report.data.is_some() || self.config.count_remote || grant.counted
    }

    #[inline(always)]
    fn answer(&mut self, id: PeerId, op: u64, error: Option<Error>) {
        if let Some(error) = error {
            log::warn!(
                "refused a one-sided operation from {}: {error}",
                self.peer(id).name
            );
        }
        if op != NO_ID || error.is_some() {
            self.reply(
                id,
                Frame::Done {
                    id: op,
                    status: error.map_or(0, |error| error as u64),
                },
            );
        }
    }

    #[allow(clippy::too_many_arguments)]
    pub(super) fn on_write(
        &mut self,
        id: PeerId,
        kind: Kind,
        header: Header,
        op: u64,
        data: u64,
        targets: &Targets,
        payload: View,
    ) -> Result<(), Malformed> {
        let report = Completion {
            data: header.data(data),
            ..self.serve(id, kind, header.queue, targets, Cause::Written)
        };
        let whole = header.flags & PLACED != 0 || payload.len() == report.len;
        let grant = self.config.regions.grant(targets, Access::WRITE, !whole);
        if whole {
            if let Ok(Ok(buffers)) = grant.as_ref().map(Grant::buffers) {
                buffers.scatter(0, payload);
            }
            self.finish_write(id, op, report, grant);
            return Ok(());
        }
        self.expect_no_sink(id)?;
        let to = Destination::Region { id: op, grant };
        self.work(id).sink = Some(Box::new(Sink {
            at: 0,
            total: report.len,
            queue: header.queue,
            report,
            to,
        }));
        self.on_more(id, payload)
    }

    #[inline(always)]
    pub(super) fn finish_write(
        &mut self,
        id: PeerId,
        op: u64,
        report: Completion,
        grant: Result<Grant, Error>,
    ) {
        let outcome = grant.and_then(|grant| {
            let addr = grant.buffers()?.addr();
            if self.is_reported(&report, &grant) {
                self.completions.push_back(Completion { addr, ..report });
            }
            Ok(())
        });
        self.answer(id, op, outcome.err());
    }

    pub(super) fn on_read(
        &mut self,
        id: PeerId,
        kind: Kind,
        queue: Queue,
        op: u64,
        targets: &Targets,
    ) {
        let report = self.serve(id, kind, queue, targets, Cause::Read);
        match self.config.regions.grant(targets, Access::READ, true) {
            Err(error) => self.answer(id, op, Some(error)),
            Ok(grant) => {
                let then = if self.is_reported(&report, &grant) {
                    Then::Report(report.into())
                } else {
                    Then::Nothing
                };
                let (frame, payload) =
                    (Frame::Data { id: op, at: 0 }, Payload::Region(grant.into()));
                self.work(id).bulk.push_back(Job {
                    frame,
                    flags: 0,
                    queue,
                    payload,
                    left: 0..report.len,
                    then,
                });
            }
        }
    }

    pub(super) fn on_atomic(
        &mut self,
        id: PeerId,
        kind: Kind,
        header: Header,
        (op, data, operation): (u64, u64, u64),
        targets: &Targets,
        payload: View,
    ) -> Result<(), Malformed> {
        let (operation, fetch) =
            Operation::unpack(operation).ok_or(Malformed("an atomic operation is undefined"))?;
        let whole = targets
            .list()
            .iter()
            .all(|target| target.len % operation.size() as u64 == 0);
        if !whole
            || targets.total() > MAX_BYTES as u64
            || payload.len() != targets.total() as usize * operation.arrays()
        {
            return Err(Malformed("an atomic operation's sizes do not agree"));
        }
        let (access, cause) = match (operation.op(), fetch) {
            (Op::Read, _) => (Access::READ, Cause::Read),
            (_, true) => (Access::BOTH, Cause::Fetched),
            (_, false) => (Access::WRITE, Cause::Updated),
        };
        let report = Completion {
            data: header.data(data),
            ..self.serve(id, kind, header.queue, targets, cause)
        };
        let mut old = Vec::with_capacity(report.len);
        let outcome = self
            .config
            .regions
            .grant(targets, access, false)
            .and_then(|grant| {
                let _one_at_a_time = self.config.atomics.lock();
                operation.execute(grant.buffers()?.spans(), payload, &mut old);
                if self.is_reported(&report, &grant) {
                    self.completions.push_back(report);
                }
                Ok(())
            });
        match outcome {
            Ok(()) if fetch => self.reply_with(id, Frame::Data { id: op, at: 0 }, 0, &old),
            outcome => self.answer(id, op, outcome.err()),
        }
        Ok(())
    }

    /// Lets the peer reach a region directly, if the region and the link allow that.
    pub(super) fn on_ask(&mut self, id: PeerId, key: u64, number: u64) {
        let (region, peer) = (self.config.regions.get(key), &self.peers[id.0 as usize]);
        let Some(conn) = self
            .conns
            .get_mut(peer.conn as usize)
            .filter(|_| u64::from(peer.number) == number)
        else {
            // The connection that it asked for is gone, and the question with it.
            return;
        };
        conn.has_lent = true;
        let (base, len) = region
            .as_ref()
            .map_or((0, 0), |region| (region.base, region.memory.len() as u64));
        let direct = region.filter(|region| {
            !self.config.count_remote && !region.is_counted() && region.access.0 != 0
        });
        if let Some(region) = direct.as_ref().filter(|_| !self.lent.contains_key(&key)) {
            let purpose = Purpose::Lease {
                read: region.access.allows(Access::READ),
                write: region.access.allows(Access::WRITE),
            };
            self.lent.extend(
                self.links
                    .pin(conn.route.kind, region.memory, purpose)
                    .map(|lent| (key, lent)),
            );
        }
        let lent = direct
            .zip(self.lent.get(&key))
            .map(|(region, (_, window))| (region.access.0.into(), *window));
        let (access, window) = lent.unwrap_or((0, Window::default()));
        self.reply(
            id,
            Frame::Lease {
                key,
                number,
                base,
                len,
                access,
                window,
            },
        );
    }

    /// From now on, reports every remote access to any region.
    pub fn count_remote(&mut self) {
        self.config.count_remote = true;
    }

    /// Ends direct access to a region, and returns whether there was any. After this no NIC touches it.
    pub fn revoke(&mut self, key: u64) -> bool {
        let lent = self.lent.remove(&key).is_some();
        if lent {
            let holders: Vec<_> = self
                .conns
                .iter()
                .filter(|(_, conn)| conn.has_lent)
                .map(|(_, conn)| conn.peer)
                .collect();
            holders
                .into_iter()
                .for_each(|id| self.reply(id, Frame::Revoke { key }));
            self.catch_up();
        }
        lent
    }
}
