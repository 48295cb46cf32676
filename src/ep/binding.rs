//! An endpoint's life: binding it to other objects, enabling it, and closing it.

use std::ffi::c_int;

use libfabric_sys::*;
use weft_rdm::Token;

use super::{This, contexts};
use crate::core::{Class, Context, Label, Role, Shortcut, State};
use crate::error::{Errno, Result};
use crate::ffi::{Arg, Handle, allow_flags, entry};
use crate::{av, cntr, cq, eq};

const ONE_SIDED_IN: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;
const DIRECTIONS: u64 = FI_SEND | FI_RECV | FI_READ | FI_WRITE | ONE_SIDED_IN;
const INCOMING: u64 = FI_RECV | ONE_SIDED_IN;

/// The context that owns the node and the address vector.
fn owner(state: &State, index: usize) -> usize {
    match state.contexts[index].role {
        Role::Transmit(parent) | Role::Receive(parent) => parent,
        _ => index,
    }
}

/// The context's node, which is opened on first use.
pub fn node_of(handle: &Handle, state: &mut State, index: usize) -> Result<usize> {
    let owner = owner(state, index);
    let context = &state.contexts[owner];
    require!(
        matches!(context.role, Role::Endpoint | Role::Scalable),
        FI_EOPBADSTATE,
        "the object has no address, or has failed"
    );
    let node = context.node.map_or_else(
        || {
            handle
                .domain
                .add_node(state, &state.contexts[owner].spec.clone())
        },
        Ok,
    )?;
    state.contexts[owner].node = Some(node);
    Ok(node)
}

fn label(context: &Context, shared: Option<&Context>, flags: u64) -> Label {
    let side = usize::from(flags & INCOMING != 0);
    let cq = context.cqs[side].or(shared.and_then(|shared| shared.cqs[side]));
    let mut counters = context
        .cntrs
        .iter()
        .chain(shared.iter().flat_map(|shared| &shared.cntrs));
    let cntr = counters
        .find(|(_, directions)| directions & flags != 0 && flags & FI_COLLECTIVE == 0)
        .map(|(cntr, _)| *cntr);
    let when = |condition: bool, bit: u64| if condition { bit } else { 0 };
    let report = when(
        cq.is_some_and(|(_, selective)| !selective) && flags & ONE_SIDED_IN == 0,
        Label::REPORT,
    );
    let source = when(context.caps & FI_SOURCE != 0, Label::SOURCE)
        | when(
            context.caps & FI_SOURCE_ERR != 0 && flags & FI_RECV != 0,
            Label::SOURCE_ERR,
        );
    let owner = match context.role {
        Role::Transmit(_) | Role::Receive(_) => {
            (2 * u64::from(context.number) + side as u64 + 1) << Label::OWNER.trailing_zeros()
        }
        _ => 0,
    };
    let shown = owner
        | if flags & FI_COLLECTIVE != 0 {
            FI_COLLECTIVE
        } else {
            flags
        };
    Label::new(
        shown | report | when(side == 1, source),
        cq.map(|(cq, _)| cq),
        cntr,
    )
}

