//! weft's streams in one of the program's contexts, and the events that tell of its copies.

use std::task::Poll;

use weft_transport::{CopyFailed, Copying, Started};

use crate::driver::{Driver, Handle, Status};

/// It does not wait for the default stream, on which a kernel may be waiting for this very transfer.
const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const CAPTURE_MODE_RELAXED: i32 = 2;

/// Copies in one stream wait for each other, so each kind has its own.
#[derive(Clone, Copy)]
pub enum Stream {
    Short,
    ToHost,
    ToDevice,
    Imported,
}

#[derive(Clone, Copy)]
pub struct Context {
    pub driver: &'static Driver,
    handle: Handle,
    streams: [Handle; 4],
}

fn failure(status: Status) -> CopyFailed {
    log::error!(
        "a copy to or from CUDA memory has failed with {status}; check that the buffer is still allocated, and that no kernel has faulted"
    );
    CopyFailed
}

impl Context {
    pub fn new(driver: &'static Driver, handle: Handle) -> Result<Context, Status> {
        let mut streams = [0; 4];
        Context {
            driver,
            handle,
            streams,
        }
        .enter(|| {
            // SAFETY: each call has a place for its result.
            let create =
                |stream| unsafe { (driver.create_stream)(stream, STREAM_NON_BLOCKING) }.check();
            streams
                .iter_mut()
                .map(std::ptr::from_mut)
                .try_for_each(create)
        })?;
        Ok(Context {
            driver,
            handle,
            streams,
        })
    }

    /// Makes it current for `act`, since the thread may have none or another.
    pub fn enter<R>(&self, act: impl FnOnce() -> Result<R, Status>) -> Result<R, Status> {
        // SAFETY: the program keeps a context for as long as it lends memory from it.
        unsafe { (self.driver.push_context)(self.handle) }.check()?;
        // In any other mode, asking after a copy would spoil a graph that the program is capturing.
        let (exchange, mut mode) = (self.driver.exchange_capture_mode, CAPTURE_MODE_RELAXED);
        // SAFETY: the call has a place for the former mode.
        _ = unsafe { exchange(&mut mode) };
        let result = act();
        // SAFETY: each call has a place for its result.
        _ = unsafe { (exchange(&mut mode), (self.driver.pop_context)(&mut 0)) };
        result
    }

    /// Has `enqueue` put a copy in the stream for short ones, and waits for it.
    pub fn copy(&self, enqueue: impl FnOnce(Handle) -> Status) -> Result<(), CopyFailed> {
        let stream = self.streams[Stream::Short as usize];
        // SAFETY: the stream is this context's.
        let wait = |()| unsafe { (self.driver.await_stream)(stream) }.check();
        self.enter(|| enqueue(stream).check().and_then(wait))
            .map_err(failure)
    }

    /// Has `enqueue` put a copy in a stream. `kept` lives until that has ended.
    pub fn start(
        &self,
        stream: Stream,
        kept: impl Send + 'static,
        enqueue: impl FnOnce(Handle) -> Status,
    ) -> Started {
        let (driver, stream) = (self.driver, self.streams[stream as usize]);
        // SAFETY: the stream is this context's, and the event is new.
        let started = self.enter(|| unsafe {
            let mut handle = 0;
            (driver.create_event)(&mut handle, EVENT_DISABLE_TIMING).check()?;
            let event = Event {
                context: *self,
                handle,
                has_ended: false,
                _kept: kept,
            };
            enqueue(stream).check()?;
            let recorded = (driver.record_event)(handle, stream).check();
            recorded.inspect_err(|_| _ = (driver.await_stream)(stream))?;
            Ok(event)
        });
        Ok(Some(Box::new(started.map_err(failure)?)))
    }
}

struct Event<T> {
    context: Context,
    handle: Handle,
    has_ended: bool,
    _kept: T,
}

impl<T: Send> Copying for Event<T> {
    fn poll(&mut self) -> Poll<Result<(), CopyFailed>> {
        let query = self.context.driver.query_event;
        // SAFETY: this owns the event.
        let outcome = self.context.enter(|| unsafe { query(self.handle) }.check());
        if outcome == Err(Status::NOT_READY) {
            return Poll::Pending;
        }
        self.has_ended = outcome.is_ok();
        Poll::Ready(outcome.map_err(failure))
    }

    fn wait(&mut self) {
        let wait = self.context.driver.await_event;
        // SAFETY: this owns the event.
        _ = self.context.enter(|| unsafe { wait(self.handle) }.check());
    }
}

impl<T> Drop for Event<T> {
    fn drop(&mut self) {
        let driver = self.context.driver;
        // SAFETY: this owns the event.
        _ = self.context.enter(|| unsafe {
            if !self.has_ended {
                _ = (driver.await_event)(self.handle);
            }
            (driver.destroy_event)(self.handle).check()
        });
    }
}
