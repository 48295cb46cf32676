//! Wait objects, wait sets and poll sets, as fi_poll(3) describes.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Weak};

use libfabric_sys::*;
use parking_lot::Mutex;
use weft_os::{Bell, Wake};

use crate::core::{State, Waker, deadline_in};
use crate::error::{Errno, Result};
use crate::fabric::{self, Origin};
use crate::ffi::{Arg, Handle, Object, allow_flags, entry, fid_ops, header, table};
use crate::{cntr, cq, domain, eq};

#[derive(Clone)]
pub enum Member {
    Cq(Handle),
    Cntr(Handle),
    Eq(Weak<eq::Queue>),
}

impl PartialEq for Member {
    fn eq(&self, other: &Member) -> bool {
        match (self, other) {
            (Member::Cq(a), Member::Cq(b)) | (Member::Cntr(a), Member::Cntr(b)) => {
                Arc::ptr_eq(&a.domain, &b.domain) && a.index == b.index
            }
            (Member::Eq(a), Member::Eq(b)) => a.ptr_eq(b),
            _ => false,
        }
    }
}

/// A descriptor, and the objects that share it if it is a wait set's.
pub struct Signal {
    pub bell: Bell,
    /// Taken before any domain's lock.
    members: Mutex<Vec<Member>>,
    is_set: bool,
}

impl Signal {
    fn new(is_set: bool) -> Result<Arc<Signal>> {
        Ok(Arc::new(Signal {
            bell: Bell::new()?,
            members: Mutex::default(),
            is_set,
        }))
    }

    /// Arms every member of a set, and returns whether none has news.
    fn arm(&self) -> Result<bool> {
        self.bell.clear();
        let quiet = |member: &Member| match member {
            Member::Cq(handle) => handle
                .domain
                .interrupt(|state| Ok(cq::arm(state, handle.index))),
            Member::Cntr(handle) => handle
                .domain
                .interrupt(|state| Ok(cntr::arm(state, handle.index))),
            Member::Eq(queue) => Ok(queue.upgrade().is_none_or(|queue| queue.arm())),
        };
        self.members
            .lock()
            .iter()
            .try_fold(true, |all, member| Ok(quiet(member)? && all))
    }
}

impl Waker {
    /// The object's own descriptor.
    pub fn bell(&self) -> Option<&Bell> {
        self.signal
            .as_ref()
            .filter(|signal| !signal.is_set)
            .map(|signal| &signal.bell)
    }

    /// Makes the descriptor unreadable until the next event. A set clears its own, once for all members.
    pub fn arm(&mut self) {
        self.bell().map(Bell::clear);
        self.armed = true;
    }
}

type WaitSet = Object<fid_wait, (Arc<Signal>, Origin)>;

/// The waker for an object that is opened with these attributes.
pub fn waker(kind: fi_wait_obj, set: Arg<fid_wait>) -> Result<Waker> {
    let signal = match kind {
        FI_WAIT_NONE | FI_WAIT_YIELD => None,
        FI_WAIT_UNSPEC | FI_WAIT_FD => Some(Signal::new(false)?),
        FI_WAIT_SET => Some(
            WaitSet::checked(set, &WAIT_FID_OPS)
                .ok_or_else(|| fault!(libc::EINVAL, "wait_set is not one of weft's"))?
                .0
                .clone(),
        ),
        _ => {
            return Err(fault!(
                libc::ENOSYS,
                "weft's wait objects are descriptors; ask for FI_WAIT_FD or FI_WAIT_UNSPEC"
            ));
        }
    };
    Ok(Waker {
        armed: signal.is_some(),
        signal,
    })
}

pub fn join(kind: fi_wait_obj, set: Arg<fid_wait>, member: Member) {
    if kind == FI_WAIT_SET {
        WaitSet::of(set).0.members.lock().push(member);
    }
}

/// Closes an object by `close`, and takes it out of its wait set. A thread that waits there sees both or neither.
pub fn leave(
    signal: Option<Arc<Signal>>,
    member: &Member,
    close: impl FnOnce() -> Result<c_int>,
) -> Result<c_int> {
    let mut members = signal.as_ref().map(|signal| signal.members.lock());
    close()?;
    if let Some(members) = &mut members {
        members.retain(|other| other != member);
    }
    Ok(0)
}

/// Answers the two commands that ask for a wait object.
pub fn control(bell: Option<&Bell>, command: c_int, argument: Arg<c_void>) -> Result<c_int> {
    match (command as u32, bell) {
        (FI_GETWAIT, Some(bell)) => argument.cast().put(0, bell.as_fd().as_raw_fd()),
        (FI_GETWAIT, None) => {
            return Err(fault!(
                libc::ENODATA,
                "the object has no descriptor; open it with FI_WAIT_FD"
            ));
        }
        (FI_GETWAITOBJ, _) => argument.cast().put(
            0,
            if bell.is_some() {
                FI_WAIT_FD
            } else {
                FI_WAIT_NONE
            },
        ),
        _ => return Err(Errno(libc::ENOSYS)),
    }
    Ok(0)
}

pub fn may_block(fid: Arg<fid>) -> Option<Result<bool>> {
    Some(armable(WaitSet::checked(fid, &WAIT_FID_OPS)?).and_then(Signal::arm))
}

fn armable((signal, origin): &(Arc<Signal>, Origin)) -> Result<&Signal> {
    origin.check_owner().map(|()| &**signal)
}

/// Each member comes with its context.
type PollSet = Object<fid_poll, (Handle, Mutex<Vec<(Member, usize)>>)>;