/// Returns the context's node, or an index that no node has.
pub fn enable(handle: &Handle) -> Result<usize> {
    handle.with(|state, index| {
        let context = &state.contexts[index];
        if context.enabled_caps != 0 || context.role == Role::SharedReceive {
            return Ok(context.node.unwrap_or(usize::MAX));
        }
        let shared = context.shared_rx.map(|shared| &state.contexts[shared]);
        let table = state.contexts[owner(state, index)].table;
        require!(
            table.is_some() || context.role != Role::Endpoint,
            FI_ENOAV,
            "bind an address vector before fi_enable"
        );
        let has_output = |context: &Context| context.cqs != [None; 2] || !context.cntrs.is_empty();
        let starts = context.caps & (FI_SEND | FI_RECV | FI_READ | FI_WRITE) != 0
            && context.role != Role::Scalable;
        require!(
            !starts || has_output(context) || shared.is_some_and(has_output),
            FI_ENOCQ,
            "bind a completion queue or a counter before fi_enable"
        );
        let labels = Class::FLAGS.map(|flags| label(context, shared, flags));

        let node = node_of(handle, state, index)?;
        let context = &mut state.contexts[index];
        context.enabled_caps = match context.role {
            Role::Scalable => FI_LOCAL_COMM,
            Role::Transmit(_) => context.caps & !INCOMING,
            Role::Receive(_) => context.caps & (!DIRECTIONS | INCOMING),
            _ => context.caps,
        };
        (context.node, context.labels) = (Some(node), labels);
        let entry = &mut state.nodes[node];
        (entry.table, entry.shared_rx) = (table.unwrap_or(entry.table), context.shared_rx);
        if matches!(context.role, Role::Endpoint | Role::Receive(_)) {
            entry.receivers.resize(
                entry.receivers.len().max(usize::from(context.number) + 1),
                None,
            );
            entry.receivers[usize::from(context.number)] = Some(index);
        }
        if context
            .cntrs
            .iter()
            .any(|(_, directions)| directions & ONE_SIDED_IN != 0)
        {
            entry.engine.count_remote();
        }
        for label in labels {
            let drivers = [
                state.cqs.get_mut(label.cq()).map(|cq| &mut cq.nodes),
                state
                    .cntrs
                    .get_mut(label.cntr())
                    .map(|cntr| &mut cntr.nodes),
            ];
            drivers
                .into_iter()
                .flatten()
                .filter(|nodes| !nodes.contains(&node))
                .for_each(|nodes| nodes.push(node));
        }
        state.nodes[node].shortcut =
            Shortcut::new(&state.contexts[index], state.nodes[node].trace.is_some());
        state.needs_follow_up();
        Ok(node)
    })
}

fn bind_to(this: &Handle, state: &mut State, other: Arg<fid>, flags: u64) -> Result {
    let context = &mut state.contexts[this.index];
    let enabled = context.enabled_caps != 0;
    // A scalable endpoint's contexts may be enabled before it has its address vector.
    require!(
        !enabled || context.role == Role::Scalable,
        FI_EOPBADSTATE,
        "bind before fi_enable"
    );
    if let Some(cq) = cq::of(other) {
        let cq = this.sibling(cq)?;
        allow_flags(
            flags,
            FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION,
            "binding a completion queue",
        )?;
        let sides: Vec<usize> = (0..2)
            .filter(|side| flags & [FI_SEND, FI_RECV][*side] != 0)
            .collect();
        require!(
            !sides.is_empty(),
            FI_EBADFLAGS,
            "bind a completion queue with FI_TRANSMIT, FI_RECV or both"
        );
        require!(
            sides.iter().all(|side| context.cqs[*side].is_none()),
            libc::EINVAL,
            "that direction already has a completion queue"
        );
        sides
            .iter()
            .for_each(|side| context.cqs[*side] = Some((cq, flags & FI_SELECTIVE_COMPLETION != 0)));
        state.cqs[cq].binds += sides.len();
    } else if let Some(cntr) = cntr::of(other) {
        let cntr = this.sibling(cntr)?;
        allow_flags(flags, DIRECTIONS, "binding a counter")?;
        require!(
            context.cntrs.iter().all(|(_, taken)| taken & flags == 0),
            libc::EINVAL,
            "that direction already has a counter"
        );
        context.cntrs.push((cntr, flags));
        state.cntrs[cntr].binds += 1;
    } else if let Some(table) = av::of(other) {
        let table = this.sibling(table)?;
        require!(
            context.table.is_none(),
            libc::EINVAL,
            "the endpoint already has an address vector"
        );
        context.table = Some(table);
        state.tables[table].binds += 1;
        context
            .node
            .iter()
            .filter(|_| context.role == Role::Scalable)
            .for_each(|node| state.nodes[*node].table = table);
    } else if let Some(queue) = eq::of(other) {
        context.eq = Some(queue);
    } else if let Some(shared) = contexts::shared_tx_of(other) {
        context.shared_tx = Some(shared);
    } else {
        let shared = super::of(other)
            .map(|shared| this.sibling(shared))
            .transpose()?;
        let shared = shared.filter(|shared| state.contexts[*shared].role == Role::SharedReceive);
        let shared = shared
            .ok_or_else(|| fault!(libc::EINVAL, "an endpoint cannot be bound to that object"))?;
        let context = &mut state.contexts[this.index];
        require!(
            context.role == Role::Endpoint && context.shared_rx.is_none(),
            libc::EINVAL,
            "only a plain endpoint takes one shared receive context"
        );
        context.shared_rx = Some(shared);
        state.contexts[shared].dependants += 1;
    }
    Ok(())
}

