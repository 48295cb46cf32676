//! Connection set-up, the rails' events, and closing.

use std::time::Duration;

use arrayvec::ArrayVec;
use weft_transport::*;

use super::state::{OTHER, Verbs};
use crate::clock::now;
use crate::cm::{BY_RDMA_CM, RdmaCm, Setup};
use crate::deferred::Deferred;
use crate::handshake::KEPT;
use crate::rail::RailId;
use crate::ud::Ud;

/// How soon a message is tried again for which there was no room, and a failed datagram queue pair looked at.
const RETRY: Duration = Duration::from_millis(2);
/// How long a closing endpoint waits for its last messages to leave, and then for its queue pairs to stop.
const LINGER: Duration = Duration::from_millis(100);

impl Verbs {
    /// Sends the handshakes' messages, and sets the timer for what is next due.
    pub(super) fn flush_cm(&mut self) {
        self.datagram_cm.flush(&mut self.setup, &mut self.uds);
        let mut due = self.datagram_cm.deadline();
        let Setup { events, doubts, .. } = &self.setup;
        let is_waiting = self.datagram_cm.has_output() || self.uds.iter().any(Ud::has_failed);
        if is_waiting || !events.is_empty() || !doubts.is_empty() {
            due = due.min(now() + RETRY);
        }
        due = due.min(
            self.rdma_cm
                .as_ref()
                .map_or(Instant::NEVER, RdmaCm::deadline),
        );
        if due < self.alarm {
            self.alarm = due;
            self.timer.set(due.as_nanos());
        }
    }

    /// Acts on the timer and on the rails' events. Returns whether there was any such news.
    fn look_around(&mut self) -> bool {
        let mut is_news = false;
        for key in self.poller.ready::<16>(Duration::ZERO) {
            is_news = true;
            if key != OTHER {
                self.review(RailId(key as u8));
            }
        }
        let now = now();
        if self.alarm <= now {
            self.alarm = Instant::NEVER;
            self.datagram_cm.on_timer(&mut self.setup, now);
            if let Some(rdma_cm) = &mut self.rdma_cm {
                rdma_cm.on_timer(&mut self.setup, now);
            }
            self.defer_resets();
            is_news = true;
        }
        is_news
    }

    fn defer_resets(&mut self) {
        if self.uds.iter().any(Ud::is_reset_due) {
            self.deferred.insert(0, Deferred::Reset);
        }
    }

    /// Follows a change of a rail's addresses, or gives the rail up if its queues or its device have failed.
    fn review(&mut self, id: RailId) {
        let setup = &mut self.setup;
        let cq = &setup.cqs[id.index()];
        let (rail, state) = (cq.rail(), setup.devices.state(cq.rail()));
        state.take_events(rail);
        let has_changed = setup.paths.update(id, state.addresses());
        let mut has_failed = state.has_failed() || cq.has_failed();
        if let Some(ud) = self.uds.get_mut(id.index()) {
            ud.review(has_changed.then(|| setup.paths.pkey_index(id)));
            has_failed |= ud.has_lost_its_receives();
        }
        if has_failed && setup.paths.give_up(id) {
            log::error!(
                "{rail} has failed, so this endpoint no longer uses it; see the kernel's log for the cause"
            );
            let broken = setup.conns.using(id);
            setup
                .events
                .extend(broken.map(|conn| CmEvent::Failed(conn, Failure::Silent)));
        }
    }

    /// Polls until `is_busy` ends, or for a while.
    fn linger(&mut self, is_busy: impl Fn(&Ud) -> bool) {
        let limit = now() + LINGER;
        while self.uds.iter().any(&is_busy) && now() < limit {
            for rail in self.setup.devices.rails() {
                self.setup.devices.state(rail).take_events(rail);
            }
            self.defer_resets();
            self.poll(&mut Vec::new());
            self.datagram_cm.flush(&mut self.setup, &mut self.uds);
            std::thread::yield_now();
        }
    }
}

// SAFETY: a connection owns the block that has its rings, and only `close` removes it.
unsafe impl Connect for Verbs {
    #[inline]
    fn routes(&self, to: &Name) -> impl Iterator<Item = Route> {
        let setup = &self.setup;
        let (ways, by) = match to.is_unresolved() {
            true => (
                (0..RdmaCm::routes_to_address(setup, to)).collect(),
                BY_RDMA_CM,
            ),
            false if !to.has_link(Link::Verbs) => (ArrayVec::new(), 0),
            false => (
                setup.paths.ranked(to),
                if self.uds.is_empty() { BY_RDMA_CM } else { 0 },
            ),
        };
        ways.into_iter().map(move |way| setup.route(way | by))
    }

