//! Wait objects, as fi_poll(3) describes.

use std::sync::Arc;
use std::time::Duration;

use weft_os::EventFd;
use weft_transport::Instant;

pub fn now() -> Instant {
    Instant::from_nanos(weft_os::monotonic_nanos())
}

/// The end of one of libfabric's timeouts, where a negative one means never.
pub fn deadline_in(milliseconds: i32) -> Instant {
    let span = u64::try_from(milliseconds).map(Duration::from_millis);
    span.map_or(Instant::NEVER, |span| now() + span)
}

#[derive(Default)]
pub enum WaitObject {
    #[default]
    None,
    /// Blocking calls work, but there is no descriptor.
    Yield,
    Fd(EventFd),
    /// The descriptor of a wait set.
    Set(Arc<EventFd>),
}

/// Makes a wait object's descriptor readable, once each time that it is armed.
#[derive(Default)]
pub struct Waker {
    object: WaitObject,
    armed: bool,
}

impl Waker {
    pub fn new(object: WaitObject) -> Waker {
        let armed = true;
        Waker { object, armed }
    }

    pub fn can_wait(&self) -> bool {
        !matches!(self.object, WaitObject::None)
    }

    /// The object's own descriptor.
    pub fn fd(&self) -> Option<&EventFd> {
        match &self.object {
            WaitObject::Fd(fd) => Some(fd),
            _ => None,
        }
    }

    /// Makes the descriptor unreadable until the next event. A set clears its own, once for all.
    pub fn arm(&mut self) {
        if let Some(fd) = self.fd() {
            fd.clear();
        }
        self.armed = true;
    }

    #[inline]
    pub fn wake(&mut self) {
        if self.armed {
            self.signal();
        }
    }

    /// As `wake`, armed or not.
    #[cold]
    pub fn signal(&mut self) {
        self.armed = false;
        match &self.object {
            WaitObject::Fd(fd) => fd.signal(),
            WaitObject::Set(fd) => fd.signal(),
            WaitObject::None | WaitObject::Yield => {}
        }
    }
}
