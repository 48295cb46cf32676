//! Device memory, whose copies end late. It is host memory in truth, so the simulated NICs can reach it too.

use std::sync::{Arc, Mutex};
use std::task::Poll;

use weft_transport::{
    Backing, Copier, CopyFailed, Copying, DeviceSpan, Extent, Host, Span, Started,
};

/// Whether each range has an extent or a handle that opens is left to chance.
#[derive(Debug)]
pub struct Device(Mutex<fastrand::Rng>);

struct Late {
    to: Span<'static>,
    from: Span<'static>,
    polls_left: u8,
}

impl Copying for Late {
    fn poll(&mut self) -> Poll<Result<(), CopyFailed>> {
        self.polls_left -= 1;
        if self.polls_left > 0 {
            return Poll::Pending;
        }
        self.wait();
        Poll::Ready(Ok(()))
    }

    fn wait(&mut self) {
        std::mem::replace(&mut self.to, Span::EMPTY).fill(self.from.view());
        self.polls_left = 1;
    }
}

impl Drop for Late {
    fn drop(&mut self) {
        self.wait();
    }
}

fn memory(addr: u64, len: usize) -> Span<'static> {
    // SAFETY: a copier is given only ranges that are lent, and these are the host's.
    unsafe { Span::new(addr as _, len) }
}

impl Device {
    pub fn new(seed: u64) -> Arc<Device> {
        Device(fastrand::Rng::with_seed(seed).into()).into()
    }

    pub fn one_in(&self, count: u8) -> bool {
        self.0.lock().unwrap().u8(..count) == 0
    }

    pub fn span(self: &Arc<Self>, span: Span<'static>) -> DeviceSpan {
        // SAFETY: the span's own promise.
        unsafe { DeviceSpan::new(self.clone(), span.addr(), span.len()) }
    }

    fn later(&self, to: Span<'static>, from: Span<'static>) -> Started {
        let polls_left = self.0.lock().unwrap().u8(1..6);
        Ok(Some(Box::new(Late {
            to,
            from,
            polls_left,
        })))
    }
}

impl Copier for Device {
    fn copy(&self, addr: u64, host: Host) -> Result<(), CopyFailed> {
        // SAFETY: dropping the result ends the copy.
        unsafe { self.start(addr, host) }.map(drop)
    }

    unsafe fn start(&self, addr: u64, host: Host) -> Started {
        let own = memory(addr, host.len());
        match host {
            Host::Source(from) => self.later(own, memory(from.ptr() as u64, from.len())),
            Host::Sink(to) => self.later(memory(to.addr(), to.len()), own),
        }
    }

    fn extent(&self, addr: u64, len: usize) -> Option<Arc<Extent>> {
        let extent = Extent::new(memory(addr, len), Backing::Device(None));
        self.one_in(2).then(|| extent.into())
    }

    fn export(&self, addr: u64, _: usize) -> Option<Vec<u8>> {
        (!self.one_in(4)).then(|| addr.to_ne_bytes().into())
    }

    fn imports(&self) -> bool {
        true
    }

    fn import(&self, addr: u64, len: usize, handle: &[u8]) -> Option<Started> {
        let from = memory(u64::from_ne_bytes(handle.try_into().ok()?), len);
        (!self.one_in(3)).then(|| self.later(memory(addr, len), from))
    }
}
