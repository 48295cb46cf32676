//! Wait objects and wait sets, as fi_poll(3) describes, and what their users have in common.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Weak};

use libfabric_sys::*;
use parking_lot::Mutex;
use weft_os::{EventFd, Wake};

use super::entry::entry;
use super::memory::{self, Out};
use super::object::{Closing, FabricFid, Fid, Kind, NO_CALLS, Object, table};
use crate::domain::{Caller, OutputHandle};
use crate::error::{Errno, Result, allow_flags};
use crate::objects::{Context, Eq, Fabric, Origin, WaitObject, Waker, deadline_in, now};

pub enum Member {
    Output(OutputHandle),
    Eq(Weak<Eq>),
}

impl Member {
    fn is(&self, other: &Member) -> bool {
        match (self, other) {
            (Member::Output(own), Member::Output(other)) => own.handle() == other.handle(),
            (Member::Eq(own), Member::Eq(other)) => own.ptr_eq(other),
            _ => false,
        }
    }

    /// Returns whether it has no news.
    fn arm(&self) -> Result<bool> {
        match self {
            Member::Output(output) => output.arm(Caller::Other),
            Member::Eq(queue) => queue.upgrade().map_or(Ok(true), |queue| queue.arm()),
        }
    }
}

/// Its lock is taken before any domain's.
type Members = Arc<Mutex<Vec<Member>>>;

pub struct WaitSet {
    fd: Arc<EventFd>,
    members: Members,
    origin: Origin,
    _fabric: Arc<Fabric>,
}

impl WaitSet {
    /// Arms every member, and returns whether none has news.
    pub fn arm(&self) -> Result<bool> {
        self.origin.check()?;
        self.fd.clear();
        let mut quiet = true;
        for member in self.members.lock().iter() {
            quiet &= member.arm()?;
        }
        Ok(quiet)
    }
}

/// The wait set that an object is in, if any.
#[derive(Default)]
pub struct Membership(Option<Members>);

impl Membership {
    pub fn join(&self, member: Member) {
        if let Some(members) = &self.0 {
            members.lock().push(member);
        }
    }

    /// Closes the object by `close`, and takes it out. A thread in `fi_wait` sees both or neither.
    pub fn leave(&self, member: Member, close: impl FnOnce() -> Result) -> Result {
        let members = self.0.as_ref().map(|members| members.lock());
        close()?;
        if let Some(mut members) = members {
            members.retain(|other| !other.is(&member));
        }
        Ok(())
    }
}

/// What an object that is opened with these attributes waits by.
///
/// # Safety
/// Under `FI_WAIT_SET`, `set` must be null or an open object.
pub unsafe fn choose(kind: fi_wait_obj, set: *mut fid_wait) -> Result<(Waker, Membership)> {
    let (object, members) = match kind {
        FI_WAIT_NONE => (WaitObject::None, None),
        FI_WAIT_YIELD => (WaitObject::Yield, None),
        FI_WAIT_UNSPEC | FI_WAIT_FD => (WaitObject::Fd(EventFd::new()?), None),
        FI_WAIT_SET => {
            // SAFETY: as this function asks.
            let set = KIND.find(unsafe { Fid::new(set) });
            let set = set.ok_or_else(|| fault!(EINVAL, "wait_set is not one of weft's"))?;
            (WaitObject::Set(set.fd.clone()), Some(set.members.clone()))
        }
        _ => {
            return Err(fault!(
                ENOSYS,
                "weft's wait objects are descriptors; ask for FI_WAIT_FD or FI_WAIT_UNSPEC"
            ));
        }
    };
    Ok((Waker::new(object), Membership(members)))
}

/// Answers the two commands that ask for a wait object.
///
/// # Safety
/// `out` must be what the command takes.
pub unsafe fn describe(fd: Option<&EventFd>, command: c_int, out: *mut c_void) -> Result {
    let answer = match (command as u32, fd) {
        (FI_GETWAIT, Some(fd)) => fd.as_fd().as_raw_fd(),
        (FI_GETWAIT, None) => {
            return Err(fault!(
                ENODATA,
                "the object has no descriptor; open it with FI_WAIT_FD"
            ));
        }
        (FI_GETWAITOBJ, Some(_)) => FI_WAIT_FD as c_int,
        (FI_GETWAITOBJ, None) => FI_WAIT_NONE as c_int,
        _ => return Err(Errno::new(libc::ENOSYS)),
    };
    // SAFETY: both commands take an `int`.
    unsafe { memory::put(out.cast(), 0, answer) };
    Ok(())
}

