//! The passive side of connection set-up. Crossed and late requests are settled here.

use std::cmp::Ordering;
use std::time::Duration;

use weft_transport::{Failure, Link, Name, RequestData, RequestId, Transports};

use super::attempt::Step;
use super::connector::Line;
use super::manager::ConnectionManager;
use super::quota::SlotUse;
use crate::context::{Admit, Context};
use crate::ops::Operations;
use crate::stream::Phase;
use crate::wire::{Answer, Hello, JobKey, Reply, Request, Stranger};

/// How many requests may wait for a slot. Further ones are told to try again.
const MAX_REQUESTS: usize = 1024;
/// How long an accepted connection may hold a slot before its other end has written.
const ACCEPT_TIME: Duration = Duration::from_secs(10);
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// Whether a request replaces the connection, in `phase`, that the stream has by `serial`.
fn supersedes(request: &Hello, serial: u32, phase: Phase) -> bool {
    match request.serial.get().cmp(&serial) {
        _ if phase == Phase::Probing => true,
        // Both ends asked at once. The lower incarnation's request wins.
        Ordering::Equal => phase == Phase::Connecting && request.from < request.to,
        order => order.is_gt(),
    }
}

/// Stands in a reply for an incarnation that the other end is not told.
const SOMEONE: u64 = u64::MAX;

fn answer<T: Transports>(cx: &mut Context<T>, request: &Hello, reply: Reply) -> Answer {
    let shard = cx.shards.iter().find(|shard| request.to == shard.id());
    let peer = cx.peers.find(request.from.get());
    let stream = peer
        .filter(|_| shard.is_none())
        .map(|peer| &cx.streams[peer]);
    let (epoch, serial) = stream.map_or((0, 0), |stream| (stream.epoch, stream.serial));
    let name = (reply != Reply::Gone).then_some(shard.unwrap_or(&cx.name));
    let hello = Hello::new(
        name.map_or(SOMEONE, Name::id),
        request.from.get(),
        epoch,
        serial,
    );
    let challenge = if reply == Reply::Accept {
        cx.rng.u64(..)
    } else {
        0
    };
    let hello = hello.seal(reply as u8, &cx.key);
    Answer::new(hello, name, challenge, request.digest(&cx.key), &cx.key)
}

fn reject<T: Transports>(cx: &mut Context<T>, id: RequestId, request: &Hello, reply: Reply) {
    let data = answer(cx, request, reply).data();
    cx.transports.reject(id, &data);
}

impl<T: Transports> ConnectionManager<T> {
    pub fn on_request(
        &mut self,
        cx: &mut Context<T>,
        ops: &mut Operations<T>,
        id: RequestId,
        data: &RequestData,
    ) {
        let admitted = Hello::open(data, &cx.key).and_then(|hello| match cx.admission {
            Admit::HoldersOfName if hello.to == 0 => Err(Stranger::Nameless),
            _ => Ok(hello),
        });
        let hello = match admitted {
            Ok(hello) => hello,
            Err(stranger) => {
                self.on_stranger(cx, id.route.link, stranger);
                // A signature with the real key would let a stranger guess it at leisure.
                let no_key = JobKey::new(b"");
                let denial = Hello::new(SOMEONE, 0, 0, 0).seal(Reply::Denied as u8, &no_key);
                return cx
                    .transports
                    .reject(id, &Answer::new(denial, None, 0, 0, &no_key).data());
            }
        };
        let is_probe = hello.asks(Request::Probe);
        let is_for_us = hello.to == cx.name.id() || hello.to == 0 && is_probe;
        let reply = if is_probe && cx.shards.iter().any(|shard| hello.to == shard.id()) {
            Reply::Here
        } else if !is_for_us || is_probe && cx.peers.is_disowned(hello.from.get()) {
            Reply::Gone
        } else if is_probe {
            Reply::Here
        } else if !id.route.is_capped() {
            match self.judge(cx, ops, &hello) {
                Reply::Accept => return self.accept(cx, ops, id, &hello),
                reply => reply,
            }
        } else if self.requests.len() < MAX_REQUESTS {
            self.requests.push_back((id, hello));
            return cx.schedule.push_slots();
        } else {
            Reply::Busy
        };
        reject(cx, id, &hello, reply);
    }

