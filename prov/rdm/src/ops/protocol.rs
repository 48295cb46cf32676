//! Which protocol an operation takes.

use weft_transport::{Buffers, Capabilities, ConnId, RemoteAccess, RmaKind};

use super::job::{Goal, RmaRequest, WriteEnd};
use crate::op::{CompletionLevel, TxFlags, TxOptions};
use crate::stats::Traffic;
use crate::wire::{Frame, FrameFlags, Header, MAX_PAYLOAD, Target};

/// Without a connection, longer messages go by rendezvous.
pub const UNCONNECTED_EAGER: usize = 64 << 10;
/// A peer that is short of room still gets messages this short at once: a rendezvous would cost it more.
pub const THROTTLED_EAGER: usize = 128;
/// Copying this little is cheaper than finding a registration.
pub const BOUNCE_BELOW: usize = 1024;
/// Outside a region, finding a registration takes a system call. Only a transfer this long hides that.
pub const CHECKED_FROM: usize = 32 << 10;
/// A message does not wait for an emulated write that has more than this left.
pub const WORTH_PASSING: usize = 32 << 10;

/// In order, a zero-copy transfer waits for a round trip that an emulated one does not. This length makes up for that.
pub const WORTH_ORDERING: usize = 64 << 10;
/// A shorter transfer is emulated sooner than the target could pin its range.
pub const WORTH_PINNING: usize = 128 << 10;

/// A longer write to memory that may be a device's is worth the round trip that starts its pieces.
pub const WORTH_STAGING: usize = 64 << 10;

/// A transfer this long is worth a connection's set-up even if datagrams could start at once.
pub const WORTH_CONNECTING: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendProtocol {
    Eager,
    /// Eager, in several frames.
    Segmented,
    Rendezvous,
}

impl SendProtocol {
    pub fn choose(buffers: &Buffers, level: CompletionLevel, eager_limit: usize) -> SendProtocol {
        let is_injected = (1..=MAX_PAYLOAD).contains(&buffers.kept_len());
        let is_long = buffers.len() > eager_limit && !is_injected || buffers.device().is_some();
        if level == CompletionLevel::Match || is_long {
            SendProtocol::Rendezvous
        } else if buffers.len() > MAX_PAYLOAD {
            SendProtocol::Segmented
        } else {
            SendProtocol::Eager
        }
    }
}

/// The frame of a message that needs only one, and need not wait for anything.
#[inline(always)]
pub fn only_frame(options: &TxOptions, tag: u64, len: usize) -> Option<(Header, Frame)> {
    if len > MAX_PAYLOAD || options.level == CompletionLevel::Match || options.has(TxFlags::FENCE) {
        return None;
    }
    let mut flags = FrameFlags::for_data(options.data);
    flags.set(FrameFlags::ACK, options.level == CompletionLevel::Delivery);
    let data = options.data.unwrap_or(0);
    let frame = Frame::Eager { tag, data };
    Some((frame.header(flags, options.queue, len), frame))
}

/// How a read, a write or an atomic operation starts.
pub enum RmaStart {
    /// Straight to the NIC.
    Bounce(Goal),
    /// As one frame, straight into the ring.
    Emulate(ConnId),
    /// Behind the peer's other operations.
    Queue,
}

impl RmaRequest {
    /// What a NIC would do for it, if it has only one target.
    #[inline(always)]
    pub(super) fn goal(&self, options: &TxOptions) -> Option<Goal> {
        let TxOptions { queue, data, .. } = *options;
        let (RmaRequest::Write { targets } | RmaRequest::Read { targets }) = self else {
            return None;
        };
        let &[target] = targets.list() else {
            return None;
        };
        Some(match self {
            RmaRequest::Write { .. } => Goal::Write {
                target,
                queue,
                data,
                end: data.map_or(WriteEnd::Acknowledged, |_| WriteEnd::Reported),
            },
            _ => Goal::Read { target, queue },
        })
    }

