//! Transmit and receive contexts, and posting operations through them.

use std::collections::VecDeque;
use std::sync::Arc;

use libfabric_sys::*;
use weft_rdm::{Action, Buffers, Common, Error, Filter, Level, Peek, PeerId, Queue, Token};

use super::{Label, NodeSpec, State, Trigger, Triggered};
use crate::error::{Errno, Result};
use crate::info::INJECT_SIZE;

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
    Written,
    WasRead,
    Updated,
    Fetched,
}

impl Class {
    /// Each class's completion flags, which are also the capabilities that it needs.
    pub const FLAGS: [u64; 13] = [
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Endpoint,
    Scalable,
    /// Contexts of the scalable endpoint with this index.
    Transmit(usize),
    Receive(usize),
    SharedReceive,
    /// Its engine has panicked.
    Failed,
}

/// Anything that C sees as a `fid_ep`.
pub struct Context {
    pub role: Role,
    pub caps: u64,
    /// `caps` while it is enabled, and otherwise 0.
    pub enabled_caps: u64,
    pub node: Option<usize>,
    /// Which of the node's receive contexts it is.
    pub number: u8,
    /// By [`Class`], set when it is enabled.
    pub labels: [Label; Class::FLAGS.len()],
    pub min_multi_recv: usize,
    pub spec: NodeSpec,
    pub table: Option<usize>,
    /// For transmit and for receive, each with whether it is selective.
    pub cqs: [Option<(usize, bool)>; 2],
    /// Each with the directions that it counts.
    pub cntrs: Vec<(usize, u64)>,
    pub eq: Option<Arc<crate::eq::Queue>>,
    pub shared_tx: Option<Arc<()>>,
    pub shared_rx: Option<usize>,
    /// Of a scalable endpoint: how many transmit and receive contexts it may have.
    pub limits: [usize; 2],
    /// Contexts, aliases, groups and bound endpoints that must be closed first.
    pub dependants: usize,
    /// Of a shared receive context: the receives that wait for any of its endpoints' messages.
    pub waiting: VecDeque<Incoming>,
}

impl Context {
    pub fn sends(&self) -> bool {
        matches!(self.role, Role::Endpoint | Role::Transmit(_))
    }

    /// The node and the label for an operation, if the context may carry it.
    #[inline(always)]
    pub fn allows(&self, class: Class, flags: u64) -> Option<(usize, Label)> {
        let (needed, report) = (
            Class::FLAGS[class as usize],
            if flags & FI_COMPLETION != 0 {
                Label::REPORT
            } else {
                0
            },
        );
        Some((
            self.node.filter(|_| self.enabled_caps & needed == needed)?,
            Label(self.labels[class as usize].0 | report),
        ))
    }

    pub fn admit(&self, class: Class, flags: u64) -> Result<(usize, Label)> {
        self.allows(class, flags).ok_or_else(|| self.refusal(class))
    }

