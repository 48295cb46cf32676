//! How a read or write of one frame starts, and the short ones that go straight to the NIC with no pending operation.

use std::collections::VecDeque;

use weft_transport::{Buffers, Capabilities, ConnId, MAX_RMA_OPS, RmaOp, Transports};

use super::job::{Bounced, Goal, RmaRequest};
use super::protocol::{BOUNCE_BELOW, RmaStart};
use super::rkeys::Lookup;
use super::table::{Operations, QUEUE_LIMIT, Transfer};
use crate::context::Context;
use crate::keys::PeerId;
use crate::op::{FollowUp, TxFlags, TxOptions};
use crate::stream::{Path, Phase};
use crate::wire::{MAX_FRAME, MAX_PAYLOAD};

impl<T: Transports> Operations<T> {
    #[inline(always)]
    pub fn rma_start(
        &self,
        cx: &Context<T>,
        peer: PeerId,
        options: &TxOptions,
        request: &RmaRequest,
        buffers: &Buffers,
    ) -> RmaStart {
        let len = buffers.len();
        let is_one_frame =
            len <= MAX_PAYLOAD && !options.has(TxFlags::FENCE) && buffers.device().is_none();
        let conn = cx.streams.conn_of(peer);
        let conn = conn.filter(|conn| conn.phase == Phase::Open(Path::Direct));
        let Some(conn) = conn.filter(|_| is_one_frame) else {
            return RmaStart::Queue;
        };
        let by_nic =
            conn.route.has(Capabilities::RKEYS) && options.data.is_none() && !self.is_ordered;
        let frame_len = MAX_FRAME - MAX_PAYLOAD + len.next_multiple_of(8);
        match request.goal(options).filter(|_| by_nic) {
            Some(goal)
                if (1..BOUNCE_BELOW).contains(&len)
                    && buffers.contiguous().is_some()
                    && !self.has_zero_copy(peer)
                    && self.conns[conn.id].len() < QUEUE_LIMIT =>
            {
                RmaStart::Bounce(goal)
            }
            None if conn.ring.has_room(frame_len) && !self.has_many_requests(peer) => {
                RmaStart::Emulate(conn.id)
            }
            _ => RmaStart::Queue,
        }
    }

    /// Starts what [`RmaStart::Bounce`] says.
    #[inline(always)]
    pub fn bounce(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        options: &TxOptions,
        goal: Goal,
        buffers: Buffers,
    ) -> FollowUp {
        let Some(conn) = cx.streams[peer].conn else {
            return FollowUp::None;
        };
        let buffers = if options.has(TxFlags::INJECT) {
            buffers.keep()
        } else {
            buffers
        };
        let TxOptions { op, level, .. } = *options;
        self.conns[conn].waiting.push_back(Bounced {
            op,
            level,
            goal,
            buffers,
        });
        self.start_bounced(cx, conn);
        if self.conns[conn].waiting.is_empty() {
            FollowUp::None
        } else {
            cx.waits.park(peer)
        }
    }

    /// Afterwards some wait only if a transfer in flight will end and call this.
    pub(super) fn start_bounced(&mut self, cx: &mut Context<T>, conn: ConnId) {
        let (peer, queue) = (cx.streams[conn].peer, &mut self.conns[conn]);
        while let Some(next) = queue.waiting.front()
            && queue.in_flight.len() < MAX_RMA_OPS
        {
            let target = next.goal.target();
            let lookup = target.map(|(target, access)| queue.rkeys.lookup(target, access));
            let mut started = false;
            if let (Some(Lookup::Hit(remote)), Some(local)) = (lookup, next.buffers.contiguous()) {
                let kind = next.goal.kind(next.level);
                let op = RmaOp {
                    kind,
                    peer: &cx.peers[peer].name,
                    local,
                    remote,
                    remaining: 0,
                };
                let limits = cx.transports.rma_limits(conn, &remote);
                started = limits.is_some_and(|limits| local.len() <= limits.max_unregistered)
                    // SAFETY: `in_flight` keeps the buffers until the transfer is done or the connection is closed.
                    && unsafe { cx.transports.post_rma(conn, op, None) };
            }
            if !started {
                let waiting = std::mem::take(&mut queue.waiting);
                return self.make_pending(cx, peer, waiting);
            }
            if let Some(next) = queue.waiting.pop_front() {
                queue.in_flight.push_back(Transfer::Bounced(next));
            }
        }
    }

    /// Turns bounced operations into pending ones, which find a way of their own.
    #[cold]
    pub(super) fn make_pending(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        ops: VecDeque<Bounced>,
    ) {
        for op in ops {
            let id = self.add(cx, peer, op.op, op.level, op.buffers).id;
            self.queue_zero_copy(cx, id, op.goal);
        }
        cx.schedule.push(peer);
    }
}
