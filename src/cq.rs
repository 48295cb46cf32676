//! Completion queues, as fi_cq(3) describes.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::OnceLock;

use libfabric_sys::*;
use weft_rdm::Error;

use crate::core::{Cq, State, Waited};
use crate::error::{Errno, Result};
use crate::ffi::{Arg, Handle, Object, allow_flags, entry, fid_ops, header, table};
use crate::info::MAX_OBJECTS;
use crate::provider::c_string;
use crate::{domain, sets};

type This = Object<fid_cq, Handle>;

pub fn of<'a, P>(other: Arg<P>) -> Option<&'a Handle> {
    This::checked(other, &FID_OPS)
}

static FID_OPS: fi_ops = fi_ops {
    control: Some(control),
    ..fid_ops(close)
};
static OPS: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read: Some(read),
    readfrom: Some(read_from),
    readerr: Some(read_error),
    sread: Some(wait),
    sreadfrom: Some(wait_from),
    signal: Some(signal),
    strerror: Some(strerror),
};

/// Writes element `at` of an array whose entries have `words` words.
#[inline(always)]
fn put(out: Arg<c_void>, at: usize, words: usize, entry: [u64; 6]) {
    let [a, b, c, d, e, _] = entry;
    match words {
        6 => out.cast().put(at, entry),
        5 => out.cast().put(at, [a, b, c, d, e]),
        3 => out.cast().put(at, [a, b, c]),
        _ => out.cast().put(at, a),
    }
}

/// Copies out the entries before the first failure.
#[inline(always)]
fn take(cq: &mut Cq, out: Arg<c_void>, count: usize, sources: Arg<fi_addr_t>) -> Result<isize> {
    let mut taken = 0;
    while let Some(entry) = cq
        .entries
        .front()
        .filter(|entry| taken < count && !entry.failed)
    {
        put(out, taken, cq.words, entry.words);
        sources.put(taken, entry.source);
        cq.entries.pop_front();
        taken += 1;
    }
    match cq.entries.front() {
        None if taken == 0 => Err(Errno(libc::EAGAIN)),
        Some(entry) if taken == 0 && entry.failed => Err(Errno(FI_EAVAIL)),
        _ => Ok(taken as isize),
    }
}

/// Returns what `fi_cq_read` does.
#[inline(never)]
fn finish_read(
    state: &mut State,
    index: usize,
    node: usize,
    out: Arg<c_void>,
    count: usize,
) -> isize {
    let words = state.cqs[index].words;
    match state.finish_read(
        index,
        node,
        count,
        #[inline(always)]
        |at, entry| put(out, at, words, entry),
    ) {
        0 => take(
            &mut state.cqs[index],
            out,
            count,
            out.inner(std::ptr::null()),
        )
        .unwrap_or_else(|Errno(code)| -code as isize),
        taken => taken as isize,
    }
}

#[inline(never)]
fn poll(
    this: Arg<fid_cq>,
    out: Arg<c_void>,
    count: usize,
    sources: Arg<fi_addr_t>,
) -> Result<isize> {
    require!(
        count == 0 || !out.raw().is_null(),
        libc::EINVAL,
        "fi_cq_read needs a buffer"
    );
    let mut yields = false;
    let outcome = This::of(this).with(
        #[inline(always)]
        |state, index| {
            if state.cqs[index].entries.len() < count.max(1) {
                state.poll_cq(index);
                yields = state.should_yield() && state.cqs[index].entries.is_empty();
            }
            take(&mut state.cqs[index], out, count, sources)
        },
    );
    if yields {
        std::thread::yield_now();
    }
    outcome
}

