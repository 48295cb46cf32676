//! Memory that the CPU must not touch, such as a GPU's.
//!
//! A [`DeviceSpan`] gives no pointer to copy through. Its bytes move only by its [`Copier`], or by a NIC.

use std::fmt::Debug;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use crate::rma::Extent;
use crate::span::{Span, View};

/// The copier has logged the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyFailed;

/// A copy that is under way. Dropping it waits for its end.
pub trait Copying: Send {
    fn poll(&mut self) -> Poll<Result<(), CopyFailed>>;
    /// Returns once `poll` will be ready.
    fn wait(&mut self);
}

/// A copy that has begun, or `None` if it has ended too.
pub type Started = Result<Option<Box<dyn Copying>>, CopyFailed>;

/// The host's side of a copy.
#[derive(Clone, Copy)]
pub enum Host<'a> {
    Source(View<'a>),
    Sink(Span<'a>),
}

impl Host<'_> {
    #[expect(clippy::len_without_is_empty, reason = "no copy is empty")]
    pub fn len(self) -> usize {
        match self {
            Host::Source(view) => view.len(),
            Host::Sink(span) => span.len(),
        }
    }

    pub fn slice(self, at: usize, len: usize) -> Self {
        match self {
            Host::Source(view) => Host::Source(view.slice(at, len)),
            Host::Sink(span) => Host::Sink(span.slice(at, len)),
        }
    }
}

/// The one way to a kind of device memory. Each `addr` starts a range that the application has lent.
pub trait Copier: Debug + Send + Sync {
    /// Returns when the copy has ended. It does not wait for those that [`start`](Self::start) has begun.
    fn copy(&self, addr: u64, host: Host) -> Result<(), CopyFailed>;

    /// # Safety
    /// The host's memory must outlive the result.
    unsafe fn start(&self, addr: u64, host: Host) -> Started {
        self.copy(addr, host).map(|()| None)
    }

    /// Makes copies to and from host memory that is never freed faster. Returns false if it has no use for that.
    fn pin(&self, _memory: Span<'static>) -> bool {
        false
    }

    /// What a NIC would register to reach the range as it is now.
    fn extent(&self, _addr: u64, _len: usize) -> Option<Arc<Extent>> {
        None
    }

    /// A handle by which another process of this host can read the range.
    fn export(&self, _addr: u64, _len: usize) -> Option<Vec<u8>> {
        None
    }

    /// Whether [`import`](Self::import) may work.
    fn imports(&self) -> bool {
        false
    }

    /// Begins to fill the range from another process's. `None` if the handle cannot be opened.
    fn import(&self, _addr: u64, _len: usize, _handle: &[u8]) -> Option<Started> {
        None
    }
}

#[derive(Clone, Debug)]
pub struct DeviceSpan {
    copier: Arc<dyn Copier>,
    addr: u64,
    len: usize,
    /// The one that the application has described, if it has.
    fixed: Option<Arc<Extent>>,
    /// Otherwise it is looked up once for each slice, and so for each operation.
    extent: OnceLock<Option<Arc<Extent>>>,
}

impl DeviceSpan {
    /// # Safety
    /// The memory must stay valid as for [`Span::new`], and be of the copier's kind.
    pub unsafe fn new(copier: Arc<dyn Copier>, addr: u64, len: usize) -> DeviceSpan {
        DeviceSpan {
            copier,
            addr,
            len,
            fixed: None,
            extent: OnceLock::new(),
        }
    }

    /// Says what a NIC must register for it.
    pub fn inside(self, extent: Arc<Extent>) -> DeviceSpan {
        let fixed = Some(extent);
        DeviceSpan { fixed, ..self }
    }

    /// The part at that address, if it is inside.
    pub fn part(&self, addr: u64, len: usize) -> Option<DeviceSpan> {
        let at = addr.checked_sub(self.addr)? as usize;
        (at <= self.len && len <= self.len - at).then(|| DeviceSpan {
            copier: self.copier.clone(),
            addr,
            len,
            fixed: self.fixed.clone(),
            extent: OnceLock::new(),
        })
    }

    /// Panics if the range is not inside.
    pub fn slice(&self, at: usize, len: usize) -> DeviceSpan {
        self.part(self.addr + at as u64, len)
            .expect("a range is outside its buffer")
    }

