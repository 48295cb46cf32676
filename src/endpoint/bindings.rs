//! What an endpoint is bound to, and the completion routes that follow from that.

use std::sync::Arc;

use libfabric_sys::*;
use weft_transport::RemoteAccess;

use crate::error::{Errno, Result};
use crate::objects::{
    AvId, CntrId, CompletionRoute, CqId, EndpointId, Eq, Objects, OutputId, RouteFlags, Side,
};

const REMOTE: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;
pub const INCOMING: u64 = FI_RECV | REMOTE;
pub const DIRECTIONS: u64 = FI_SEND | FI_READ | FI_WRITE | INCOMING;

/// An object to bind, with the flags of `fi_ep_bind` where they matter.
pub enum Binding {
    Cq(CqId, u64),
    Cntr(CntrId, u64),
    Av(AvId),
    Eq(Arc<Eq>),
    SharedTx(Arc<()>),
    SharedRx(EndpointId),
}

impl Binding {
    pub fn impossible() -> Errno {
        fault!(EINVAL, "an endpoint cannot be bound to that object")
    }
}

/// Queues and counters are kept with the flags that they were bound with.
#[derive(Default)]
pub struct Bindings {
    cqs: Vec<(CqId, u64)>,
    cntrs: Vec<(CntrId, u64)>,
    pub av: Option<AvId>,
    pub eq: Option<Arc<Eq>>,
    shared_tx: Option<Arc<()>>,
    pub shared_rx: Option<EndpointId>,
}

fn find<K: Copy>(bound: &[(K, u64)], directions: u64) -> Option<(K, u64)> {
    bound
        .iter()
        .copied()
        .find(|(_, flags)| flags & directions != 0)
}

impl Bindings {
    pub fn add(&mut self, binding: Binding, objects: &mut Objects) -> Result {
        match binding {
            Binding::Cq(cq, flags) => {
                require!(
                    find(&self.cqs, flags & DIRECTIONS).is_none(),
                    EINVAL,
                    "that direction already has a completion queue"
                );
                self.cqs.push((cq, flags));
                objects.outputs.bind(OutputId::Cq(cq));
            }
            Binding::Cntr(cntr, flags) => {
                require!(
                    find(&self.cntrs, flags).is_none(),
                    EINVAL,
                    "that direction already has a counter"
                );
                self.cntrs.push((cntr, flags));
                objects.outputs.bind(OutputId::Cntr(cntr));
            }
            Binding::Av(av) => {
                require!(
                    self.av.is_none(),
                    EINVAL,
                    "the endpoint already has an address vector"
                );
                self.av = Some(av);
                objects.avs[av].lock().bind();
            }
            Binding::Eq(eq) => self.eq = Some(eq),
            Binding::SharedTx(users) => self.shared_tx = Some(users),
            Binding::SharedRx(shared) => self.shared_rx = Some(shared),
        }
        Ok(())
    }

    pub fn release(self, objects: &mut Objects) {
        for (cq, _) in self.cqs {
            objects.outputs.unbind(OutputId::Cq(cq));
        }
        for (cntr, _) in self.cntrs {
            objects.outputs.unbind(OutputId::Cntr(cntr));
        }
        if let Some(av) = self.av {
            objects.avs[av].lock().unbind();
        }
    }

    pub fn has_output(&self) -> bool {
        !self.cqs.is_empty() || !self.cntrs.is_empty()
    }

    /// The peers' accesses that it counts.
    pub fn counted(&self) -> RemoteAccess {
        let mut counted = RemoteAccess::empty();
        counted.set(
            RemoteAccess::READ,
            find(&self.cntrs, FI_REMOTE_READ).is_some(),
        );
        counted.set(
            RemoteAccess::WRITE,
            find(&self.cntrs, FI_REMOTE_WRITE).is_some(),
        );
        counted
    }

    /// The route of completions with these flags. What is not bound here may be bound to the
    /// `shared` receive context.
    pub fn route(&self, shared: &Bindings, caps: u64, flags: u64) -> CompletionRoute {
        let is_incoming = side_of(flags) == Side::Receive;
        let direction = if is_incoming { FI_RECV } else { FI_SEND };
        let cq = find(&self.cqs, direction).or(find(&shared.cqs, direction));
        let (shown, counted) = match flags & FI_COLLECTIVE {
            0 => (flags, flags),
            _ => (FI_COLLECTIVE, 0),
        };
        let cntr = find(&self.cntrs, counted).or(find(&shared.cntrs, counted));
        let reports_all = cq.is_some_and(|(_, flags)| flags & FI_SELECTIVE_COMPLETION == 0);
        let mut extra = RouteFlags::empty();
        extra.set(RouteFlags::REPORT, reports_all && flags & REMOTE == 0);
        extra.set(RouteFlags::SOURCE, is_incoming && caps & FI_SOURCE != 0);
        extra.set(
            RouteFlags::SOURCE_ERR,
            flags & FI_RECV != 0 && caps & FI_SOURCE_ERR != 0,
        );
        let route = CompletionRoute::new(shown, cq.map(|(cq, _)| cq));
        route.with(extra).counted_by(cntr.map(|(cntr, _)| cntr))
    }
}

/// The side that completions with these flags belong to.
pub fn side_of(flags: u64) -> Side {
    match flags & INCOMING {
        0 => Side::Transmit,
        _ => Side::Receive,
    }
}