    /// Logs each reason at most once a minute: one stranger's retries are one line, and a flood cannot fill the log.
    pub fn on_stranger(&mut self, cx: &mut Context<T>, link: Link, stranger: Stranger) {
        cx.stats.events.strangers += 1;
        let (now, quiet_until) = (cx.now(), &mut self.quiet_until[stranger as usize]);
        if now >= *quiet_until {
            *quiet_until = now + LOG_INTERVAL;
            log::warn!("turned away a peer on {}: {stranger}", link.label());
        }
    }

    /// Replies to the oldest request that waits. Returns false if there is none, or no slot for it.
    pub(super) fn serve_request(&mut self, cx: &mut Context<T>, ops: &mut Operations<T>) -> bool {
        let Some(&(id, hello)) = self.requests.front() else {
            self.slots.quota().leave_line(SlotUse::Accepting);
            return false;
        };
        match self.judge(cx, ops, &hello) {
            Reply::Accept => {
                let peer = cx.peers.find_or_add(hello.from.get());
                let last_used = cx.streams[peer].usage.last_used;
                let last_used = hello.asks(Request::Connect).then_some(last_used);
                if !self.slots.take(cx, SlotUse::Accepting, last_used) {
                    return false;
                }
                self.accept(cx, ops, id, &hello);
            }
            reply => reject(cx, id, &hello, reply),
        }
        self.requests.pop_front();
        true
    }

    /// The reply to a request to connect. Before an accept, it closes the stream's old connection.
    fn judge(&mut self, cx: &mut Context<T>, ops: &mut Operations<T>, hello: &Hello) -> Reply {
        if cx.peers.is_disowned(hello.from.get()) || hello.from == cx.name.id() {
            return Reply::Gone;
        }
        let peer = cx.peers.find_or_add(hello.from.get());
        if self.follow_epoch(cx, ops, peer, hello.epoch.get()).is_lt() {
            return Reply::Busy;
        }
        let has_spare_slot = || self.slots.quota().free() > self.connector.len(Line::Connects);
        let is_welcome = match cx.streams.conn_of(peer) {
            Some(conn) => supersedes(hello, cx.streams[peer].serial, conn.phase),
            // A long first write or read asks before this end has seen any of its traffic.
            None if !cx.closing && has_spare_slot() => true,
            None => !hello.asks(Request::Upgrade) || self.admits(cx, peer),
        };
        if !is_welcome {
            return Reply::Busy;
        }
        self.disconnect(cx, ops, peer);
        Reply::Accept
    }

    /// If the request's route needs a slot, one has been taken.
    fn accept(
        &mut self,
        cx: &mut Context<T>,
        ops: &mut Operations<T>,
        id: RequestId,
        hello: &Hello,
    ) {
        let peer = cx.peers.find_or_add(hello.from.get());
        let conn = self
            .slots
            .add_conn(cx, peer, id.route, Phase::Accepted, ACCEPT_TIME);
        cx.streams.set_serial(peer, hello.serial.get());
        let answer = answer(cx, hello, Reply::Accept);
        cx.streams.set_proof(conn, answer.proof(&cx.key));
        match cx.transports.accept(conn, id, &answer.data()) {
            Ok(rings) => {
                if let Some(rings) = rings {
                    // SAFETY: they are this connection's, and `disconnect` removes it before closing it.
                    unsafe { cx.streams.set_rings(conn, rings) };
                }
                cx.stats.events.connections_accepted += u64::from(id.route.is_capped());
                self.connector.attempt(cx, peer).step = Step::Idle;
                cx.schedule.push(peer);
            }
            Err(failure) => {
                self.disconnect(cx, ops, peer);
                if failure == Failure::Exhausted && id.route.is_capped() {
                    self.slots.make_room(cx);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stream::Path;

    #[test]
    fn a_newer_request_wins_and_so_does_the_lower_incarnation_of_two_that_cross() {
        let open = Phase::Open(Path::Direct);
        for (from, serial, phase, expected) in [
            (9, 4, open, true),
            (1, 3, open, false),
            (1, 2, Phase::Connecting, false),
            (1, 3, Phase::Connecting, true),
            (9, 3, Phase::Connecting, false),
            (9, 0, Phase::Probing, true),
        ] {
            assert_eq!(
                supersedes(&Hello::new(from, 5, 0, serial), 3, phase),
                expected,
                "{from}, {serial}, {phase:?}"
            );
        }
    }
}
