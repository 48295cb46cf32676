//! What an engine must look like once all operations have ended. The simulator asks after every run.

use super::Engine;
use super::state::*;
use crate::link::Links;
use crate::name::Name;

impl<L: Links> Engine<L> {
    /// The peers that are not idle, each with a reason. An idle peer has nothing in flight, and if it has a
    /// connection, its next message takes the fast path.
    pub fn busy_peers(&self) -> impl Iterator<Item = (&Name, &'static str)> {
        self.peers
            .iter()
            .filter_map(|(_, peer)| Some((&peer.name, self.why_busy(peer)?)))
    }

    fn why_busy(&self, peer: &Peer) -> Option<&'static str> {
        let work = |test: fn(&Work) -> bool| peer.work.as_deref().is_some_and(test);
        let conn = |test: fn(&Conn) -> bool| self.conns.get(peer.conn as usize).is_some_and(test);
        let reasons = [
            (
                work(|work| {
                    work.datagrams
                        .as_ref()
                        .is_some_and(|state| !state.assembly.is_empty())
                }),
                "a partial frame",
            ),
            (work(|work| work.dial.step != Step::Idle), "a dial"),
            (
                work(|work| !work.is_idle() || !work.direct.is_empty() || work.fence.is_some()),
                "unfinished work",
            ),
            (
                work(|work| work.own_ops > 0 || work.abandoned > 0 || work.injected > 0),
                "a count of operations that have ended",
            ),
            (
                conn(|conn| conn.state != State::Open),
                "a connection that is opening or closing",
            ),
            (
                conn(|conn| !conn.transfers.is_empty() || !conn.shorts.is_empty()),
                "a direct transfer",
            ),
            (conn(|conn| !conn.pipe.all_sent()), "unsent frames"),
            (
                conn(|conn| !conn.clear) && !peer.wants_announcements,
                "a connection that is off the fast path",
            ),
            (
                peer.busy || peer.dirty,
                "a mark for work that it does not have",
            ),
        ];
        reasons
            .into_iter()
            .find_map(|(applies, reason)| applies.then_some(reason))
    }
}
