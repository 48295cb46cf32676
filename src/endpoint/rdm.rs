//! An endpoint or a context, and an operation's way from it to its worker's engine.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use libfabric_sys::*;
use weft_rdm::{
    CompletionLevel, Filter, FollowUp, NoSink, Peek, PeerId, RxQueue, TxFlags, TxOptions,
};
use weft_transport::LocalMemory;

use super::bindings::side_of;
use super::op::{Counting, OpFlags, OpInfo, Request, RxOp, Tag, TxOp, TxRequest};
use crate::error::{Errno, Result};
use crate::limits::INJECT_SIZE;
use crate::objects::{
    Class, CompletionRoute, Context, EndpointId, NoArray, Reader, RouteFlags, SharedRoutes, Side,
    Sink,
};
use crate::worker::Worker;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Plain,
    /// With the most contexts that it may have, by [`Side`].
    Scalable([usize; 2]),
    /// A context of that scalable endpoint.
    Context(EndpointId, Side),
    SharedReceive,
}

/// What posting an operation needs. Once it is enabled, a clone stays true.
#[derive(Clone)]
pub struct Endpoint {
    pub(super) role: Role,
    pub(super) is_enabled: bool,
    pub(super) caps: u64,
    /// Which of its worker's contexts it is.
    pub(super) number: u8,
    pub(super) routes: Arc<SharedRoutes>,
    pub min_multi_recv: Arc<AtomicUsize>,
}

impl Endpoint {
    pub(super) fn new(role: Role, caps: u64) -> Endpoint {
        Endpoint {
            role,
            is_enabled: false,
            caps,
            number: 0,
            routes: Arc::default(),
            min_multi_recv: Arc::new(64.into()),
        }
    }

    pub fn role(&self) -> Role {
        self.role
    }

    /// Posts a send, an RMA operation or an atomic one.
    #[inline(always)]
    pub fn transmit(
        &self,
        op: TxOp<impl TxRequest, impl LocalMemory>,
        worker: &mut Worker,
    ) -> Result<FollowUp> {
        let (class, len, info) = (op.class(), op.buffers.total_len(), op.info);
        let route = self.admit(class, info)?;
        let flags = info.tx_flags(class);
        require!(
            len <= INJECT_SIZE || !flags.contains(TxFlags::INJECT),
            EMSGSIZE,
            "cannot inject more than inject_size, {INJECT_SIZE} bytes"
        );
        let (peer, context) = worker.peer(op.address)?;
        let queue = match class {
            Class::TaggedSend => RxQueue::tagged(context),
            _ => RxQueue::untagged(context),
        };
        let options = |level| TxOptions {
            op: route.op(info.context),
            level,
            queue,
            data: op.data,
            flags,
        };
        let engine = &mut worker.engine;
        let outcome = match op.request.into() {
            // Here the compiler knows the level, and drops what only the others need.
            Request::Send(Tag(tag)) if !route.is_heard() => {
                let options = options(CompletionLevel::Silent);
                engine.send(peer, options, tag.unwrap_or(0), op.buffers, &mut NoSink)
            }
            Request::Send(Tag(tag)) => {
                let (options, array) = (options(info.level(class, route)), &mut NoArray);
                let sink = &mut Sink::new(&mut worker.outputs, Reader::none(array));
                engine.send(peer, options, tag.unwrap_or(0), op.buffers, sink)
            }
            Request::Rma(request) => {
                // One that had to wait would need the alarm set, in case no poll follows.
                let is_full = engine.is_rma_full(peer);
                if is_full {
                    worker.advance();
                }
                let options = options(info.level(class, route));
                let outcome = worker.engine.rma(peer, options, request, op.buffers.into());
                outcome.map(|follow_up| if is_full { FollowUp::Needed } else { follow_up })
            }
        };
        if outcome == Ok(FollowUp::None) && !worker.is_traced() {
            return Ok(FollowUp::None);
        }
        worker.after_post(peer, len, outcome.err());
        outcome.map(|_| FollowUp::Needed).map_err(Errno::from)
    }