    fn connect(
        &mut self,
        id: ConnId,
        to: &Name,
        by: Route,
        data: &RequestData,
    ) -> Result<(), Failure> {
        let owner = self.setup.take_owner(id)?;
        if by.rail & BY_RDMA_CM != 0 {
            let rdma_cm = match &mut self.rdma_cm {
                Some(open) => open,
                none => {
                    none.insert(RdmaCm::new(&self.poller, OTHER).map_err(|_| Failure::Exhausted)?)
                }
            };
            return rdma_cm.connect(&self.setup, owner, to, by.rail & !BY_RDMA_CM, data);
        }
        let path = self.path(to, by).ok_or(Failure::Absent)?;
        self.datagram_cm
            .connect(&mut self.setup, owner, to, path, data)?;
        self.flush_cm();
        Ok(())
    }

    fn probe(
        &mut self,
        id: ConnId,
        to: &Name,
        by: Route,
        data: &RequestData,
    ) -> Result<(), Failure> {
        if by.rail & BY_RDMA_CM != 0 {
            return self.connect(id, to, by, data);
        }
        let (owner, path) = (
            self.setup.take_owner(id)?,
            self.path(to, by).ok_or(Failure::Absent)?,
        );
        self.datagram_cm.probe(&self.setup, owner, to, path, data)?;
        self.flush_cm();
        Ok(())
    }

    fn accept(
        &mut self,
        id: ConnId,
        from: RequestId,
        data: &ReplyData,
    ) -> Result<Option<Rings>, Failure> {
        let begun = match &mut self.rdma_cm {
            Some(rdma_cm) if from.route.rail & BY_RDMA_CM != 0 => {
                rdma_cm.accept(&mut self.setup, id, from, data)
            }
            _ => self.datagram_cm.accept(&mut self.setup, id, from, data),
        };
        self.flush_cm();
        begun.map(|()| None)
    }

    fn reject(&mut self, request: RequestId, data: &ReplyData) {
        match &mut self.rdma_cm {
            Some(rdma_cm) if request.route.rail & BY_RDMA_CM != 0 => rdma_cm.reject(request, data),
            _ => self.datagram_cm.reject(&self.setup, request, data),
        }
        self.flush_cm();
    }

    fn close(&mut self, id: ConnId) {
        if let Some(rdma_cm) = &mut self.rdma_cm {
            rdma_cm.close(id);
        }
        self.setup.conns.remove(id);
        self.datagram_cm.close(&mut self.setup, id);
        self.setup.forget(id);
        self.flush_cm();
    }

    fn poll_cm(&mut self) -> Option<CmEvent> {
        let mut has_looked = false;
        while self.setup.events.is_empty() {
            let has_stepped = self.datagram_cm.progress(&mut self.setup)
                || self
                    .rdma_cm
                    .as_mut()
                    .is_some_and(|rdma_cm| rdma_cm.progress(&mut self.setup));
            if !has_stepped && (std::mem::replace(&mut has_looked, true) || !self.look_around()) {
                self.setup.conns.free_stranded();
                self.datagram_cm.shrink();
                self.setup.doubts.shrink_to(KEPT);
                self.flush_cm();
                return self.setup.events.pop_front();
            }
        }
        let event = self.setup.events.pop_front();
        self.flush_cm();
        event
    }

    fn orphans(&self) -> usize {
        self.datagram_cm.orphans(&self.setup) + self.rdma_cm.as_ref().map_or(0, RdmaCm::orphans)
    }

    fn keep_alive(&mut self, id: ConnId, peer: &Name) {
        let Some(conn) = self.setup.conns.get_mut(id) else {
            return;
        };
        if conn.awaits_keep_alive() {
            // A card takes 2 to 8 s to give up.
            self.setup.doubts.push((id, *peer));
            self.flush_cm();
        } else {
            conn.keep_alive();
        }
    }
}

impl Drop for Verbs {
    fn drop(&mut self) {
        self.setup.conns.clear();
        for ud in &mut self.uds {
            ud.flush(&self.setup.paths);
        }
        self.linger(|ud| ud.is_sending() || ud.has_failed());
        // The other endpoints need the buffers that our completions still hold.
        for ud in &mut self.uds {
            ud.stop();
        }
        self.linger(Ud::is_draining);
        for _ in 0..64 * self.uds.len() {
            self.poll(&mut Vec::new());
        }
        self.run_deferred(&mut Vec::new());
        for ud in &mut self.uds {
            ud.repost();
        }
        for cq in &self.setup.cqs {
            while self.setup.devices.spares.take(cq).is_some() {}
        }
    }
}