fn block(
    this: Arg<fid_cq>,
    out: Arg<c_void>,
    count: usize,
    sources: Arg<fi_addr_t>,
    condition: Arg<c_void>,
    timeout: c_int,
) -> Result<isize> {
    let Handle { domain, index } = This::of(this);
    require!(
        count == 0 || !out.raw().is_null(),
        libc::EINVAL,
        "fi_cq_sread needs a buffer"
    );
    let (can_wait, by_threshold, signals) = domain.with(|state| {
        Ok((
            state.cqs[*index].can_wait,
            state.cqs[*index].threshold_waits,
            state.cqs[*index].signals,
        ))
    })?;
    require!(
        can_wait,
        libc::ENOSYS,
        "the completion queue was opened with FI_WAIT_NONE"
    );
    // fi_cq(3) has the pointer itself carry the threshold.
    let threshold = if by_threshold {
        condition.raw().addr().clamp(1, count.max(1))
    } else {
        1
    };
    let taken = domain.wait(
        timeout,
        |state| &state.cqs[*index].nodes,
        |state| {
            let cq = &mut state.cqs[*index];
            let ready = cq.entries.len() >= threshold
                || !cq.failures.is_empty()
                || std::mem::take(&mut cq.signalled)
                || cq.signals != signals;
            ready.then(|| take(cq, out, count, sources))
        },
    )?;
    match taken {
        Waited::Ready(taken) => taken,
        Waited::TimedOut | Waited::Interrupted => {
            domain.with(|state| take(&mut state.cqs[*index], out, count, sources))
        }
    }
}

pub fn has_news(state: &mut State, index: usize) -> bool {
    state.poll_cq(index);
    !state.cqs[index].entries.is_empty()
}

pub fn may_block(fid: Arg<fid>) -> Option<Result<bool>> {
    Some(of(fid)?.with(|state, index| {
        require!(
            state.cqs[index].can_wait,
            libc::EINVAL,
            "the completion queue was opened with FI_WAIT_NONE"
        );
        Ok(arm(state, index))
    }))
}

/// Prepares for the caller to block on the descriptor. Returns false if there is something to read first.
pub fn arm(state: &mut State, index: usize) -> bool {
    state.park_all(state.cqs[index].nodes.clone());
    let cq = &mut state.cqs[index];
    cq.waker.arm();
    cq.entries.is_empty() && !std::mem::take(&mut cq.signalled)
}

fn remove(state: &mut State, index: usize) -> Result {
    let cq = &mut state.cqs[index];
    require!(
        cq.binds == 0,
        libc::EBUSY,
        "the completion queue is still bound to an endpoint or in a poll set"
    );
    (cq.closed, cq.waker) = (true, Default::default());
    if cq.nodes.is_empty() {
        state.cqs.remove(index);
    }
    Ok(())
}

/// The text for a `prov_errno`, which is an engine's error or 0.
pub fn describe(code: c_int, out: Arg<c_char>, len: usize) -> *const c_char {
    static TEXTS: OnceLock<Vec<CString>> = OnceLock::new();
    let texts = TEXTS.get_or_init(|| {
        Error::ALL
            .iter()
            .map(|error| c_string(&error.to_string()))
            .collect()
    });
    let at = Error::ALL.iter().position(|error| *error as c_int == code);
    let text = at.map_or(
        c"weft has nothing to add to the error code; FI_LOG_LEVEL=warn shows more",
        |at| &texts[at],
    );
    out.put_text(&text.to_string_lossy(), len);
    if out.raw().is_null() || len == 0 {
        text.as_ptr()
    } else {
        out.raw()
    }
}

