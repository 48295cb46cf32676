//! Counters, as fi_cntr(3) describes.

use std::ffi::{c_int, c_void};

use libfabric_sys::*;

use crate::core::{Cntr, State, Waited};
use crate::error::{Errno, Result};
use crate::ffi::{Arg, Handle, Object, allow_flags, entry, fid_ops, header, table};
use crate::info::MAX_OBJECTS;
use crate::{domain, sets};

type This = Object<fid_cntr, Handle>;

pub fn of<'a, P>(other: Arg<P>) -> Option<&'a Handle> {
    This::checked(other, &FID_OPS)
}

static FID_OPS: fi_ops = fi_ops {
    control: Some(control),
    ..fid_ops(close)
};
static OPS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: Some(read),
    readerr: Some(read_errors),
    add: Some(add),
    set: Some(set),
    wait: Some(wait),
    adderr: Some(add_errors),
    seterr: Some(set_errors),
};

pub fn has_news(state: &mut State, index: usize) -> bool {
    state.poll_cntr(index);
    std::mem::take(&mut state.cntrs[index].news_for_poll)
}

pub fn may_block(fid: Arg<fid>) -> Option<Result<bool>> {
    Some(of(fid)?.with(|state, index| {
        require!(
            state.cntrs[index].can_wait,
            libc::EINVAL,
            "the counter was opened with FI_WAIT_NONE"
        );
        Ok(arm(state, index))
    }))
}

/// Prepares for the caller to block on the descriptor. Returns false if the counter has changed.
pub fn arm(state: &mut State, index: usize) -> bool {
    state.park_all(state.cntrs[index].nodes.clone());
    state.cntrs[index].waker.arm();
    !std::mem::take(&mut state.cntrs[index].news_for_wait)
}

fn show_errors(cntr: &mut Cntr) -> u64 {
    cntr.errors_shown = cntr.errors;
    cntr.errors
}

fn get(this: Arg<fid_cntr>, value: fn(&mut Cntr) -> u64) -> Result<u64> {
    let (value, yields) = This::of(this).with(|state, index| {
        state.poll_cntr(index);
        Ok((value(&mut state.cntrs[index]), state.should_yield()))
    })?;
    if yields {
        std::thread::yield_now();
    }
    Ok(value)
}

/// Another thread may be waiting, whatever the threading model.
fn change(this: Arg<fid_cntr>, change: impl FnOnce(&mut Cntr)) -> Result<c_int> {
    let Handle { domain, index } = This::of(this);
    domain.interrupt(|state| {
        state.count(*index, change);
        state.cntrs[*index].news_for_poll = false;
        state.needs_follow_up();
        state.wake_sleepers();
        Ok(0)
    })
}

fn remove(state: &mut State, index: usize) -> Result {
    let unbound = state.cntrs[index].binds == 0;
    require!(
        unbound,
        libc::EBUSY,
        "the counter is still bound to an endpoint or a region, or in a poll set"
    );
    state.take_triggers(|trigger| trigger.counter() == Some(index));
    if state.cntrs[index].counts_deferred_work {
        state.stop_counting(index);
    }
    let cntr = &mut state.cntrs[index];
    (cntr.closed, cntr.waker, cntr.triggers) = (true, Default::default(), Default::default());
    if cntr.nodes.is_empty() {
        state.cntrs.remove(index);
    }
    Ok(())
}

entry! {
    pub fn open(domain: *mut fid_domain, attr: *mut fi_cntr_attr, out: *mut *mut fid_cntr, context: *mut c_void) -> c_int {
        let (set, attr) = (attr.inner(attr.need()?.wait_set), attr.need()?);
        allow_flags(attr.flags, 0, "fi_cntr_open")?;
        require!(attr.events == FI_CNTR_EVENTS_COMP, libc::ENOSYS, "counters count completions, not bytes");
        let cntr = Cntr { can_wait: attr.wait_obj != FI_WAIT_NONE, waker: sets::waker(attr.wait_obj, set)?, ..Cntr::default() };
        let handle = domain::add(domain, |state| {
            require!(state.cntrs.len() < MAX_OBJECTS, libc::ENOSPC, "a domain has at most {MAX_OBJECTS} counters");
            Ok(state.cntrs.insert(cntr))
        })?;
        sets::join(attr.wait_obj, set, sets::Member::Cntr(handle.clone()));
        This::publish(out, fid_cntr { fid: header(FI_CLASS_CNTR, context, &FID_OPS), ops: table(&OPS) }, handle)
    }

    fn close(this: *mut fid) -> c_int {
        let handle = This::of(this).clone();
        if handle.domain.is_inherited() {
            return Ok(0);
        }
        let signal = handle.with(|state, index| Ok(state.cntrs[index].waker.signal.clone()))?;
        sets::leave(signal, &sets::Member::Cntr(handle), || Handle::close::<fid_cntr>(this, remove))
    }

    fn control(this: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
        This::of(this).with(|state, index| sets::control(state.cntrs[index].waker.bell(), command, argument))
    }

    fn read(this: *mut fid_cntr) -> u64 {
        get(this, |cntr| cntr.value)
    }

    fn read_errors(this: *mut fid_cntr) -> u64 {
        get(this, show_errors)
    }

    fn add(this: *mut fid_cntr, value: u64) -> c_int {
        change(this, |cntr| cntr.value = cntr.value.wrapping_add(value))
    }

    fn set(this: *mut fid_cntr, value: u64) -> c_int {
        change(this, |cntr| cntr.value = value)
    }

    fn add_errors(this: *mut fid_cntr, value: u64) -> c_int {
        change(this, |cntr| cntr.errors = cntr.errors.wrapping_add(value))
    }

    fn set_errors(this: *mut fid_cntr, value: u64) -> c_int {
        change(this, |cntr| (cntr.errors, cntr.errors_shown) = (value, value))
    }

    fn wait(this: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
        let Handle { domain, index } = This::of(this);
        // fi_cntr(3) rules this out under FI_WAIT_NONE, but programs do it, and weft needs no wait object for it.
        let errors = domain.with(|state| Ok(state.cntrs[*index].errors_shown))?;
        let outcome = domain.wait(timeout, |state| &state.cntrs[*index].nodes, |state| match &mut state.cntrs[*index] {
            cntr if cntr.value >= threshold => Some(Ok(0)),
            cntr => (show_errors(cntr) != errors).then_some(Err(Errno(FI_EAVAIL))),
        })?;
        match outcome {
            Waited::Ready(outcome) => outcome,
            Waited::TimedOut => Err(Errno(libc::ETIMEDOUT)),
            Waited::Interrupted => Err(Errno(libc::EINTR)),
        }
    }
}
