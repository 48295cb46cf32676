//! Operations as the application describes them.

use libfabric_sys::*;
use weft_rdm::{CompletionLevel, Demand, Filter, PeerId, RmaRequest, RxQueue, TxFlags};
use weft_transport::{Buffers, LocalMemory};

use crate::objects::{Class, CntrId, CompletionRoute, Context, RouteFlags};

bitflags::bitflags! {
    /// libfabric's operation flags.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub struct OpFlags: u64 {
        const COMPLETION = FI_COMPLETION;
        const INJECT = FI_INJECT;
        const MORE = FI_MORE;
        const FENCE = FI_FENCE;
        const TRIGGER = FI_TRIGGER;
        const TRANSMIT_COMPLETE = FI_TRANSMIT_COMPLETE;
        const DELIVERY_COMPLETE = FI_DELIVERY_COMPLETE;
        const MATCH_COMPLETE = FI_MATCH_COMPLETE;
        const MULTI_RECV = FI_MULTI_RECV;
        const PEEK = FI_PEEK;
        const CLAIM = FI_CLAIM;
        const DISCARD = FI_DISCARD;
    }
}

/// Which counter an operation's completion changes. Only deferred work has a choice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Counting {
    Bound,
    On(CntrId),
    Never,
}

/// What every operation has.
#[derive(Clone, Copy)]
pub struct OpInfo {
    pub context: Context,
    pub flags: OpFlags,
    /// No entry on success, whatever the queue's binding.
    pub is_quiet: bool,
    pub counting: Counting,
}

impl OpInfo {
    #[inline(always)]
    pub fn new(context: Context, flags: u64) -> OpInfo {
        OpInfo {
            context,
            flags: OpFlags::from_bits_retain(flags),
            is_quiet: false,
            counting: Counting::Bound,
        }
    }

    #[inline(always)]
    pub fn has(self, any: OpFlags) -> bool {
        self.flags.intersects(any)
    }

    /// The operation's own route, given that of its class.
    #[inline(always)]
    pub fn route(self, mut route: CompletionRoute) -> CompletionRoute {
        if self.is_quiet {
            route = route.without(RouteFlags::REPORT);
        } else if self.has(OpFlags::COMPLETION) {
            route = route.with(RouteFlags::REPORT);
        }
        match self.counting {
            Counting::Bound => route,
            Counting::On(cntr) => route.counted_by(Some(cntr)),
            Counting::Never => route.counted_by(None),
        }
    }

    #[inline(always)]
    pub(super) fn level(self, class: Class, route: CompletionRoute) -> CompletionLevel {
        let is_message = matches!(class, Class::Send | Class::TaggedSend);
        let levels =
            OpFlags::TRANSMIT_COMPLETE | OpFlags::DELIVERY_COMPLETE | OpFlags::MATCH_COMPLETE;
        if !route.is_heard() {
            CompletionLevel::Silent
        } else if !self.has(levels) {
            CompletionLevel::Inject
        } else if is_message && self.has(OpFlags::MATCH_COMPLETE) {
            CompletionLevel::Match
        } else if is_message || self.has(OpFlags::DELIVERY_COMPLETE) {
            CompletionLevel::Delivery
        } else {
            // A write is only ever reported once the target or its NIC has answered.
            CompletionLevel::Inject
        }
    }

    #[inline(always)]
    pub(super) fn tx_flags(self, class: Class) -> TxFlags {
        let mut flags = TxFlags::empty();
        flags.set(
            TxFlags::INJECT,
            self.has(OpFlags::INJECT) && class != Class::Read,
        );
        flags.set(TxFlags::MORE, self.has(OpFlags::MORE));
        flags.set(TxFlags::FENCE, self.has(OpFlags::FENCE));
        flags
    }
}

/// A message's tag, or `None` if it is untagged.
#[derive(Clone, Copy)]
pub struct Tag(pub Option<u64>);

pub enum Request {
    Send(Tag),
    Rma(RmaRequest),
}

impl From<Tag> for Request {
    #[inline(always)]
    fn from(tag: Tag) -> Request {
        Request::Send(tag)
    }
}

