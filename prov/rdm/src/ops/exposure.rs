//! The target's side of zero-copy transfers: giving out rkeys, and taking them back.

use std::task::Poll;

use weft_transport::{Access, ConnId, Link, RemoteAccess, RemoteBuffer, Route, Transports};

use super::exposed::{Exposed, Wanted};
use super::responder::{Remote, Responder};
use crate::context::Context;
use crate::keys::PeerId;
use crate::region::Term;
use crate::wire::{Frame, RkeyTerms};

/// The most ranges that an engine has pinned on demand at once. Further operations are emulated.
const MAX_RANGES: usize = 1024;

impl<T: Transports> Responder<T> {
    /// Has such accesses reported from now on. The rkeys that are out were given on other terms.
    pub fn count(&mut self, cx: &mut Context<T>, access: RemoteAccess) {
        if !self.counted.contains(access) {
            self.counted |= access;
            let keys = self.exposed.regions.keys().map(|(key, _)| *key);
            for key in keys.collect::<Vec<_>>() {
                self.revoke(cx, key);
            }
        }
    }

    /// Gives the peer a region's rkeys, if the region and the transport allow that.
    pub fn on_rkey_request(&mut self, cx: &mut Context<T>, peer: PeerId, key: u64, serial: u64) {
        // If the connection that it asked for is gone, so is the request.
        if let Some(conn) = cx.streams[peer].conn_with_serial(serial) {
            self.exposed.has_rkeys[conn] = true;
            self.answer(cx, conn, Wanted::Region(key));
        }
    }

    /// Pins the pages that are in the range now, so the rkeys cannot be stale.
    pub fn on_pin_request(
        &mut self,
        cx: &mut Context<T>,
        request: &Remote,
        serial: u64,
        access: RemoteAccess,
    ) {
        let Some(conn) = cx.streams[request.peer].conn_with_serial(serial) else {
            return;
        };
        if let [target] = request.targets.list()
            && target.addr.saturating_add(target.len) <= isize::MAX as u64
            && self.exposed.ranges.len() < MAX_RANGES
            && let Ok(grant) = self.regions.grant(request.targets, access, Term::Call)
            && let Ok(Some(memory)) = grant.buffers().map(|buffers| buffers.contiguous())
            // SAFETY: only the transport's device or the kernel touches the range, and `revoke` drops the registration.
            && let Some(pinned) = unsafe { cx.transports.register(conn.link(), memory, Access::Unchecked(access), None) }
        {
            let ranges = &mut self.exposed.ranges;
            ranges.insert((conn, request.id), (target.key, pinned));
        }
        self.answer(cx, conn, Wanted::Range(request.id));
    }

    pub fn on_unpin(&mut self, cx: &Context<T>, peer: PeerId, id: u64) {
        if let Some(conn) = cx.streams[peer].conn {
            self.exposed.ranges.remove(&(conn, id));
        }
    }

    /// Whether a request waits for its memory to be pinned.
    #[inline]
    pub fn has_unanswered(&self) -> bool {
        !self.exposed.unanswered.is_empty()
    }

    /// In the peer's turn. No event tells of a registration's end, so a peer that waits for one stays in the backlog.
    #[cold]
    pub fn answer_again(&mut self, cx: &mut Context<T>, peer: PeerId) {
        let is_peers = |(conn, _): &mut (ConnId, _)| cx.streams[*conn].peer == peer;
        for (conn, wanted) in Vec::from_iter(self.exposed.unanswered.extract_if(.., is_peers)) {
            self.answer(cx, conn, wanted);
        }
    }

