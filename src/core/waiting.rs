//! Polling and blocking on the application's behalf, and lingering at close.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::thread::futex;
use weft_rdm::{MILLISECOND, SECOND, Time};

use super::{Domain, State};
use crate::error::Result;

/// After this many empty polls in a row, every so many more offer the core to other ranks.
const YIELD_AFTER: u32 = 256;
const YIELD_EVERY: u32 = 8;
/// How long a blocking call polls before it sleeps.
const SPIN: Time = 50_000;
/// The longest that closing an endpoint waits for peers to take what it owes them.
const LINGER: Time = 30 * SECOND;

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
        self.idle_polls = if arrived { 0 } else { self.idle_polls.wrapping_add(1) };
    }

    #[inline(always)]
    pub fn poll_cq(&mut self, cq: usize) {
        self.poll_nodes(|(state, at)| state.cqs[cq].nodes.get(at).copied(), self.cqs[cq].nodes.len());
    }

    pub fn poll_cntr(&mut self, cntr: usize) {
        self.poll_nodes(|(state, at)| state.cntrs[cntr].nodes.get(at).copied(), self.cntrs[cntr].nodes.len());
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

    #[inline]
    pub fn wake_sleepers(&mut self) {
        if self.sleepers > 0 {
            self.sleepers = 0;
            self.signals.news.fetch_add(1, SeqCst);
            _ = futex::wake(&self.signals.news, futex::Flags::PRIVATE, i32::MAX as u32);
        }
    }
}

impl Domain {
    /// Drives `nodes` until `ready` gives something, or `milliseconds` have passed if that is not negative.
    pub fn wait<R>(
        &self,
        milliseconds: i32,
        nodes: impl Fn(&State) -> &[usize],
        mut ready: impl FnMut(&mut State) -> Option<R>,
    ) -> Result<Option<R>> {
        let start = weft_os::now();
        let deadline = Time::try_from(milliseconds).map_or(Time::MAX, |span| start + span * MILLISECOND);
        let mut now = start;
        loop {
            let sleepy = now - start >= SPIN && now < deadline;
            let (result, news, yields) = self.with(|state| {
                if sleepy {
                    state.park_all(nodes(state).to_vec());
                } else {
                    state.poll_nodes(|(state, at)| nodes(state).get(at).copied(), nodes(state).len());
                }
                let result = ready(state);
                state.sleepers += usize::from(sleepy && result.is_none());
                // Read under the lock, so that any later completion changes it before or during the sleep.
                Ok((result, self.signals.news.load(SeqCst), state.should_yield()))
            })?;
            if result.is_some() || now >= deadline {
                return Ok(result);
            } else if sleepy {
                let span = Duration::from_nanos((deadline - now).min(3600 * SECOND));
                _ = futex::wait(&self.signals.news, futex::Flags::PRIVATE, news, span.try_into().ok().as_ref());
            } else if yields {
                std::thread::yield_now();
            }
            now = weft_os::now();
        }
    }

    /// Waits, for a bounded time, until the node has delivered what was injected or reported complete. Then
    /// reports its counters. `visit` runs a step under the lock.
    fn linger(&self, index: usize, visit: impl Fn(&mut dyn FnMut(&mut State) -> bool) -> bool) {
        let start = weft_os::now();
        let limit = LINGER.min(self.traits.settings.timeout);
        let mut first = true;
        let mut step = |state: &mut State| {
            let Some(node) = state.nodes.get_mut(index) else { return true };
            state.current = index;
            if std::mem::take(&mut first) {
                node.engine.begin_close();
            }
            node.note_poll();
            node.signalled |= node.engine.service();
            _ = (0..64).all(|_| node.engine.progress());
            // What the application left in flight ends without a completion.
            node.engine.completions.clear();
            let (closed, late) = (node.engine.is_closed(), weft_os::now() - start > limit);
            if late && !closed {
                log::error!("closing an endpoint whose last messages a peer has not taken within {} s", limit / SECOND);
            }
            if closed || late {
                node.finish_reports(&self.traits.settings);
            }
            closed || late
        };
        while !visit(&mut step) {
            std::thread::sleep(Duration::from_nanos(((weft_os::now() - start) / 8).clamp(20_000, 2 * MILLISECOND)));
        }
    }

    pub fn close_node(&self, index: usize) -> Result {
        self.linger(index, |step| self.with(|state| Ok(step(state))).unwrap_or(true));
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
        let nodes: Vec<usize> =
            lock().map(|state| state.nodes.iter().map(|(index, _)| index).collect()).unwrap_or_default();
        for index in nodes {
            self.linger(index, |step| lock().is_none_or(|mut state| step(&mut state)));
        }
    }
}