    #[cold]
    fn refusal(&self, class: Class) -> Errno {
        match self.enabled_caps {
            0 => fault!(FI_EOPBADSTATE, "the endpoint is not enabled, or has failed"),
            _ => fault!(
                libc::EOPNOTSUPP,
                "the endpoint lacks the capabilities for {class:?}; ask fi_getinfo for them"
            ),
        }
    }
}

pub struct Outgoing {
    pub class: Class,
    pub address: fi_addr_t,
    pub action: Action,
    pub buffers: Buffers,
    pub data: u64,
    pub context: u64,
    /// libfabric's operation flags, and `Outgoing::QUIET`.
    pub flags: u64,
    /// For deferred work: the counter that takes the place of the endpoint's.
    pub cntr: Option<Option<usize>>,
}

impl Outgoing {
    /// No entry on success, whatever the queue's binding. Applications cannot pass this bit.
    pub const QUIET: u64 = 1;
}

pub struct Incoming {
    pub tagged: bool,
    pub address: fi_addr_t,
    pub tag: u64,
    pub ignore: u64,
    pub buffers: Buffers,
    pub context: u64,
    pub flags: u64,
    pub cntr: Option<Option<usize>>,
}

impl Incoming {
    #[inline(always)]
    fn class(&self) -> Class {
        if self.tagged {
            Class::TaggedReceive
        } else {
            Class::Receive
        }
    }
}

#[inline(always)]
pub(super) fn adjust(mut label: Label, flags: u64, cntr: Option<Option<usize>>) -> Label {
    if flags & Outgoing::QUIET != 0 {
        label.0 &= !Label::REPORT;
    }
    cntr.map_or(label, |cntr| label.counted_by(cntr))
}

#[inline(always)]
pub(super) fn level(class: Class, flags: u64, label: Label) -> Level {
    let is_message = matches!(class, Class::Send | Class::TaggedSend);
    if !label.is_heard() {
        Level::Silent
    } else if is_message && flags & FI_MATCH_COMPLETE != 0 {
        Level::Matched
    } else if flags & (FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE) == 0 {
        Level::Sent
    } else if is_message || flags & FI_DELIVERY_COMPLETE != 0 {
        Level::Delivered
    } else {
        // A write is only ever reported once the target or its NIC has answered.
        Level::Sent
    }
}

impl State {
    #[inline(always)]
    pub fn post(&mut self, context: usize, op: Outgoing) -> Result {
        let Outgoing {
            class,
            address,
            action,
            buffers,
            data,
            flags,
            ..
        } = op;
        let (index, label) = self.contexts[context].admit(class, flags)?;
        let (label, inject, len) = (
            adjust(label, flags, op.cntr),
            flags & FI_INJECT != 0 && class != Class::Read,
            buffers.len(),
        );
        require!(
            !inject || len <= INJECT_SIZE,
            libc::EMSGSIZE,
            "cannot inject {len} bytes; inject_size is {INJECT_SIZE}"
        );
        self.current = index;
        let node = &mut self.nodes[index];
        let (peer, receiver) = node.peer(address, &mut self.tables)?;
        let common = Common {
            token: Token {
                context: op.context,
                label: label.0,
            },
            level: level(class, flags, label),
            queue: Queue::new(receiver, class == Class::TaggedSend),
            data: (flags & FI_REMOTE_CQ_DATA != 0).then_some(data),
            inject,
            more: flags & FI_MORE != 0,
            fence: flags & FI_FENCE != 0,
        };
        let outcome = match action {
            Action::Send { tag } => node.engine.send(peer, common, tag, buffers),
            action => node.engine.access(peer, common, action, buffers),
        };
        if outcome.is_err() || node.trace.is_some() {
            return self.finish_post(index, peer, len, outcome);
        }
        self.collect(index);
        Ok(())
    }

    #[cold]
    fn finish_post(
        &mut self,
        index: usize,
        peer: PeerId,
        len: usize,
        outcome: std::result::Result<(), Error>,
    ) -> Result {
        let node = &mut self.nodes[index];
        match (outcome, &mut node.trace, node.engine.identity(peer)) {
            (Ok(()), Some(trace), Some((name, _))) => trace.record(&node.engine, (peer, name), len),
            // A caller that only retries must still get somewhere.
            (Err(Error::Again), ..) => self.poll_nodes(|_| Some(index), 1),
            (Err(error), ..) => node.explain(node.engine.resolve(peer), error),
            _ => {}
        }
        self.collect(index);
        Ok(outcome?)
    }

    pub fn receive(&mut self, context: usize, op: Incoming) -> Result {
        let this = &self.contexts[context];
        if this.role == Role::SharedReceive {
            return self.receive_shared(context, op);
        }
        let (index, label) = this.admit(op.class(), op.flags)?;
        let label = adjust(label, op.flags, op.cntr);
        require!(
            label.has_output(),
            FI_ENOCQ,
            "bind a completion queue or a counter with FI_RECV before fi_enable"
        );
        let token = Token {
            context: op.context,
            label: label.0,
        };
        self.current = index;
        let (node, queue) = (&mut self.nodes[index], Queue::new(this.number, op.tagged));
        // The source that comes with a claim is not looked at, and Open MPI passes 0.
        let directed = this.caps & FI_DIRECTED_RECV != 0
            && op.address != FI_ADDR_NOTAVAIL
            && op.flags & (FI_PEEK | FI_CLAIM) != FI_CLAIM;
        let source = if directed {
            node.peer(op.address, &mut self.tables)?.0
        } else {
            PeerId::ANY
        };
        let filter = Filter {
            tag: op.tag,
            ignore: op.ignore,
            source,
        };
        if op.flags & (FI_PEEK | FI_CLAIM | FI_DISCARD | FI_MULTI_RECV) == 0 {
            node.engine.receive(queue, filter, op.buffers, token);
        } else {
            self.receive_unusual(context, index, filter, token, op)?;
        }
        self.collect(index);
        Ok(())
    }