/// Ends the operations of one of a scalable endpoint's contexts. Those that take over a second are abandoned, which
/// costs the other contexts nothing. None is reported afterwards.
fn quiesce(handle: &Handle) -> Result {
    let deadline = weft_os::now() + weft_rdm::SECOND;
    let step = |state: &mut State, index: usize| {
        let context = &state.contexts[index];
        let (Role::Transmit(_) | Role::Receive(_), Some(node)) = (context.role, context.node)
        else {
            return Ok(true);
        };
        let (class, number) = (
            if context.sends() {
                Class::Send
            } else {
                Class::Receive
            },
            context.number,
        );
        let owner = context.labels[class as usize].0 & Label::OWNER;
        let owned = |token: Token| token.label & Label::OWNER == owner;
        state.take_triggers(|trigger| trigger.context() == Some(index));
        if class == Class::Receive {
            let entry = state.enter_node(node);
            entry.receivers[usize::from(number)] = None;
            entry.engine.drop_receives(number);
        }
        state.drive(node);
        let engine = &mut state.enter_node(node).engine;
        if engine.is_using(owned) && weft_os::now() < deadline {
            return Ok(false);
        }
        let muted = Token {
            context: 0,
            label: Label::DROPPED.0,
        };
        engine.change_tokens(|token| *token = if owned(*token) { muted } else { *token });
        engine.abandon_operations(|token| token == muted);
        state.collect(node);
        Ok(true)
    };
    while !handle.with(step)? {
        std::thread::yield_now();
    }
    Ok(())
}

/// Removes a context whose node, if it owns one, is gone.
fn remove(state: &mut State, index: usize) {
    state.take_triggers(|trigger| trigger.context() == Some(index));
    let parent = Some(owner(state, index)).filter(|owner| *owner != index);
    let context = state.contexts.remove(index);
    context
        .cqs
        .iter()
        .flatten()
        .for_each(|(cq, _)| state.cqs[*cq].binds -= 1);
    context
        .cntrs
        .iter()
        .for_each(|(cntr, _)| state.cntrs[*cntr].binds -= 1);
    context
        .table
        .iter()
        .for_each(|table| state.tables[*table].binds -= 1);
    parent
        .into_iter()
        .chain(context.shared_rx)
        .for_each(|other| state.contexts[other].dependants -= 1);
}

entry! {
    pub fn bind(this: *mut fid, other: *mut fid, flags: u64) -> c_int {
        let this = &This::of(this).handle;
        this.with(|state, _| bind_to(this, state, other, flags)).map(|()| 0)
    }

    pub fn close(this: *mut fid) -> c_int {
        let endpoint = This::of(this);
        let handle = &endpoint.handle;
        if handle.domain.is_inherited() {
            return Ok(0);
        } else if endpoint.is_alias {
            handle.with(|state, index| Ok(state.contexts[index].dependants -= 1))?;
            return This::free(this);
        }
        let node = handle.with(|state, index| match state.contexts[index].dependants {
            0 => Ok(state.contexts[index].node.filter(|_| owner(state, index) == index)),
            _ => Err::<_, Errno>(fault!(libc::EBUSY, "the endpoint still has contexts, aliases, groups or endpoints that use it")),
        })?;
        node.map_or_else(|| quiesce(handle), |node| handle.domain.close_node(node))?;
        handle.with(|state, index| Ok(remove(state, index)))?;
        This::free(this)
    }
}