entry! {
    /// The size is only a hint: Open MPI asks for 100 and has no limit on what is outstanding.
    pub fn open(domain: *mut fid_domain, attr: *mut fi_cq_attr, out: *mut *mut fid_cq, context: *mut c_void) -> c_int {
        let (set, attr) = (attr.inner(attr.need()?.wait_set), attr.need_mut()?);
        allow_flags(attr.flags, FI_AFFINITY, "fi_cq_open")?;
        let words = *[1, 1, 3, 5, 6].get(attr.format as usize).ok_or_else(|| fault!(libc::EINVAL, "unknown completion format"))?;
        attr.format = attr.format.max(FI_CQ_FORMAT_CONTEXT);
        let (waker, can_wait) = (sets::waker(attr.wait_obj, set)?, attr.wait_obj != FI_WAIT_NONE);
        let cq = Cq { words, can_wait, threshold_waits: attr.wait_cond == FI_CQ_COND_THRESHOLD, waker, ..Cq::default() };
        let handle = domain::add(domain, |state| {
            require!(state.cqs.len() < MAX_OBJECTS, libc::ENOSPC, "a domain has at most {MAX_OBJECTS} completion queues");
            Ok(state.cqs.insert(cq))
        })?;
        sets::join(attr.wait_obj, set, sets::Member::Cq(handle.clone()));
        This::publish(out, fid_cq { fid: header(FI_CLASS_CQ, context, &FID_OPS), ops: table(&OPS) }, handle)
    }

    fn close(this: *mut fid) -> c_int {
        let handle = This::of(this).clone();
        if handle.domain.is_inherited() {
            return Ok(0);
        }
        let signal = handle.with(|state, index| Ok(state.cqs[index].waker.signal.clone()))?;
        sets::leave(signal, &sets::Member::Cq(handle), || Handle::close::<fid_cq>(this, remove))
    }

    fn control(this: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
        This::of(this).with(|state, index| sets::control(state.cqs[index].waker.bell(), command, argument))
    }

    fn read(this: *mut fid_cq, out: *mut c_void, count: usize) -> isize {
        let Handle { domain, index } = This::of(this);
        let mut yields = false;
        let taken = domain.attempt(#[inline(always)] |state| {
            out.get()?;
            let Some(node) = state.start_read(*index)? else {
                yields = state.should_yield();
                return Some(-libc::EAGAIN as isize);
            };
            Some(finish_read(state, *index, node, out, count))
        });
        yields.then(std::thread::yield_now);
        taken.map_or_else(|| poll(this, out, count, this.inner(std::ptr::null())), Ok)
    }

    fn read_from(this: *mut fid_cq, out: *mut c_void, count: usize, sources: *mut fi_addr_t) -> isize {
        poll(this, out, count, sources)
    }

    fn wait(this: *mut fid_cq, out: *mut c_void, count: usize, condition: *const c_void, timeout: c_int) -> isize {
        block(this, out, count, this.inner(std::ptr::null()), condition, timeout)
    }

    fn wait_from(this: *mut fid_cq, out: *mut c_void, count: usize, sources: *mut fi_addr_t, condition: *const c_void, timeout: c_int) -> isize {
        block(this, out, count, sources, condition, timeout)
    }

    fn read_error(this: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
        let (traits, given) = (&This::of(this).domain.traits, *out.need()?);
        This::of(this).with(|state, index| {
            let cq = &mut state.cqs[index];
            let at = cq.entries.iter().position(|entry| entry.failed);
            let (entry, failure) = at.and_then(|at| cq.entries.remove(at)).zip(cq.failures.pop_front()).ok_or(Errno(libc::EAGAIN))?;
            cq.err_data = failure.stranger.map(|name| traits.format.encode(&name)).unwrap_or_default();
            let (err_data, err_data_size) = match (given.err_data_size, cq.err_data.len()) {
                (0, 0) => (std::ptr::null_mut(), 0),
                (0, len) => (cq.err_data.as_mut_ptr().cast(), len),
                (room, _) => (given.err_data, out.inner(given.err_data).put_bytes(&cq.err_data, room)),
            };
            let [context, flags, len, buf, data, tag] = entry.words;
            let (op_context, len, buf, prov_errno) = (context as _, len as usize, buf as _, failure.cause.map_or(0, |cause| cause as i32));
            let (olen, err) = (failure.overflow, failure.code);
            out.put(0, fi_cq_err_entry { op_context, flags, len, buf, data, tag, olen, err, prov_errno, err_data, err_data_size });
            // `src_addr` follows the fields that 1.17 had.
            if traits.fabric.api_version >= version(1, 20) {
                out.cast().put(size_of::<fi_cq_err_entry>() / 8, entry.source);
            }
            Ok(1)
        })
    }

    /// This is called while another thread waits, whatever the threading model.
    fn signal(this: *mut fid_cq) -> c_int {
        let Handle { domain, index } = This::of(this);
        domain.interrupt(|state| {
            let cq = &mut state.cqs[*index];
            (cq.signalled, cq.signals, cq.waker.armed) = (true, cq.signals + 1, true);
            cq.waker.wake();
            state.wake_sleepers();
            Ok(0)
        })
    }

    fn strerror(_this: *mut fid_cq, code: c_int, _data: *const c_void, out: *mut c_char, len: usize) -> *const c_char {
        Ok(describe(code, out, len))
    }
}
