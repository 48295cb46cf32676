//! What an operation's completion does. It is settled when the operation is posted, and the engine
//! carries it as one word.

use std::num::NonZeroU16;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libfabric_sys::*;
use weft_rdm::OpContext;

use super::keys::{CntrId, Context, CqId, OutputId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Transmit,
    Receive,
}

/// The kinds of completion, which differ in their flags and in where they go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Send,
    TaggedSend,
    Write,
    Read,
    Atomic,
    Fetch,
    Collective,
    Receive,
    TaggedReceive,
    RemoteWrite,
    RemoteRead,
    RemoteAtomic,
    RemoteFetch,
}

impl Class {
    const FLAGS: [u64; 13] = [
        FI_MSG | FI_SEND,
        FI_TAGGED | FI_SEND,
        FI_RMA | FI_WRITE,
        FI_RMA | FI_READ,
        FI_ATOMIC | FI_WRITE,
        FI_ATOMIC | FI_READ,
        FI_COLLECTIVE | FI_SEND,
        FI_MSG | FI_RECV,
        FI_TAGGED | FI_RECV,
        FI_RMA | FI_REMOTE_WRITE,
        FI_RMA | FI_REMOTE_READ,
        FI_ATOMIC | FI_REMOTE_WRITE,
        FI_ATOMIC | FI_REMOTE_READ,
    ];

    /// Its completion flags, which are also the capabilities that it needs.
    pub fn flags(self) -> u64 {
        Class::FLAGS[self as usize]
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    pub struct RouteFlags: u64 {
        /// Success gets an entry. Failure always does.
        const REPORT = 1 << 48;
        const SOURCE = 1 << 49;
        const SOURCE_ERR = 1 << 50;
        /// It is a step of a collective, of which the application hears nothing.
        const STEP = 1 << 51;
        /// The application has given it up by closing its endpoint.
        const DROPPED = 1 << 52;
        /// The endpoint may post operations of this class.
        const PERMITTED = 1 << 53;
    }
}

/// From the low end: 16 bits each for libfabric's completion flags, the queue and the counter, then
/// 8 each for [`RouteFlags`] and for the context of a scalable endpoint. Zero means none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CompletionRoute(u64);

const FIELD: u64 = 0xffff;
const CQ_AT: u32 = 16;
const CNTR_AT: u32 = 32;
const OWNER_AT: u32 = 56;

impl CompletionRoute {
    /// Also what the engine gives for a silent operation that has failed at its target.
    pub const NONE: CompletionRoute = CompletionRoute(0);
    pub const DROPPED: CompletionRoute = CompletionRoute(RouteFlags::DROPPED.bits());

    pub fn new(entry_flags: u64, cq: Option<CqId>) -> CompletionRoute {
        CompletionRoute(entry_flags & FIELD | cq.map_or(0, |cq| u64::from(cq.0.get())) << CQ_AT)
    }

    /// For a step of a collective, with the rank at its other end in place of flags and a queue.
    pub fn step(rank: usize) -> CompletionRoute {
        CompletionRoute(rank as u64).with(RouteFlags::STEP)
    }

    pub fn step_rank(self) -> usize {
        self.0 as u32 as usize
    }

    pub fn of(op: OpContext) -> CompletionRoute {
        CompletionRoute(op.route)
    }

    pub fn op(self, Context(context): Context) -> OpContext {
        let route = self.0;
        OpContext { context, route }
    }

    pub fn has(self, any: RouteFlags) -> bool {
        self.0 & any.bits() != 0
    }

    pub fn with(self, flags: RouteFlags) -> CompletionRoute {
        CompletionRoute(self.0 | flags.bits())
    }

    pub fn without(self, flags: RouteFlags) -> CompletionRoute {
        CompletionRoute(self.0 & !flags.bits())
    }

    pub fn counted_by(self, cntr: Option<CntrId>) -> CompletionRoute {
        let field = cntr.map_or(0, |cntr| u64::from(cntr.0.get()));
        CompletionRoute(self.0 & !(FIELD << CNTR_AT) | field << CNTR_AT)
    }

