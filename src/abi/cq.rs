//! The calls of fi_cq(3).

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use libfabric_sys::*;
use weft_rdm::Error;

use super::entry::entry;
use super::library::c_string;
use super::memory::{self, Out};
use super::object::{Closing, DomainFid, Fid, Kind, NO_CALLS, Object, table};
use super::wait::{self, Output};
use crate::domain::{CqHandle, OutputHandle};
use crate::error::{Errno, Result, allow_flags};
use crate::objects::{Context, Entry, EntryArray};

pub struct Inner {
    pub cq: CqHandle,
    output: Output,
    format: fi_cq_format,
    wait_cond: fi_cq_wait_cond,
}

impl AsRef<Output> for Inner {
    fn as_ref(&self) -> &Output {
        &self.output
    }
}

type CqFid = Object<fid_cq, Inner>;

// SAFETY: each function is the call that its slot names.
pub static KIND: Kind<CqFid> = unsafe {
    Kind::new(fi_ops {
        close: entry(close),
        control: entry(wait::control_output::<fid_cq, Inner>),
        ..NO_CALLS
    })
};
// SAFETY: each function is the call that its slot names.
static OPS: fi_ops_cq = unsafe {
    fi_ops_cq {
        size: size_of::<fi_ops_cq>(),
        read: entry(read),
        readfrom: entry(read_from),
        readerr: entry(read_error),
        sread: entry(wait),
        sreadfrom: entry(wait_from),
        signal: entry(signal),
        strerror: entry(strerror),
    }
};

// SAFETY: the function is the call that its slot names.
static CLOSED_OPS: fi_ops_cq = unsafe {
    fi_ops_cq {
        size: size_of::<fi_ops_cq>(),
        read: entry(read_closed),
        ..std::mem::zeroed()
    }
};

fn read_closed(_: *mut fid_cq, _: *mut c_void, _: usize) -> Result<usize> {
    Err(Errno::AGAIN)
}

/// Open MPI 4 and 5 close a context's queue with its communicator, and go on reading it. So a queue that closes before
/// a scalable endpoint of its domain reads as empty from then on.
fn close(this: Closing<CqFid>) -> Result {
    if !this
        .cq
        .handle
        .with(|state, _| Ok(state.endpoints.has_scalable()))
        .unwrap_or(false)
    {
        return wait::close_output(this);
    }
    this.output.close()?;
    this.leave_shell(|cq| {
        cq.ops = table(&CLOSED_OPS);
        cq.fid.ops = table(&NO_CALLS);
    })
}

/// The caller's arrays of entries and of sources.
struct Array<'a> {
    cq: &'a Inner,
    entries: *mut c_void,
    sources: *mut fi_addr_t,
    capacity: usize,
    filled: usize,
}

impl Array<'_> {
    /// # Safety
    /// Each pointer must be null or have room for `capacity` elements.
    #[inline(always)]
    unsafe fn new(
        cq: &Inner,
        entries: *mut c_void,
        sources: *mut fi_addr_t,
        capacity: usize,
    ) -> Result<Array<'_>> {
        #[cold]
        fn check_empty(capacity: usize) -> Result {
            require!(capacity == 0, EINVAL, "fi_cq_read needs a buffer");
            Ok(())
        }
        if entries.is_null() {
            check_empty(capacity)?;
        }
        Ok(Array {
            entries,
            sources,
            cq,
            capacity,
            filled: 0,
        })
    }
}

impl EntryArray for Array<'_> {
    fn filled(&self) -> usize {
        self.filled
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline(always)]
    fn push(&mut self, entry: &Entry) -> bool {
        /// Each format is a prefix of the tagged one.
        unsafe fn put<const N: usize>(entries: *mut c_void, at: usize, words: [u64; 6]) {
            let prefix: [u64; N] = std::array::from_fn(|index| words[index]);
            // SAFETY: see below.
            unsafe { entries.cast::<[u64; N]>().add(at).write_unaligned(prefix) }
        }
        let (at, e) = (self.filled, entry);
        if at == self.capacity {
            return false;
        }
        let words = [e.context, e.flags, e.len, e.buffer, e.data, e.tag];
        // SAFETY: `at` is below the capacity that `new` was promised.
        unsafe {
            match self.cq.format {
                FI_CQ_FORMAT_TAGGED.. => put::<6>(self.entries, at, words),
                FI_CQ_FORMAT_DATA => put::<5>(self.entries, at, words),
                FI_CQ_FORMAT_MSG => put::<3>(self.entries, at, words),
                _ => put::<1>(self.entries, at, words),
            }
            memory::put(self.sources, at, entry.source);
        }
        self.filled = at + 1;
        true
    }
}

