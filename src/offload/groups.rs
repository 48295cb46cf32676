//! The groups that endpoints have joined, and one member's part in a collective.

use std::pin::Pin;
use std::sync::Arc;

use hashbrown::HashMap;
use libfabric_sys::*;
use weft_rdm::reduce::Reduction;
use weft_transport::Name;

use super::schedules;
use super::wire::Wire;
use crate::error::Result;
use crate::limits::MAX_COLLECTIVE_BYTES;
use crate::objects::{Av, EndpointId};

pub type Schedule = Pin<Box<dyn Future<Output = Vec<u8>> + Send>>;

#[derive(Clone, Copy, Default)]
pub struct Call {
    pub kind: fi_collective_op,
    pub group: fi_addr_t,
    pub root: fi_addr_t,
    /// The bytes of one member's part.
    pub block: usize,
    pub reduction: Option<Reduction>,
}

#[derive(Clone)]
pub struct Group {
    endpoint: EndpointId,
    pub members: Arc<[fi_addr_t]>,
    pub rank: usize,
    /// That of its latest collective. All members start from the same, far from any other group's.
    pub tag: u64,
}

/// A call that has been checked.
pub struct Plan {
    call: Call,
    root: usize,
    pub input_len: usize,
    pub result_len: usize,
}

#[derive(Default)]
pub struct Groups {
    /// By the address of their `fid_mc`, which is also their `fi_addr_t`.
    joined: HashMap<fi_addr_t, Group>,
    /// By the hash of their members: how many such groups have been joined.
    joins: HashMap<u64, u64>,
}

impl Groups {
    /// Finds `own` among the members, and derives the first tag from their names.
    pub fn join(
        &mut self,
        address: fi_addr_t,
        endpoint: EndpointId,
        own: &Name,
        members: Vec<fi_addr_t>,
        av: &mut Av,
    ) -> Result {
        let names: Option<Vec<_>> = members.iter().map(|member| av.look_up(*member)).collect();
        let names = names.ok_or_else(|| fault!(EINVAL, "a member has left the address vector"))?;
        let is_own = |name: &Name| {
            name == own || name.is_unresolved() && own.places().any(|place| place == name.place())
        };
        let rank = names.iter().position(is_own);
        let rank =
            rank.ok_or_else(|| fault!(EINVAL, "the endpoint's own address is not in the set"))?;
        let identity = names.iter().fold(0u64, |sum, name| {
            let mixed = sum.rotate_left(7).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            mixed ^ name.id() ^ u64::from(name.port.get())
        });
        let earlier = self.joins.entry(identity).or_default();
        *earlier += 1;
        let (members, tag) = (members.into(), identity.wrapping_add(*earlier << 40));
        self.joined.insert(
            address,
            Group {
                endpoint,
                members,
                rank,
                tag,
            },
        );
        Ok(())
    }

    pub fn leave(&mut self, address: fi_addr_t) {
        self.joined.remove(&address);
    }

    pub fn plan(&self, endpoint: EndpointId, call: Call) -> Result<Plan> {
        let group = self.joined.get(&call.group);
        let Some(group) = group.filter(|group| group.endpoint == endpoint) else {
            return Err(fault!(
                EINVAL,
                "the address is not a group that this endpoint has joined; use fi_mc_addr"
            ));
        };
        let (
            Call {
                kind, block, root, ..
            },
            size,
        ) = (call, group.members.len());
        let rank = match kind {
            FI_BROADCAST | FI_REDUCE | FI_SCATTER | FI_GATHER => {
                group.members.iter().position(|member| *member == root)
            }
            _ => Some(0),
        };
        let root = rank.ok_or_else(|| fault!(EINVAL, "the root {root:#x} is not in the group"))?;
        let at_root = usize::from(group.rank == root);
        let (blocks_in, blocks_out, most) = match kind {
            FI_BROADCAST => (at_root, 1 - at_root, 1),
            FI_REDUCE => (1, at_root, 1),
            FI_SCATTER => (at_root * size, 1, size),
            FI_GATHER => (1, at_root * size, size),
            FI_ALLGATHER => (1, size, size),
            FI_ALLTOALL => (size, size, size),
            FI_REDUCE_SCATTER => (size, 1, size),
            _ => (1, 1, 1),
        };
        require!(
            block.saturating_mul(most) <= MAX_COLLECTIVE_BYTES,
            EMSGSIZE,
            "a collective holds at most {MAX_COLLECTIVE_BYTES} bytes"
        );
        Ok(Plan {
            call,
            root,
            input_len: blocks_in * block,
            result_len: blocks_out * block,
        })
    }

    /// The plan's group, with the tag for one more collective.
    pub fn next(&mut self, plan: &Plan) -> Group {
        let group = self
            .joined
            .get_mut(&plan.call.group)
            .expect("a plan is used in the call that made it");
        group.tag = group.tag.wrapping_add(1);
        group.clone()
    }
}

impl Plan {
    pub(super) fn schedule(self, wire: Wire, data: Vec<u8>) -> Schedule {
        let (
            Call {
                kind,
                block,
                reduction,
                ..
            },
            root,
        ) = (self.call, self.root);
        Box::pin(async move {
            let wire = &wire;
            match kind {
                FI_BROADCAST => schedules::broadcast(wire, root, data, block).await,
                FI_REDUCE => schedules::reduce(wire, root, data, reduction).await,
                FI_SCATTER => schedules::scatter(wire, root, data, block).await,
                FI_GATHER => schedules::gather(wire, root, data).await,
                FI_ALLGATHER => schedules::allgather(wire, data).await,
                FI_ALLTOALL => schedules::alltoall(wire, data).await,
                FI_REDUCE_SCATTER => {
                    let reduced = schedules::reduce(wire, 0, data, reduction).await;
                    schedules::scatter(wire, 0, reduced, block).await
                }
                _ => schedules::allreduce(wire, data, reduction).await,
            }
        })
    }
}