    /// Marks it as belonging to one context of a scalable endpoint.
    pub fn owned_by(self, side: Side, number: u8) -> CompletionRoute {
        CompletionRoute(self.0 | (2 * u64::from(number) + side as u64 + 1) << OWNER_AT)
    }

    pub fn has_owner_of(self, other: CompletionRoute) -> bool {
        self.0 >> OWNER_AT == other.0 >> OWNER_AT
    }

    pub fn entry_flags(self) -> u64 {
        self.0 & FIELD
    }

    pub fn cq(self) -> Option<CqId> {
        NonZeroU16::new((self.0 >> CQ_AT) as u16).map(CqId)
    }

    pub fn cntr(self) -> Option<CntrId> {
        NonZeroU16::new((self.0 >> CNTR_AT) as u16).map(CntrId)
    }

    /// The queue that gets an entry for a success.
    pub fn reported_to(self) -> Option<CqId> {
        self.cq().filter(|_| self.has(RouteFlags::REPORT))
    }

    /// Whether a success needs an entry in `cq`, with no source, and nothing else.
    #[inline(always)]
    pub fn only_reports_to(self, cq: CqId) -> bool {
        let flags = RouteFlags::REPORT | RouteFlags::STEP | RouteFlags::SOURCE;
        let plain = CompletionRoute::new(0, Some(cq)).with(RouteFlags::REPORT);
        self.0 & (flags.bits() | FIELD << CQ_AT | FIELD << CNTR_AT) == plain.0
    }

    /// Whether it has a queue or a counter.
    pub fn has_output(self) -> bool {
        self.0 & (FIELD << CQ_AT | FIELD << CNTR_AT) != 0
    }

    /// Whether anybody learns of its success.
    pub fn is_heard(self) -> bool {
        self.0 & (RouteFlags::REPORT.bits() | FIELD << CNTR_AT) != 0
    }
}

/// An endpoint's route for each [`Class`].
#[derive(Clone, Copy, Default)]
pub struct Routes([CompletionRoute; Class::FLAGS.len()]);

impl Routes {
    /// `route` is given each class's flags.
    pub fn new(route: impl Fn(u64) -> CompletionRoute) -> Routes {
        Routes(Class::FLAGS.map(route))
    }

    pub fn get(&self, class: Class) -> CompletionRoute {
        self.0[class as usize]
    }

    /// The queues and counters that they name, with repeats.
    pub fn outputs(&self) -> impl Iterator<Item = OutputId> {
        let cqs = self.0.iter().filter_map(|route| route.cq());
        let cntrs = self.0.iter().filter_map(|route| route.cntr());
        cqs.map(OutputId::Cq).chain(cntrs.map(OutputId::Cntr))
    }
}

/// Routes that a counter may join while other threads post operations.
#[derive(Default)]
pub struct SharedRoutes([AtomicU64; Class::FLAGS.len()]);

impl SharedRoutes {
    #[inline(always)]
    pub fn get(&self, class: Class) -> CompletionRoute {
        CompletionRoute(self.0[class as usize].load(Relaxed))
    }

    /// The workers must know their queues and counters already.
    pub fn set(&self, routes: Routes) {
        for (shared, route) in self.0.iter().zip(routes.0) {
            shared.store(route.0, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_keys_stay_in_their_fields() {
        let (cq, cntr) = (Some(CqId(NonZeroU16::MAX)), Some(CntrId(NonZeroU16::MAX)));
        let plain = CompletionRoute::new(FI_TAGGED | FI_RECV, cq).counted_by(cntr);
        let route = plain.owned_by(Side::Receive, 63);
        assert_eq!((route.cq(), route.cntr()), (cq, cntr));
        assert_eq!(route.entry_flags(), FI_TAGGED | FI_RECV);
        assert!(!route.has(RouteFlags::all()) && !route.has_owner_of(plain));
        assert!(route.is_heard() && !route.counted_by(None).is_heard());
    }
}
