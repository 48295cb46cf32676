//! Event queues, as fi_eq(3) describes. weft's only events are the ends of collective joins.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use libfabric_sys::*;
use parking_lot::{Mutex, MutexGuard};
use weft_os::{Wake, futex};

use crate::core::{Waker, deadline_in};
use crate::error::{Errno, Result};
use crate::fabric::{self, Origin};
use crate::ffi::{Arg, Object, allow_flags, entry, fid_ops, header, table};
use crate::{cq, sets};

type This = Object<fid_eq, Arc<Queue>>;

#[derive(Default)]
struct Contents {
    events: VecDeque<(u32, Vec<u8>)>,
    /// The object, the context and the cause.
    failures: VecDeque<(u64, u64, weft_rdm::Error)>,
    waker: Waker,
}

/// Whatever is bound to it holds a clone.
pub struct Queue {
    contents: Mutex<Contents>,
    /// A futex that changes with the contents.
    news: AtomicU32,
    can_wait: bool,
    writable: bool,
    origin: Origin,
}

impl Queue {
    /// For the application's calls.
    fn lock(&self) -> Result<MutexGuard<'_, Contents>> {
        self.origin.check_owner().map(|()| self.contents.lock())
    }

    fn update(&self, change: impl FnOnce(&mut Contents)) {
        let mut contents = self.contents.lock();
        change(&mut contents);
        contents.waker.wake();
        futex::wake_all(&self.news);
    }

    /// Reports that the group at address `fid` has been joined, or why not.
    pub fn report_join(&self, fid: u64, context: u64, error: Option<weft_rdm::Error>) {
        self.update(|contents| match error {
            None => contents.events.push_back((
                FI_JOIN_COMPLETE,
                [fid, context, 0].map(u64::to_ne_bytes).concat(),
            )),
            Some(error) => contents.failures.push_back((fid, context, error)),
        });
    }

    /// Arms the descriptor, and returns whether the queue is empty.
    pub fn arm(&self) -> bool {
        let mut contents = self.contents.lock();
        contents.waker.arm();
        contents.is_empty()
    }
}

impl Contents {
    fn is_empty(&self) -> bool {
        self.events.is_empty() && self.failures.is_empty()
    }

    fn take(
        &mut self,
        event: Arg<u32>,
        out: Arg<c_void>,
        room: usize,
        flags: u64,
    ) -> Result<isize> {
        if !self.failures.is_empty() {
            return Err(Errno(FI_EAVAIL));
        }
        let (kind, bytes) = self.events.front().ok_or(Errno(libc::EAGAIN))?;
        let len = bytes.len();
        require!(
            len <= room,
            FI_ETOOSMALL,
            "the event has {len} bytes, and the buffer {room}"
        );
        event.put(0, *kind);
        out.put_bytes(bytes, room);
        if flags & FI_PEEK == 0 {
            self.events.pop_front();
        }
        Ok(len as isize)
    }
}

pub fn of<P>(other: Arg<P>) -> Option<Arc<Queue>> {
    This::checked(other, &FID_OPS).cloned()
}

pub fn may_block(fid: Arg<fid>) -> Option<Result<bool>> {
    let queue = of(fid)?;
    Some(queue.origin.check_owner().map(|()| queue.arm()))
}

static FID_OPS: fi_ops = fi_ops {
    control: Some(control),
    ..fid_ops(close)
};
static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: Some(read),
    readerr: Some(read_error),
    write: Some(write),
    sread: Some(wait),
    strerror: Some(strerror),
};

entry! {
    pub fn open(fabric: *mut fid_fabric, attr: *mut fi_eq_attr, out: *mut *mut fid_eq, context: *mut c_void) -> c_int {
        let (set, attr) = (attr.inner(attr.need()?.wait_set), attr.need()?);
        allow_flags(attr.flags, FI_WRITE | FI_AFFINITY, "fi_eq_open")?;
        let contents = Mutex::new(Contents { waker: sets::waker(attr.wait_obj, set)?, ..Contents::default() });
        let (can_wait, writable) = (attr.wait_obj != FI_WAIT_NONE, attr.flags & FI_WRITE != 0);
        let queue = Arc::new(Queue { contents, news: 0.into(), can_wait, writable, origin: Origin::new(fabric::of(fabric)) });
        sets::join(attr.wait_obj, set, sets::Member::Eq(Arc::downgrade(&queue)));
        This::publish(out, fid_eq { fid: header(FI_CLASS_EQ, context, &FID_OPS), ops: table(&OPS) }, queue)
    }

    fn close(this: *mut fid) -> c_int {
        let queue = This::of(this);
        if queue.origin.is_inherited() {
            return Ok(0);
        }
        let signal = queue.contents.lock().waker.signal.clone();
        // A thread in fi_wait holds a clone only while it has the set's lock.
        sets::leave(signal, &sets::Member::Eq(Arc::downgrade(queue)), || {
            require!(Arc::strong_count(queue) == 1, libc::EBUSY, "the event queue is still bound");
            Ok(0)
        })?;
        This::free(this)
    }

    fn control(this: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
        sets::control(This::of(this).lock()?.waker.bell(), command, argument)
    }

    fn read(this: *mut fid_eq, event: *mut u32, out: *mut c_void, room: usize, flags: u64) -> isize {
        This::of(this).lock()?.take(event, out, room, flags)
    }

    fn wait(this: *mut fid_eq, event: *mut u32, out: *mut c_void, room: usize, timeout: c_int, flags: u64) -> isize {
        let queue = This::of(this);
        require!(queue.can_wait, libc::ENOSYS, "the event queue was opened with FI_WAIT_NONE");
        let (deadline, mut wake) = (deadline_in(timeout), Wake::Other);
        loop {
            let (mut contents, now) = (queue.lock()?, weft_os::now());
            if !contents.is_empty() || now >= deadline || wake == Wake::Signal {
                return contents.take(event, out, room, flags);
            }
            let seen = queue.news.load(SeqCst);
            drop(contents);
            wake = futex::wait(&queue.news, seen, deadline - now);
        }
    }

    fn read_error(this: *mut fid_eq, out: *mut fi_eq_err_entry, _flags: u64) -> isize {
        let out = out.need_mut()?;
        let (fid, context, error) = This::of(this).lock()?.failures.pop_front().ok_or(Errno(libc::EAGAIN))?;
        let (fid, context, err, prov_errno) = (fid as _, context as _, Errno::from(error).0, error as c_int);
        *out = fi_eq_err_entry { fid, context, data: 0, err, prov_errno, err_data: out.err_data, err_data_size: 0 };
        Ok(size_of::<fi_eq_err_entry>() as isize)
    }

    fn write(this: *mut fid_eq, event: u32, bytes: *const c_void, len: usize, _flags: u64) -> isize {
        require!(This::of(this).writable, libc::EINVAL, "the event queue was opened without FI_WRITE");
        This::of(this).origin.check_owner()?;
        let bytes = bytes.buffer(len)?.view().to_vec();
        This::of(this).update(|contents| contents.events.push_back((event, bytes)));
        Ok(len as isize)
    }

    fn strerror(_this: *mut fid_eq, code: c_int, _data: *const c_void, out: *mut c_char, len: usize) -> *const c_char {
        Ok(cq::describe(code, out, len))
    }
}