/// The size is only a hint: Open MPI asks for 100 and has no limit on what is outstanding.
pub fn open(
    domain: &DomainFid,
    attr: &mut fi_cq_attr,
    out: Out<*mut fid_cq>,
    context: Context,
) -> Result {
    allow_flags(attr.flags, FI_AFFINITY, "fi_cq_open")?;
    require!(
        attr.format <= FI_CQ_FORMAT_TAGGED,
        EINVAL,
        "unknown completion format"
    );
    attr.format = attr.format.max(FI_CQ_FORMAT_CONTEXT);
    // SAFETY: the caller's promise.
    let (waker, membership) = unsafe { wait::choose(attr.wait_obj, attr.wait_set) }?;
    let cq = CqHandle::open(domain, waker)?;
    let cq = Inner {
        output: Output::new(OutputHandle::Cq(cq.clone()), membership),
        cq,
        format: attr.format,
        wait_cond: attr.wait_cond,
    };
    let ops = table(&OPS);
    let wrap = |fid| fid_cq { fid, ops };
    KIND.create(FI_CLASS_CQ, context, cq, wrap).publish(out)
}

fn read(this: &CqFid, entries: *mut c_void, count: usize) -> Result<usize> {
    read_from(this, entries, count, null_mut())
}

#[inline(always)]
fn read_from(
    this: &CqFid,
    entries: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> Result<usize> {
    // SAFETY: the caller's promise.
    let array = unsafe { Array::new(this, entries, sources, count) }?;
    this.cq.read(array)
}

fn wait(
    this: &CqFid,
    entries: *mut c_void,
    count: usize,
    condition: *const c_void,
    timeout: c_int,
) -> Result<usize> {
    wait_from(this, entries, count, null_mut(), condition, timeout)
}

fn wait_from(
    this: &CqFid,
    entries: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    condition: *const c_void,
    timeout: c_int,
) -> Result<usize> {
    // SAFETY: the caller's promise.
    let array = unsafe { Array::new(this, entries, sources, count) }?;
    require!(
        this.cq.object.waker.can_wait(),
        ENOSYS,
        "the completion queue was opened with FI_WAIT_NONE"
    );
    let threshold = match this.wait_cond {
        // fi_cq(3) has the pointer itself carry the threshold.
        FI_CQ_COND_THRESHOLD => condition.addr().clamp(1, count.max(1)),
        _ => 1,
    };
    this.cq.wait(array, threshold, timeout)
}

fn read_error(this: &CqFid, out: *mut fi_cq_err_entry, _flags: u64) -> Result<usize> {
    let config = this.cq.handle.domain.config();
    let len = match config.fabric.is_before_1_5() {
        true => std::mem::offset_of!(fi_cq_err_entry, err_data_size),
        false => size_of::<fi_cq_err_entry>(),
    };
    // SAFETY: the caller's promise.
    let given = unsafe { memory::start_of(out, len) }?;
    let (entry, failure) = this.cq.read_failure()?;
    let stranger = failure.stranger.map(|name| config.format.encode(&name));
    let mut kept = this.cq.object.keep_err_data(stranger.unwrap_or_default());
    let (err_data, err_data_size) = match given.err_data_size {
        0 if kept.is_empty() => (null_mut(), 0),
        0 => (kept.as_mut_ptr().cast(), kept.len()),
        // SAFETY: the caller's promise.
        room => (given.err_data, unsafe {
            memory::put_bytes(given.err_data, room, &kept)
        }),
    };
    let error = fi_cq_err_entry {
        op_context: entry.context as _,
        flags: entry.flags,
        len: entry.len as usize,
        buf: entry.buffer as _,
        data: entry.data,
        tag: entry.tag,
        olen: failure.overflow,
        err: failure.code.code(),
        prov_errno: failure.cause.map_or(0, |cause| cause as c_int),
        err_data,
        err_data_size,
    };
    // SAFETY: the caller's promise. From 1.20 on, `src_addr` follows the fields that 1.17 had.
    unsafe {
        memory::put_start(out, len, error);
        if config.fabric.api_version >= version(1, 20) {
            memory::put(out.add(1).cast(), 0, entry.source);
        }
    }
    Ok(1)
}

/// This is called while another thread waits, whatever the threading model.
fn signal(this: &CqFid) -> Result {
    this.cq.handle.domain.check_origin()?;
    Ok(this.cq.object.signal())
}

/// The text for a `prov_errno`, which is an engine's error or 0. Event queues use it too.
pub fn strerror(
    _: Fid,
    code: c_int,
    _data: *const c_void,
    out: *mut c_char,
    len: usize,
) -> Result<*const c_char> {
    const NO_CAUSE: &std::ffi::CStr =
        c"weft has nothing to add to the error code; FI_LOG_LEVEL=warn shows more";
    static TEXTS: OnceLock<[CString; Error::ALL.len()]> = OnceLock::new();
    let texts = TEXTS.get_or_init(|| Error::ALL.map(|error| c_string(&error.to_string())));
    let at = Error::ALL.iter().position(|error| *error as c_int == code);
    let text = at.map_or(NO_CAUSE, |at| &texts[at]);
    if out.is_null() || len == 0 {
        return Ok(text.as_ptr());
    }
    // SAFETY: the caller's promise.
    unsafe { memory::put_text(out, len, text.to_bytes()) };
    Ok(out)
}