fn poll_member(set: &Handle, fid: Arg<fid>) -> Result<Member> {
    match (cq::of(fid), cntr::of(fid)) {
        (Some(cq), _) => set.sibling(cq).map(|_| Member::Cq(cq.clone())),
        (_, Some(cntr)) => set.sibling(cntr).map(|_| Member::Cntr(cntr.clone())),
        _ => Err(fault!(
            libc::EINVAL,
            "a poll set takes completion queues and counters"
        )),
    }
}

fn binds<'a>(state: &'a mut State, member: &Member) -> &'a mut usize {
    match member {
        Member::Cq(handle) => &mut state.cqs[handle.index].binds,
        Member::Cntr(handle) => &mut state.cntrs[handle.index].binds,
        Member::Eq(_) => &mut state.others,
    }
}

static WAIT_FID_OPS: fi_ops = fi_ops {
    control: Some(control_wait_set),
    ..fid_ops(close_wait_set)
};
static WAIT_OPS: fi_ops_wait = fi_ops_wait {
    size: size_of::<fi_ops_wait>(),
    wait: Some(wait),
};
static POLL_FID_OPS: fi_ops = fid_ops(close_poll_set);
static POLL_OPS: fi_ops_poll = fi_ops_poll {
    size: size_of::<fi_ops_poll>(),
    poll: Some(poll),
    poll_add: Some(add),
    poll_del: Some(delete),
};

entry! {
    pub fn open_wait_set(fabric: *mut fid_fabric, attr: *mut fi_wait_attr, out: *mut *mut fid_wait) -> c_int {
        allow_flags(attr.need()?.flags, 0, "fi_wait_open")?;
        require!([FI_WAIT_UNSPEC, FI_WAIT_FD].contains(&attr.need()?.wait_obj), libc::ENOSYS, "a wait set needs FI_WAIT_FD or FI_WAIT_UNSPEC");
        let fid = fid_wait { fid: header(FI_CLASS_WAIT, attr.inner(std::ptr::null()), &WAIT_FID_OPS), ops: table(&WAIT_OPS) };
        WaitSet::publish(out, fid, (Signal::new(true)?, Origin::new(fabric::of(fabric))))
    }

    fn close_wait_set(this: *mut fid) -> c_int {
        if WaitSet::of(this).1.is_inherited() {
            return Ok(0);
        }
        require!(WaitSet::of(this).0.members.lock().is_empty(), libc::EBUSY, "the wait set still has members");
        WaitSet::free(this)
    }

    fn control_wait_set(this: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
        control(Some(&WaitSet::of(this).0.bell), command, argument)
    }

    fn wait(this: *mut fid_wait, timeout: c_int) -> c_int {
        let signal = armable(WaitSet::of(this))?;
        let deadline = deadline_in(timeout);
        while signal.arm()? {
            let left = deadline.checked_sub(weft_os::now()).ok_or(Errno(libc::ETIMEDOUT))?;
            if weft_os::wait_readable(signal.bell.as_fd(), left) == Wake::Signal {
                return Err(Errno(libc::EINTR));
            }
        }
        Ok(0)
    }

    pub fn open_poll_set(domain: *mut fid_domain, attr: *mut fi_poll_attr, out: *mut *mut fid_poll) -> c_int {
        allow_flags(attr.get().map_or(0, |attr| attr.flags), 0, "fi_poll_open")?;
        let handle = domain::add(domain, |state| Ok(state.others += 1).map(|()| 0))?;
        let fid = fid_poll { fid: header(FI_CLASS_POLL, attr.inner(std::ptr::null()), &POLL_FID_OPS), ops: table(&POLL_OPS) };
        PollSet::publish(out, fid, (handle, Mutex::default()))
    }

    fn close_poll_set(this: *mut fid) -> c_int {
        let (handle, members) = PollSet::of(this);
        if handle.domain.is_inherited() {
            return Ok(0);
        }
        require!(members.lock().is_empty(), libc::EBUSY, "the poll set still has members");
        handle.with(|state, _| Ok(state.others -= 1))?;
        PollSet::free(this)
    }

    fn add(this: *mut fid_poll, fid: *mut fid, flags: u64) -> c_int {
        allow_flags(flags, 0, "fi_poll_add")?;
        let (handle, members) = PollSet::of(this);
        let (member, mut members) = (poll_member(handle, fid)?, members.lock());
        if !members.iter().any(|(other, _)| *other == member) {
            handle.with(|state, _| Ok(*binds(state, &member) += 1))?;
            members.push((member, fid.need()?.context as usize));
        }
        Ok(0)
    }

    fn delete(this: *mut fid_poll, fid: *mut fid, _flags: u64) -> c_int {
        let (handle, members) = PollSet::of(this);
        let member = poll_member(handle, fid)?;
        require!(members.lock().extract_if(.., |(other, _)| *other == member).count() > 0, libc::ENOENT, "the object is not in the poll set");
        handle.with(|state, _| Ok(*binds(state, &member) -= 1)).map(|()| 0)
    }

    fn poll(this: *mut fid_poll, contexts: *mut *mut c_void, count: c_int) -> c_int {
        let (handle, members) = PollSet::of(this);
        let mut members = members.lock();
        // So that a short array does not always miss the same members.
        let turn = members.len().min(1);
        members.rotate_left(turn);
        handle.with(|state, _| {
            let ready = members.iter().filter(|(member, _)| match member {
                Member::Cq(cq) => cq::has_news(state, cq.index),
                Member::Cntr(cntr) => cntr::has_news(state, cntr.index),
                Member::Eq(_) => false,
            });
            Ok(ready.take(count.max(0) as usize).enumerate().map(|(at, (_, context))| contexts.put(at, *context as _)).count() as c_int)
        })
    }
}