/// What the objects of completion queues and counters start with.
pub struct Output {
    handle: OutputHandle,
    membership: Membership,
}

impl Output {
    pub fn new(handle: OutputHandle, membership: Membership) -> Output {
        membership.join(Member::Output(handle.clone()));
        Output { handle, membership }
    }

    pub fn handle(&self) -> &OutputHandle {
        &self.handle
    }
}

impl Output {
    /// Takes it out of its domain and its wait set, unless it is a forked child's copy. Returns whether it was taken.
    pub fn close(&self) -> Result<bool> {
        let Output { handle, membership } = self;
        if handle.handle().domain.is_inherited() {
            return Ok(false);
        }
        let close = || handle.handle().with(|state, id| state.close_output(id));
        membership
            .leave(Member::Output(handle.clone()), close)
            .map(|()| true)
    }
}

pub fn close_output<F, T: AsRef<Output>>(this: Closing<Object<F, T>>) -> Result {
    match this.as_ref().close()? {
        true => this.free(),
        false => Ok(()),
    }
}

pub fn control_output<F, T: AsRef<Output>>(
    this: &Object<F, T>,
    command: c_int,
    out: *mut c_void,
) -> Result {
    let handle = &this.as_ref().handle;
    handle.handle().domain.check_origin()?;
    // SAFETY: the caller's promise.
    unsafe { describe(handle.waker().fd(), command, out) }?;
    match command as u32 {
        FI_GETWAIT => handle.export(),
        _ => Ok(()),
    }
}

type SetFid = Object<fid_wait, WaitSet>;

// SAFETY: each function is the call that its slot names.
pub static KIND: Kind<SetFid> = unsafe {
    Kind::new(fi_ops {
        close: entry(close),
        control: entry(control),
        ..NO_CALLS
    })
};
// SAFETY: each function is the call that its slot names.
static OPS: fi_ops_wait = unsafe {
    fi_ops_wait {
        size: size_of::<fi_ops_wait>(),
        wait: entry(wait),
    }
};

pub fn open(fabric: &FabricFid, attr: &fi_wait_attr, out: Out<*mut fid_wait>) -> Result {
    allow_flags(attr.flags, 0, "fi_wait_open")?;
    require!(
        matches!(attr.wait_obj, FI_WAIT_UNSPEC | FI_WAIT_FD),
        ENOSYS,
        "a wait set needs FI_WAIT_FD or FI_WAIT_UNSPEC"
    );
    let set = WaitSet {
        fd: Arc::new(EventFd::new()?),
        members: Members::default(),
        origin: Origin::here(),
        _fabric: (*fabric).clone(),
    };
    let ops = table(&OPS);
    let wrap = |fid| fid_wait { fid, ops };
    KIND.create(FI_CLASS_WAIT, Context::NONE, set, wrap)
        .publish(out)
}

fn close(this: Closing<SetFid>) -> Result {
    if this.origin.is_inherited() {
        return Ok(());
    }
    require!(
        this.members.lock().is_empty(),
        EBUSY,
        "the wait set still has members"
    );
    this.free()
}

fn control(this: &SetFid, command: c_int, out: *mut c_void) -> Result {
    // SAFETY: the caller's promise.
    unsafe { describe(Some(&this.fd), command, out) }
}

fn wait(this: &SetFid, timeout: c_int) -> Result {
    let deadline = deadline_in(timeout);
    while this.arm()? {
        let time = now();
        if time > deadline {
            return Err(Errno::new(libc::ETIMEDOUT));
        } else if weft_os::wait_readable(this.fd.as_fd(), deadline - time) == Wake::Signal {
            return Err(Errno::new(libc::EINTR));
        }
    }
    Ok(())
}
