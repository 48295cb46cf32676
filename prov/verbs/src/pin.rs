//! Finding the registration for a transfer: that of its region, one that this endpoint has had from the cache, or
//! else by a chore. The first takes no system call, and the first two take no lock.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use verbs_sys::*;
use weft_transport::{Access, Backing, Chore, Extent, RemoteAccess, RemoteBuffer, Span};

use crate::devices::Devices;
use crate::fork::Protection;
use crate::mr::{REGION, Registration};
use crate::mr_cache::{Found, Recent, User};
use crate::pages::range_of;

const REMOTE_WRITE: u32 = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

/// One transfer's hold on a registration.
pub struct Pin {
    addr: u64,
    state: State,
}

enum State {
    Wanted(Arc<OnceLock<Option<Found>>>),
    Ready(Arc<Registration>),
}

impl Pin {
    pub(crate) fn registration(&self) -> Option<&Registration> {
        match &self.state {
            State::Wanted(_) => None,
            State::Ready(registration) => Some(registration),
        }
    }
}

/// What an [`Extent`] keeps: its registration and the access of that, unless it could not be pinned.
struct Whole(Option<(Arc<Registration>, u32)>);

impl Whole {
    fn allowing(kept: &dyn std::any::Any, access: u32) -> Option<Arc<Registration>> {
        let (registration, allowed) = kept.downcast_ref::<Whole>()?.0.as_ref()?;
        (allowed & access == access).then(|| registration.clone())
    }
}

/// Whether a registration may outlast its transfer.
#[derive(Clone, Copy, PartialEq)]
enum Reuse {
    Allowed,
    /// A peer may write through it, or must lose access to it at once.
    Never,
}

pub struct Pinner {
    devices: &'static Devices,
    recent: Recent,
    _user: User,
}

impl Pinner {
    pub fn new(devices: &'static Devices) -> Pinner {
        Pinner {
            devices,
            recent: Recent::default(),
            _user: devices.mr_cache().add_user(),
        }
    }

    fn flags(&self, access: Access) -> (u32, Reuse) {
        match access {
            Access::Rendezvous => (IBV_ACCESS_REMOTE_READ, Reuse::Allowed),
            Access::Source => (0, Reuse::Allowed),
            // iWARP places a read's data like a remote write.
            Access::Sink if self.devices.is_iwarp() => (REMOTE_WRITE, Reuse::Never),
            Access::Sink => (IBV_ACCESS_LOCAL_WRITE, Reuse::Allowed),
            // For reading alone, the kernel would pin even pages that the program may not read.
            Access::Unchecked(allowed) => {
                let (flags, reuse) = self.flags(Access::Region(allowed));
                (flags | IBV_ACCESS_LOCAL_WRITE, reuse)
            }
            Access::Region(allowed) => {
                let when = |wanted, flags| if allowed.contains(wanted) { flags } else { 0 };
                let read = when(RemoteAccess::READ, IBV_ACCESS_REMOTE_READ);
                (
                    REGION | read | when(RemoteAccess::WRITE, REMOTE_WRITE),
                    Reuse::Never,
                )
            }
        }
    }

    /// # Safety
    /// The memory must outlive the result.
    pub unsafe fn begin(
        &mut self,
        memory: Span,
        access: Access,
        extent: Option<&Arc<Extent>>,
        chores: &mut Vec<Chore>,
    ) -> Pin {
        let ((access, reuse), range) = (self.flags(access), range_of(memory));
        let whole = extent.map(|extent| extent.registration.get());
        let known = match whole {
            _ if reuse == Reuse::Never => None,
            Some(None) => None,
            Some(Some(kept)) if extent.is_some_and(|extent| is_device(extent)) => {
                Whole::allowing(&**kept, access)
            }
            Some(Some(kept)) => {
                Whole::allowing(&**kept, access).or_else(|| self.recent.find(&range, access))
            }
            None => self.recent.find(&range, access),
        };
        let state = known.map(State::Ready).unwrap_or_else(|| {
            let (found, devices, extent) =
                (Arc::<OnceLock<_>>::default(), self.devices, extent.cloned());
            let wanted = Arc::downgrade(&found);
            chores.push(Box::new(move || {
                if let Some(found) = wanted.upgrade() {
                    // SAFETY: its keys are used only through the pin, which the memory outlives.
                    _ = found.set(unsafe { find(devices, &range, access, reuse, extent) });
                }
            }));
            State::Wanted(found)
        });
        let addr = memory.addr();
        Pin { addr, state }
    }

    pub fn poll(&mut self, pin: &mut Pin) -> Poll<Option<RemoteBuffer>> {
        if let State::Wanted(found) = &pin.state {
            match found.get() {
                None => return Poll::Pending,
                Some(None) => return Poll::Ready(None),
                Some(Some(found)) => pin.state = State::Ready(self.recent.accept(found)),
            }
        }
        Poll::Ready(
            pin.registration()
                .map(|registration| registration.remote_buffer(pin.addr)),
        )
    }
}

fn is_device(extent: &Extent) -> bool {
    matches!(extent.backing, Backing::Device(_))
}

/// The registration of all of a device's extent, which is tried only once.
pub fn whole_device(devices: &Devices, extent: &Extent) -> Option<Arc<Registration>> {
    let access = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_LOCAL_WRITE;
    let kept = extent.registration.get_or_init(|| {
        let made = devices
            .registrar()
            .register_device(extent, &range_of(extent.memory), access);
        Box::new(Whole(made.map(|made| (made.into(), access))))
    });
    Whole::allowing(&**kept, access)
}

/// # Safety
/// No key of the result may be used for memory that has been freed.
unsafe fn find(
    devices: &Devices,
    range: &Range<u64>,
    access: u32,
    reuse: Reuse,
    extent: Option<Arc<Extent>>,
) -> Option<Found> {
    if let Some(extent) = extent.as_deref().filter(|extent| is_device(extent)) {
        let found = match reuse {
            Reuse::Allowed => whole_device(devices, extent),
            Reuse::Never => devices
                .registrar()
                .register_device(extent, range, access)
                .map(Arc::new),
        };
        return found.map(Found::Uncached);
    }
    let cache = devices.mr_cache();
    // SAFETY: the caller's promise. An extent's registration is found only by transfers inside its open region.
    unsafe {
        if reuse == Reuse::Never {
            return cache.bypass(range, access).map(Found::Uncached);
        }
        let pin_whole = |extent: &Extent| {
            // Where a fork would harm the child or the registration, pages are pinned for no longer than they must be.
            let may_stay = matches!(
                Protection::of(devices.rails()[0].api),
                Protection::Off | Protection::Needless
            );
            let choices = [
                IBV_ACCESS_REMOTE_READ | IBV_ACCESS_LOCAL_WRITE,
                IBV_ACCESS_REMOTE_READ,
            ];
            let register = |access| Some((cache.bypass(&range_of(extent.memory), access)?, access));
            Whole(choices.into_iter().filter(|_| may_stay).find_map(register))
        };
        let whole = extent.and_then(|extent| {
            let kept = extent
                .registration
                .get_or_init(|| Box::new(pin_whole(&extent)));
            Whole::allowing(&**kept, access)
        });
        whole
            .map(Found::Uncached)
            .or_else(|| cache.get(range, access))
    }
}