    #[inline(always)]
    pub fn receive(&self, op: RxOp<impl LocalMemory>, worker: &mut Worker) -> Result<FollowUp> {
        const PROBES: OpFlags = OpFlags::PEEK.union(OpFlags::CLAIM);
        let route = self.admit(op.class(), op.info)?;
        let directing = FI_DIRECTED_RECV | op.pattern.map_or(0, |_| later::TAGGED_DIRECTED_RECV);
        // The source that comes with a claim is not looked at, and Open MPI passes 0.
        let is_directed = op.address != FI_ADDR_NOTAVAIL
            && self.caps & directing != 0
            && op.info.flags & PROBES != OpFlags::CLAIM;
        let source = if is_directed {
            worker.source(op.address, self.number)?
        } else {
            PeerId::ANY
        };
        let (queue, filter) = (op.queue(self.number), op.filter(source));
        if op.info.has(PROBES | OpFlags::DISCARD | OpFlags::MULTI_RECV) {
            self.receive_unusual(op.into_general(), filter, worker)?;
        } else if worker
            .engine
            .receive(queue, filter, op.buffers, route.op(op.info.context))
            == FollowUp::None
        {
            return Ok(FollowUp::None);
        }
        worker.start_transfers();
        Ok(FollowUp::Needed)
    }

    #[cold]
    #[inline(never)]
    fn receive_unusual(&self, op: RxOp, filter: Filter, worker: &mut Worker) -> Result {
        let (info, queue) = (op.info, op.queue(self.number));
        let route = self.admit(op.class(), info)?;
        let (claims, discards) = (info.has(OpFlags::CLAIM), info.has(OpFlags::DISCARD));
        if info.has(OpFlags::PEEK) {
            require!(
                !claims || info.context != Context::NONE,
                EINVAL,
                "FI_CLAIM needs a context"
            );
            worker.drive();
            let then = match (discards, claims) {
                (true, _) => Peek::Discard,
                (false, true) => Peek::Claim,
                (false, false) => Peek::Leave,
            };
            // A peek takes no message, and so is not counted.
            let context = route.counted_by(None).op(info.context);
            worker.engine.peek(queue, filter, then, context);
            return Ok(());
        }
        let (engine, context) = (&mut worker.engine, route.op(info.context));
        if claims {
            require!(
                engine.has_claimed(context.context),
                EINVAL,
                "no message was claimed with this context"
            );
            engine.receive_claimed((!discards).then_some(op.buffers), context);
        } else {
            require!(
                !discards,
                FI_EBADFLAGS,
                "FI_DISCARD needs FI_PEEK or FI_CLAIM"
            );
            let is_one = match op.buffers.device() {
                Some(device) => device.contiguous().is_some(),
                None => op.buffers.contiguous().is_some(),
            };
            require!(is_one, EINVAL, "FI_MULTI_RECV takes one buffer");
            engine.receive_many(
                queue,
                filter,
                op.buffers,
                self.min_multi_recv.load(Relaxed),
                context,
            );
        }
        Ok(())
    }

    /// The route for an operation, if the endpoint may carry it.
    #[inline(always)]
    pub fn admit(&self, class: Class, info: OpInfo) -> Result<CompletionRoute> {
        let route = self.routes.get(class);
        // Deferred work may bring the only counter that a receive has.
        let has_own_output = matches!(info.counting, Counting::On(_))
            && self.is_enabled
            && self.is_capable(class.flags());
        if route.has(RouteFlags::PERMITTED) || has_own_output {
            Ok(info.route(route))
        } else {
            Err(self.refusal(class))
        }
    }

    #[cold]
    pub fn refusal(&self, class: Class) -> Errno {
        if !self.is_enabled {
            fault!(FI_EOPBADSTATE, "the endpoint is not enabled, or has failed")
        } else if self.is_capable(class.flags()) {
            fault!(
                FI_ENOCQ,
                "bind a completion queue or a counter with FI_RECV before fi_enable"
            )
        } else {
            fault!(
                EOPNOTSUPP,
                "the endpoint lacks the capabilities for {class:?}; ask fi_getinfo for them"
            )
        }
    }

    /// Whether it has the capabilities for operations with these completion flags.
    pub(super) fn is_capable(&self, flags: u64) -> bool {
        self.caps & flags == flags && self.has_side(side_of(flags))
    }

    pub(super) fn has_side(&self, side: Side) -> bool {
        match self.role {
            Role::Plain => true,
            Role::Context(_, own) => own == side,
            Role::Scalable(_) | Role::SharedReceive => false,
        }
    }

    /// The route of an operation that no engine has, whether or not the endpoint may carry it.
    pub fn route(&self, class: Class, info: OpInfo) -> CompletionRoute {
        info.route(self.routes.get(class))
    }
}