/// What a transmit operation does. Like a lone buffer, a [`Tag`] has nothing to drop.
pub trait TxRequest: Into<Request> {
    fn class(&self) -> Class;
}

impl TxRequest for Tag {
    #[inline(always)]
    fn class(&self) -> Class {
        self.0.map_or(Class::Send, |_| Class::TaggedSend)
    }
}

pub struct TxOp<R = Request, B = Buffers> {
    pub info: OpInfo,
    pub address: fi_addr_t,
    pub request: R,
    pub buffers: B,
    /// Remote completion data.
    pub data: Option<u64>,
}

impl<R: TxRequest, B: LocalMemory> TxOp<R, B> {
    #[inline(always)]
    pub fn class(&self) -> Class {
        self.request.class()
    }

    #[inline(always)]
    pub fn into_general(self) -> TxOp {
        TxOp {
            info: self.info,
            address: self.address,
            request: self.request.into(),
            buffers: self.buffers.into(),
            data: self.data,
        }
    }
}

impl TxOp {
    pub fn demand(&self) -> Demand {
        match (&self.request, self.data) {
            (Request::Send(_), _) => Demand::Message,
            (Request::Rma(_), data) => Demand::of_rma(data),
        }
    }
}

impl TxRequest for Request {
    #[inline(always)]
    fn class(&self) -> Class {
        match self {
            Request::Send(tag) => tag.class(),
            Request::Rma(RmaRequest::Write { .. }) => Class::Write,
            Request::Rma(RmaRequest::Read { .. }) => Class::Read,
            Request::Rma(RmaRequest::Atomic { result: None, .. }) => Class::Atomic,
            Request::Rma(RmaRequest::Atomic { .. }) => Class::Fetch,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Pattern {
    pub tag: u64,
    pub ignore: u64,
}

pub struct RxOp<B = Buffers> {
    pub info: OpInfo,
    pub address: fi_addr_t,
    /// `None` for an untagged receive.
    pub pattern: Option<Pattern>,
    pub buffers: B,
}

impl<B: LocalMemory> RxOp<B> {
    #[inline(always)]
    pub fn into_general(self) -> RxOp {
        RxOp {
            info: self.info,
            address: self.address,
            pattern: self.pattern,
            buffers: self.buffers.into(),
        }
    }

    #[inline(always)]
    pub fn class(&self) -> Class {
        self.pattern
            .map_or(Class::Receive, |_| Class::TaggedReceive)
    }

    #[inline(always)]
    pub(super) fn queue(&self, context: u8) -> RxQueue {
        match self.pattern {
            Some(_) => RxQueue::tagged(context),
            None => RxQueue::untagged(context),
        }
    }

    #[inline(always)]
    pub(super) fn filter(&self, source: PeerId) -> Filter {
        let Pattern { tag, ignore } = self.pattern.unwrap_or_default();
        Filter {
            tag,
            ignore,
            source,
        }
    }
}

#[cfg(test)]
mod tests {
    use CompletionLevel::*;

    use super::*;

    #[test]
    fn the_level_follows_the_flags_the_class_and_who_hears() {
        for (class, flags, level) in [
            (Class::Send, FI_DELIVERY_COMPLETE, Silent),
            (Class::Send, FI_COMPLETION, Inject),
            (Class::Send, FI_COMPLETION | FI_TRANSMIT_COMPLETE, Delivery),
            (Class::TaggedSend, FI_COMPLETION | FI_MATCH_COMPLETE, Match),
            (Class::Write, FI_COMPLETION | FI_MATCH_COMPLETE, Inject),
            (Class::Write, FI_COMPLETION | FI_TRANSMIT_COMPLETE, Inject),
            (Class::Write, FI_COMPLETION | FI_DELIVERY_COMPLETE, Delivery),
        ] {
            let info = OpInfo::new(Context::NONE, flags);
            let route = info.route(CompletionRoute::NONE);
            assert_eq!(info.level(class, route), level, "{class:?} {flags:#x}");
        }
    }
}
