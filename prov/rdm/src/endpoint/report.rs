//! What an engine says about itself: to users, and to the simulator's checks.

use hashbrown::HashMap;
use weft_transport::{Name, Transports};

use super::engine::Engine;
use crate::keys::PeerId;
use crate::op::Demand;
use crate::stats::{FORMAT, PeerLine, Report};
use crate::stream::{Path, Phase};

impl<T: Transports> Engine<T> {
    /// The engine's part of a report.
    pub fn report(&self) -> Report {
        let Engine { cx, ops, cm, .. } = self;
        let mut receives = HashMap::<PeerId, usize>::new();
        for source in cx.matcher.awaited() {
            *receives.entry(source).or_default() += 1;
        }
        let line = |peer: PeerId| {
            let (pending, conn) = (ops.pending_count(cx, peer), cx.streams.carrying(peer));
            let waiting = [
                (receives.get(&peer).copied().unwrap_or(0), "receives posted"),
                (ops.queued_count(peer), "operations queued"),
                (pending, "transfers to be matched or answered"),
                (cx.streams[peer].retransmit_len(), "bytes unacknowledged"),
                (cm.is_connecting(peer).into(), "dial unanswered"),
                (
                    ops.throttle(peer).stops(Demand::Message).into(),
                    "order to hold messages back",
                ),
            ];
            let waiting = waiting.iter().filter(|(count, _)| *count > 0);
            let waiting = waiting.map(|(count, what)| format!("{count} {what}"));
            PeerLine {
                name: cx.peers[peer].name.to_string(),
                bytes_sent: cx.streams[peer].bytes_sent,
                link: conn.map_or("", |conn| conn.route.link.label()).into(),
                waiting: waiting.collect::<Vec<_>>().join(", "),
            }
        };
        Report {
            weft_stats: FORMAT,
            name: cx.name.to_string(),
            max_conns: cm.quota().cap(),
            peak_conns: cm.quota().peak(),
            posted_receives: receives.values().sum(),
            unexpected_messages: cx.matcher.unexpected_count(),
            links: cx.stats.by_label(),
            events: cx.stats.events,
            peers: cx.peers.iter().map(|(peer, _)| line(peer)).collect(),
            ..Report::default()
        }
    }

    fn find_peers(
        &self,
        test: fn(&Self, PeerId) -> Option<&'static str>,
    ) -> impl Iterator<Item = (&Name, &'static str)> {
        let peers = self.cx.peers.iter();
        peers.filter_map(move |(id, peer)| Some((&peer.name, test(self, id)?)))
    }

    /// The peers of which something cached is wrong, each with what it is. Between calls there must be none.
    pub fn audit(&self) -> impl Iterator<Item = (&Name, &'static str)> {
        self.find_peers(|engine, peer| {
            let phase = engine.cx.streams.conn_of(peer).map(|conn| conn.phase);
            if !engine.cx.streams[peer].is_busy() && !engine.is_idle(peer) {
                Some("it has work and is not busy")
            } else if engine.cx.schedule.contains(peer) {
                None
            } else if phase == Some(Phase::Open(Path::Direct)) && engine.path(peer) != Path::Direct
            {
                Some("its next operation would overtake a queued one")
            } else {
                None
            }
        })
    }

    /// The peers that are not idle, each with a reason. Once all operations have ended there must be none. An idle
    /// peer has nothing in flight, and if it has a connection, its next message goes straight into the ring.
    pub fn busy_peers(&self) -> impl Iterator<Item = (&Name, &'static str)> {
        self.find_peers(|engine, peer| {
            let Engine { cx, ops, cm, .. } = engine;
            let (stream, conn) = (&cx.streams[peer], cx.streams.conn_of(peer));
            Some(match conn {
                _ if stream.has_partial_frame() => "a partial frame",
                _ if cm.is_connecting(peer) => "an attempt to connect",
                _ if !ops.is_settled(cx, peer) || ops.pending_count(cx, peer) > 0 => {
                    "unfinished work"
                }
                _ if ops.has_leftovers(peer) => "a count of operations that have ended",
                Some(conn) if !conn.is_open() => "a connection that is opening or closing",
                Some(conn) if !conn.ring.all_sent() => "unsent frames",
                Some(conn) if conn.phase != Phase::Open(engine.path(peer)) => {
                    "a connection on the wrong path"
                }
                _ if stream.is_busy() || cx.schedule.contains(peer) => {
                    "a turn for work that it does not have"
                }
                _ => return None,
            })
        })
    }
}