    #[inline(never)]
    fn receive_unusual(
        &mut self,
        context: usize,
        index: usize,
        filter: Filter,
        token: Token,
        op: Incoming,
    ) -> Result {
        let (this, has) = (&self.contexts[context], |flag: u64| op.flags & flag != 0);
        let (queue, minimum) = (Queue::new(this.number, op.tagged), this.min_multi_recv);
        if has(FI_PEEK) {
            require!(
                !has(FI_CLAIM) || op.context != 0,
                libc::EINVAL,
                "FI_CLAIM needs a context"
            );
            self.drive(index);
            let then = if has(FI_DISCARD) {
                Peek::Discard
            } else if has(FI_CLAIM) {
                Peek::Claim
            } else {
                Peek::Leave
            };
            self.nodes[index].engine.peek(
                queue,
                filter,
                then,
                Token {
                    label: token.label | Label::PEEK,
                    ..token
                },
            );
        } else if has(FI_CLAIM) {
            let engine = &mut self.nodes[index].engine;
            require!(
                engine.has_claimed(op.context),
                libc::EINVAL,
                "no message was claimed with this context"
            );
            engine.receive_claimed((!has(FI_DISCARD)).then_some(op.buffers), token);
        } else {
            require!(
                !has(FI_DISCARD),
                FI_EBADFLAGS,
                "FI_DISCARD needs FI_PEEK or FI_CLAIM"
            );
            let buffer = op
                .buffers
                .contiguous()
                .ok_or_else(|| fault!(libc::EINVAL, "FI_MULTI_RECV takes one buffer"))?;
            self.nodes[index]
                .engine
                .receive_many(queue, filter, buffer, minimum, token);
        }
        Ok(())
    }

    #[inline(never)]
    fn receive_shared(&mut self, context: usize, op: Incoming) -> Result {
        crate::ffi::allow_flags(
            op.flags,
            FI_COMPLETION | FI_MORE | Outgoing::QUIET,
            "a receive on a shared context",
        )?;
        self.contexts[context].waiting.push_back(op);
        self.needs_follow_up();
        Ok(())
    }

    /// Gives each waiting receive of a shared context, in order, to the first of its endpoints that has a match.
    pub(super) fn match_shared(&mut self) {
        let members = self
            .contexts
            .iter()
            .filter(|(_, context)| context.enabled_caps != 0);
        let members: Vec<_> = members
            .filter_map(|(member, context)| Some((member, context.node?, context.shared_rx?)))
            .collect();
        for (member, index, shared) in members {
            let mut at = 0;
            self.current = index;
            while self.nodes[index].engine.has_unexpected()
                && let Some(op) = self.contexts[shared].waiting.get(at)
            {
                let (queue, filter) = (
                    Queue::new(0, op.tagged),
                    Filter {
                        tag: op.tag,
                        ignore: op.ignore,
                        source: PeerId::ANY,
                    },
                );
                let engine = &mut self.nodes[index].engine;
                if engine.has_match(queue, &filter)
                    && let Ok((_, label)) = self.contexts[member].admit(op.class(), op.flags)
                    && let Some(op) = self.contexts[shared].waiting.remove(at)
                {
                    engine.receive(
                        queue,
                        filter,
                        op.buffers,
                        Token {
                            context: op.context,
                            label: adjust(label, op.flags, op.cntr).0,
                        },
                    );
                } else {
                    at += 1;
                }
            }
        }
    }

    /// Starts triggered operations in order. Returns false if one has to wait for room.
    pub(super) fn start_fired(&mut self) -> bool {
        while let Some(Trigger { id, action }) = self.fired.pop_front() {
            let (context, class, token, outcome) = match action {
                Triggered::Counter { cntr, value, add } if self.cntrs.contains(cntr) => {
                    self.count(cntr, |cntr| {
                        cntr.value = if add {
                            cntr.value.wrapping_add(value)
                        } else {
                            value
                        }
                    });
                    self.wake_sleepers();
                    continue;
                }
                Triggered::Counter { .. } => continue,
                Triggered::Outgoing(context, op) if self.is_crowded(context, op.address) => {
                    self.fired.push_front(Trigger {
                        id,
                        action: Triggered::Outgoing(context, op),
                    });
                    return false;
                }
                Triggered::Outgoing(context, op) => (
                    context,
                    op.class,
                    (op.context, op.cntr),
                    self.post(context, op),
                ),
                Triggered::Incoming(context, op) => (
                    context,
                    op.class(),
                    (op.context, op.cntr),
                    self.receive(context, op),
                ),
            };
            if outcome.is_err() {
                let label = adjust(self.contexts[context].labels[class as usize], 0, token.1);
                self.conclude(
                    Token {
                        context: token.0,
                        label: label.0,
                    },
                    outcome,
                    None,
                );
            }
        }
        true
    }

