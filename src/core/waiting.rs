//! Polling and blocking on the application's behalf, and lingering at close.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use weft_os::{Wake, futex};
use weft_rdm::{MILLISECOND, SECOND, Time};

use super::{Domain, Label, State};
use crate::error::Result;

/// After this many empty polls in a row, every so many more offer the core to other ranks.
const YIELD_AFTER: u32 = 256;
const YIELD_EVERY: u32 = 8;
/// How long a blocking call polls before it sleeps.
const SPIN: Time = 50_000;
/// The longest that closing an endpoint waits for peers to take what it owes them.
const LINGER: Time = 30 * SECOND;

/// How a blocking call ended.
pub enum Waited<R> {
    Ready(R),
    TimedOut,
    Interrupted,
}

/// The end of one of libfabric's timeouts, where a negative one means never.
pub fn deadline_in(milliseconds: i32) -> Time {
    Time::try_from(milliseconds).map_or(Time::MAX, |span| weft_os::now() + span * MILLISECOND)
}

impl State {
    /// Polls `count` nodes, whose indexes `node` gives.
    #[inline(always)]
    pub fn poll_nodes(&mut self, node: impl Fn((&State, usize)) -> Option<usize>, count: usize) {
        let mut arrived = false;
        for at in 0..count {
            if let Some(index) = node((self, at)) {
                arrived |= self.drive(index);
            }
        }
        self.idle_polls = if arrived {
            0
        } else {
            self.idle_polls.wrapping_add(1)
        };
    }

    #[inline(always)]
    pub fn poll_cq(&mut self, cq: usize) {
        self.poll_nodes(
            |(state, at)| state.cqs[cq].nodes.get(at).copied(),
            self.cqs[cq].nodes.len(),
        );
    }

    pub fn poll_cntr(&mut self, cntr: usize) {
        self.poll_nodes(
            |(state, at)| state.cntrs[cntr].nodes.get(at).copied(),
            self.cntrs[cntr].nodes.len(),
        );
    }

    /// Whether the caller, once it has left the lock, should yield. With more ranks than cores, the rank that
    /// we wait for may need this core.
    #[inline(always)]
    pub fn should_yield(&self) -> bool {
        self.idle_polls > YIELD_AFTER && self.idle_polls.is_multiple_of(YIELD_EVERY)
    }

    /// Hands the nodes to the service thread, because the caller is about to sleep.
    pub fn park_all(&mut self, nodes: Vec<usize>) {
        for index in nodes {
            if !self.nodes[index].armed && !self.park(index) {
                self.kick();
            }
            self.collect(index);
        }
    }

    /// What the application has left in flight ends without a completion.
    fn begin_close(&mut self, index: usize) {
        if self.nodes.contains(index) {
            self.collect(index);
            let node = self.enter_node(index);
            node.receivers.clear();
            node.engine.begin_close();
            node.engine
                .change_tokens(|token| token.label = Label::DROPPED.0);
        }
    }

    #[inline]
    pub fn wake_sleepers(&mut self) {
        if self.sleepers > 0 {
            self.sleepers = 0;
            futex::wake_all(&self.signals.news);
        }
    }
}

impl Domain {
    /// Drives `nodes` until `ready` gives something, a signal's handler has run, or `milliseconds` have passed if
    /// that is not negative.
    pub fn wait<R>(
        &self,
        milliseconds: i32,
        nodes: impl Fn(&State) -> &[usize],
        mut ready: impl FnMut(&mut State) -> Option<R>,
    ) -> Result<Waited<R>> {
        let (start, deadline) = (weft_os::now(), deadline_in(milliseconds));
        let mut now = start;
        loop {
            let sleepy = now - start >= SPIN && now < deadline;
            let (result, news, yields) = self.with(|state| {
                if sleepy {
                    state.park_all(nodes(state).to_vec());
                } else {
                    state.poll_nodes(
                        |(state, at)| nodes(state).get(at).copied(),
                        nodes(state).len(),
                    );
                }
                let result = ready(state);
                state.sleepers += usize::from(sleepy && result.is_none());
                // Read under the lock, so that any later completion changes it before or during the sleep.
                Ok((result, self.signals.news.load(SeqCst), state.should_yield()))
            })?;
            if let Some(result) = result {
                return Ok(Waited::Ready(result));
            } else if now >= deadline {
                return Ok(Waited::TimedOut);
            } else if sleepy {
                if futex::wait(&self.signals.news, news, deadline - now) == Wake::Signal {
                    return Ok(Waited::Interrupted);
                }
            } else if yields {
                std::thread::yield_now();
            }
            now = weft_os::now();
        }
    }

    /// Waits, for a bounded time, until a node that is closing has delivered what was injected or reported complete. Then
    /// reports its counters. `visit` runs a step under the lock.
    fn linger(&self, index: usize, visit: impl Fn(&mut dyn FnMut(&mut State) -> bool) -> bool) {
        let start = weft_os::now();
        let limit = LINGER.min(self.traits.settings.timeout);
        let mut step = |state: &mut State| {
            let Some(node) = state.nodes.get_mut(index) else {
                return true;
            };
            state.current = index;
            node.note_poll();
            node.signalled |= node.engine.service();
            _ = (0..64).all(|_| node.engine.progress());
            node.engine.completions.clear();
            let (closed, late) = (node.engine.is_closed(), weft_os::now() - start > limit);
            if late && !closed {
                log::error!(
                    "closing an endpoint whose last messages a peer has not taken within {} s",
                    limit / SECOND
                );
            }
            if closed || late {
                node.finish_reports(&self.traits.settings);
            }
            closed || late
        };
        while !visit(&mut step) {
            std::thread::sleep(Duration::from_nanos(
                ((weft_os::now() - start) / 8).clamp(20_000, 2 * MILLISECOND),
            ));
        }
    }

    pub fn close_node(&self, index: usize) -> Result {
        self.with(|state| Ok(state.begin_close(index)))?;
        self.linger(index, |step| {
            self.with(|state| Ok(step(state))).unwrap_or(true)
        });
        self.with(|state| {
            if state.nodes.contains(index) {
                state.remove_node(index, false);
            }
            Ok(())
        })
    }

    /// At exit. Other threads may be inside calls, so the nodes are left in place.
    pub(super) fn finish(&self) {
        let lock = || self.state.intrude(Duration::from_secs(1));
        let nodes: Vec<usize> = lock()
            .map(|state| state.nodes_where(|_| true))
            .unwrap_or_default();
        // All stop taking operations first, so that threads that still send cannot keep the earlier ones busy.
        for index in &nodes {
            if let Some(mut state) = lock() {
                state.begin_close(*index);
            }
        }
        for index in nodes {
            self.linger(index, |step| {
                lock().is_none_or(|mut state| step(&mut state))
            });
        }
    }
}