    fn answer(&mut self, cx: &mut Context<T>, conn: ConnId, wanted: Wanted) {
        let peer = cx.streams[conn].peer;
        let serial = cx.streams[peer].serial.into();
        let reply = match wanted {
            Wanted::Region(key) => self.poll_region(cx, cx.streams[conn].route, key, serial),
            Wanted::Range(id) => {
                let range = self.exposed.ranges.get_mut(&(conn, id));
                let remote = range.map(|(_, pinned)| cx.transports.poll_registration(pinned));
                remote
                    .unwrap_or(Poll::Ready(None))
                    .map(|remote| Frame::PinReply {
                        id,
                        serial,
                        remote: remote.unwrap_or_default(),
                    })
            }
        };
        match reply {
            Poll::Ready(reply) => cx.control(peer, reply),
            Poll::Pending => {
                cx.schedule.push(peer);
                self.exposed.unanswered.push((conn, wanted));
            }
        }
    }

    /// The reply to a request for a region's rkeys.
    fn poll_region(
        &mut self,
        cx: &mut Context<T>,
        route: Route,
        key: u64,
        serial: u64,
    ) -> Poll<Frame> {
        let link = route.link;
        let reply = |base, len, access, remote| {
            Poll::Ready(Frame::RkeyReply {
                key,
                serial,
                base,
                len,
                access,
                remote,
            })
        };
        let none = RemoteBuffer::default();
        let Some(region) = self.regions.get(key) else {
            return reply(0, 0, 0, none);
        };
        let (base, len) = (region.base, region.memory.len() as u64);
        // Only the initiator knows of a direct read, and no frame reports one.
        let access = region.access - (self.counted & RemoteAccess::READ);
        if access.is_empty() {
            return reply(base, len, 0, none);
        }
        let mut terms = RkeyTerms::empty();
        terms.set(RkeyTerms::PIN_FIRST, region.checked.is_some());
        terms.set(
            RkeyTerms::REPORT_WRITES,
            self.counted.contains(RemoteAccess::WRITE) || region.counter() != 0,
        );
        let granted = u64::from(access.bits()) | terms.bits();
        let exposed = self.exposed.regions.entry((key, link as u8)).or_default();
        if region.checked.is_some() {
            return reply(base, len, granted, none);
        }
        if exposed.is_none() {
            // SAFETY: the route says whether its transport can take device memory. A region's memory is valid until
            // `revoke`, which drops the registration.
            *exposed = unsafe {
                let memory = region.memory.slice(0, region.memory.len());
                let range = memory.range(cx.reaches_devices(route));
                range.and_then(|(memory, extent)| {
                    cx.transports
                        .register(link, memory, Access::Region(access), extent)
                })
            };
        }
        match exposed
            .as_mut()
            .map(|pinned| cx.transports.poll_registration(pinned))
        {
            Some(Poll::Pending) => Poll::Pending,
            Some(Poll::Ready(Some(remote))) => reply(base, len, granted, remote),
            Some(Poll::Ready(None)) | None => {
                self.exposed.regions.remove(&(key, link as u8));
                reply(base, len, 0, none)
            }
        }
    }

    /// Ends access by rkey to a region, and returns whether there was any.
    pub fn revoke(&mut self, cx: &mut Context<T>, key: u64) -> bool {
        self.regions.forget(key);
        let Exposed {
            regions,
            ranges,
            has_rkeys,
            ..
        } = &mut self.exposed;
        let removed = Link::CONNECTED.map(|link| regions.remove(&(key, link as u8)).is_some());
        let had_ranges = ranges.extract_if(|_, (other, _)| *other == key).count() > 0;
        if !removed.contains(&true) && !had_ranges {
            return false;
        }
        cx.transports.await_writes();
        let holders = cx.streams.conns().filter(|conn| has_rkeys[conn.id]);
        for peer in holders.map(|conn| conn.peer).collect::<Vec<_>>() {
            cx.control(peer, Frame::RkeyRevoke { key });
        }
        true
    }

    pub fn on_closed(&mut self, conn: ConnId) {
        let Exposed {
            ranges,
            unanswered,
            has_rkeys,
            ..
        } = &mut self.exposed;
        has_rkeys[conn] = false;
        ranges.retain(|(other, _), _| *other != conn);
        unanswered.retain(|(other, _)| *other != conn);
    }
}