    /// As `goal`, if a transport that can do so much should try it.
    pub(super) fn zero_copy_goal(
        &self,
        options: &TxOptions,
        buffers: &Buffers,
        can: Capabilities,
    ) -> Option<Goal> {
        let len = match buffers.device() {
            None => buffers.contiguous()?.len(),
            Some(_) if can.contains(Capabilities::RKEYS) => buffers.len(),
            Some(_) => return None,
        };
        match self.goal(options)? {
            _ if len == 0 || options.has(TxFlags::FENCE) => None,
            goal if can.contains(Capabilities::LONG_RMA) => (len > MAX_PAYLOAD).then_some(goal),
            _ if !can.contains(Capabilities::RKEYS) => None,
            // It is one frame, so that the bytes and their notice travel together.
            Goal::Write { data: Some(_), .. } if len <= MAX_PAYLOAD => None,
            goal => Some(goal),
        }
    }
}

impl Goal {
    /// The part of a region that it needs rkeys for.
    #[inline]
    pub(super) fn target(self) -> Option<(Target, RemoteAccess)> {
        match self {
            Goal::Rendezvous { .. } | Goal::Push { .. } => None,
            Goal::Write { target, .. } => Some((target, RemoteAccess::WRITE)),
            Goal::Read { target, .. } => Some((target, RemoteAccess::READ)),
        }
    }

    #[inline]
    pub(super) fn kind(self, level: CompletionLevel) -> RmaKind {
        match self {
            Goal::Write {
                end: WriteEnd::Acknowledged,
                ..
            } if level < CompletionLevel::Delivery => RmaKind::Write,
            Goal::Write { .. } | Goal::Push { .. } => RmaKind::VisibleWrite,
            _ => RmaKind::Read,
        }
    }

    /// A write that is reported counts when its notice is sent.
    #[inline]
    pub(super) fn count_done(self, traffic: &mut Traffic, len: usize) {
        match self {
            Goal::Rendezvous { .. } => traffic.bytes_received += len as u64,
            Goal::Push { .. } => traffic.bytes_sent += len as u64,
            Goal::Write { end, .. } => traffic.writes += u64::from(end != WriteEnd::Reported),
            Goal::Read { .. } => traffic.reads += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use weft_transport::Span;

    use super::*;
    use crate::op::CompletionLevel::{Inject, Match};
    use crate::op::{OpContext, RxQueue};
    use crate::wire::Targets;

    fn borrowed(len: usize) -> Buffers {
        Buffers::One(Span::from(vec![0; len].leak()))
    }

    #[test]
    fn a_message_takes_the_protocol_of_its_size_and_level() {
        use SendProtocol::*;
        for (buffers, level, limit, expected) in [
            (borrowed(MAX_PAYLOAD), Inject, 20_000, Eager),
            (borrowed(MAX_PAYLOAD + 1), Inject, 20_000, Segmented),
            (borrowed(20_000), Inject, 20_000, Segmented),
            (borrowed(20_001), Inject, 20_000, Rendezvous),
            (borrowed(0), Match, 20_000, Rendezvous),
            (borrowed(129), Inject, THROTTLED_EAGER, Rendezvous),
            (borrowed(129).keep(), Inject, THROTTLED_EAGER, Eager),
        ] {
            assert_eq!(
                SendProtocol::choose(&buffers, level, limit),
                expected,
                "{} bytes",
                buffers.len()
            );
        }
    }

    #[test]
    fn only_plain_writes_and_long_ones_with_data_are_zero_copy() {
        let plain = TxOptions::new(OpContext::default(), Inject, RxQueue::default());
        let with_data = TxOptions {
            data: Some(1),
            ..plain
        };
        let fenced = TxOptions {
            flags: TxFlags::FENCE,
            ..plain
        };
        for (options, len, targets, expected) in [
            (plain, 1, 1, true),
            (plain, 0, 1, false),
            (plain, 1, 2, false),
            (fenced, 1, 1, false),
            (with_data, MAX_PAYLOAD, 1, false),
            (with_data, MAX_PAYLOAD + 1, 1, true),
        ] {
            let targets = Targets::new(vec![Target::default(); targets]).unwrap();
            let goal = RmaRequest::Write { targets }.zero_copy_goal(
                &options,
                &borrowed(len),
                Capabilities::RKEYS,
            );
            assert_eq!(goal.is_some(), expected, "{len} bytes with {options:?}");
        }
    }
}