    fn is_crowded(&mut self, context: usize, address: fi_addr_t) -> bool {
        let node = self.contexts[context]
            .node
            .map(|node| &mut self.nodes[node]);
        node.is_some_and(|node| {
            node.peer(address, &mut self.tables)
                .is_ok_and(|(peer, _)| node.engine.is_crowded(peer, true))
        })
    }

    /// Removes the triggered operations that `wanted` picks.
    pub fn take_triggers(&mut self, wanted: impl Fn(&Trigger) -> bool) -> Vec<Trigger> {
        let (mut taken, kept): (Vec<_>, Vec<_>) = self.fired.drain(..).partition(&wanted);
        self.fired = kept.into();
        for triggers in self
            .cntrs
            .iter_mut()
            .flat_map(|(_, cntr)| cntr.triggers.values_mut())
        {
            taken.extend(triggers.extract_if(.., |trigger| wanted(trigger)));
        }
        taken
    }

    /// Takes a counter that is being closed out of the deferred work that has begun. Another may get its index.
    pub fn stop_counting(&mut self, cntr: usize) {
        for op in self
            .contexts
            .iter_mut()
            .flat_map(|(_, context)| &mut context.waiting)
        {
            op.cntr = op.cntr.map(|own| own.filter(|own| *own != cntr));
        }
        for index in self.nodes_where(|_| true) {
            self.collect(index);
            self.enter_node(index).engine.change_tokens(|token| {
                let label = Label(token.label);
                if label.0 & Label::INTERNAL == 0 && label.cntr() == cntr {
                    token.label = label.counted_by(None).0;
                }
            });
        }
    }

    /// Cancels an operation that has not begun.
    pub fn cancel(&mut self, context: usize, target: u64) -> Result {
        let cancelled = |state: &mut State, context: usize, class: Class| {
            let token = Token {
                context: target,
                label: state.contexts[context].labels[class as usize].0,
            };
            state.conclude(token, Err(Errno(libc::ECANCELED)), Some(Error::Cancelled));
            Ok(())
        };
        if let Some(index) = self.contexts[context].node {
            let (engine, meant) = (&mut self.enter_node(index).engine, |token: Token| {
                token.context == target && token.label & Label::INTERNAL == 0
            });
            // An inject has no context.
            if engine.cancel(meant) || target != 0 && engine.cancel_outgoing(meant) {
                self.collect(index);
                return Ok(());
            }
        }
        let shared = self.contexts[context].shared_rx.unwrap_or(context);
        let waiting = &mut self.contexts[shared].waiting;
        if let Some(op) = waiting
            .iter()
            .position(|op| op.context == target)
            .and_then(|at| waiting.remove(at))
        {
            let member = self
                .contexts
                .iter()
                .find(|(_, member)| member.shared_rx == Some(shared))
                .map_or(context, |(member, _)| member);
            return cancelled(
                self,
                if shared == context { member } else { context },
                op.class(),
            );
        }
        match self
            .take_triggers(|trigger| trigger.id == target && trigger.context() == Some(context))
            .pop()
            .map(|trigger| trigger.action)
        {
            Some(Triggered::Outgoing(_, op)) => cancelled(self, context, op.class),
            Some(Triggered::Incoming(_, op)) => cancelled(self, context, op.class()),
            // fi_endpoint(3): what is finished or under way keeps its own completion.
            _ => Ok(()),
        }
    }
}

impl Trigger {
    /// The counter that it names, to be changed when it runs or completes.
    pub fn counter(&self) -> Option<usize> {
        match self.action {
            Triggered::Outgoing(_, Outgoing { cntr, .. })
            | Triggered::Incoming(_, Incoming { cntr, .. }) => cntr?,
            Triggered::Counter { cntr, .. } => Some(cntr),
        }
    }

    pub fn context(&self) -> Option<usize> {
        match self.action {
            Triggered::Outgoing(context, _) | Triggered::Incoming(context, _) => Some(context),
            Triggered::Counter { .. } => None,
        }
    }
}