    /// Its addresses for a NIC, and what that must register.
    ///
    /// # Safety
    /// Nothing may copy through the span. It is only for a transport that has [`RKEYS`](crate::Capabilities::RKEYS).
    pub unsafe fn for_nic(&self) -> Option<(Span<'_>, &Arc<Extent>)> {
        let find = || {
            self.fixed
                .clone()
                .or_else(|| self.copier.extent(self.addr, self.len))
        };
        let extent = self.extent.get_or_init(find).as_ref()?;
        // SAFETY: the caller's promise.
        Some((unsafe { Span::new(self.addr as _, self.len) }, extent))
    }

    pub fn export(&self) -> Option<Vec<u8>> {
        self.copier.export(self.addr, self.len)
    }

    pub fn imports(&self) -> bool {
        self.copier.imports()
    }

    /// As [`Copier::import`].
    pub fn import(&self, handle: &[u8]) -> Option<Started> {
        self.copier.import(self.addr, self.len, handle)
    }
}

/// One of an operation's buffers.
#[derive(Clone, Debug)]
pub enum Part {
    Host(Span<'static>),
    Device(DeviceSpan),
}

impl Part {
    fn len(&self) -> usize {
        match self {
            Part::Host(span) => span.len(),
            Part::Device(span) => span.len,
        }
    }
}

/// An operation's buffers if some are in device memory, addressed as one run of bytes.
#[derive(Debug)]
pub struct DeviceBuffers(pub(crate) Vec<Part>);

impl Copying for Vec<Box<dyn Copying>> {
    fn poll(&mut self) -> Poll<Result<(), CopyFailed>> {
        while let Some(last) = self.last_mut() {
            std::task::ready!(last.poll())?;
            self.pop();
        }
        Poll::Ready(Ok(()))
    }

    fn wait(&mut self) {
        for copy in self {
            copy.wait();
        }
    }
}

impl DeviceBuffers {
    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(Part::len).fold(0, usize::saturating_add)
    }

    pub(crate) fn addr(&self) -> u64 {
        match self.0.first() {
            Some(Part::Host(span)) => span.addr(),
            Some(Part::Device(span)) => span.addr,
            None => 0,
        }
    }

    /// The parts of `len` bytes from `at` on, as far as they go.
    pub(crate) fn parts(&self, mut at: usize, mut len: usize) -> impl Iterator<Item = Part> {
        self.0.iter().filter_map(move |part| {
            let skipped = at.min(part.len());
            let taken = len.min(part.len() - skipped);
            at -= skipped;
            len -= taken;
            (taken > 0).then(|| match part {
                Part::Host(span) => Part::Host(span.slice(skipped, taken)),
                Part::Device(span) => Part::Device(span.slice(skipped, taken)),
            })
        })
    }

    pub fn contiguous(&self) -> Option<&DeviceSpan> {
        match &self.0[..] {
            [Part::Device(span)] => Some(span),
            _ => None,
        }
    }

    /// Copies the host parts, and gives each device part to `copy` with its share of `host`.
    fn each(
        &self,
        at: usize,
        host: Host,
        mut copy: impl FnMut(&DeviceSpan, Host) -> Result<(), CopyFailed>,
    ) -> Result<usize, CopyFailed> {
        let mut done = 0;
        for part in self.parts(at, host.len()) {
            match (&part, host.slice(done, part.len())) {
                (Part::Host(own), Host::Source(from)) => _ = own.fill(from),
                (Part::Host(own), Host::Sink(to)) => _ = to.fill(own.view()),
                (Part::Device(own), share) => copy(own, share)?,
            }
            done += part.len();
        }
        Ok(done)
    }

    /// Copies between `host` and the bytes from `at` on, as far as both go, and returns how far that was.
    pub fn copy(&self, at: usize, host: Host) -> Result<usize, CopyFailed> {
        self.each(at, host, |own, share| own.copier.copy(own.addr, share))
    }

    /// Begins what [`copy`](Self::copy) does.
    ///
    /// # Safety
    /// As for [`Copier::start`].
    pub unsafe fn start(&self, at: usize, host: Host) -> Started {
        let mut copies = Vec::new();
        self.each(at, host, |own, share| {
            // SAFETY: the caller's promise.
            Ok(copies.extend(unsafe { own.copier.start(own.addr, share) }?))
        })?;
        Ok((!copies.is_empty()).then(|| Box::new(copies) as _))
    }

    /// As [`Copier::pin`].
    pub fn pin(&self, memory: Span<'static>) -> bool {
        let pins = |part: &Part| matches!(part, Part::Device(own) if own.copier.pin(memory));
        self.0.iter().any(pins)
    }
}
