//! Blocking on the application's behalf.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use weft_os::{Wake, futex};

use super::handle::Handle;
use crate::error::Result;
use crate::objects::{OutputId, Outputs, deadline_in, now};

/// How long a blocking call polls before it sleeps.
const SPIN: Duration = Duration::from_micros(50);

/// How a blocking call ended.
pub enum Waited<R> {
    Ready(R),
    TimedOut,
    Interrupted,
}

impl Handle<OutputId> {
    /// Makes progress until `ready` gives something, a signal's handler has run, or `milliseconds`
    /// have passed if that is not negative.
    pub fn wait<R>(
        &self,
        milliseconds: i32,
        mut ready: impl FnMut(&mut Outputs) -> Option<R>,
    ) -> Result<Waited<R>> {
        let (start, deadline) = (now(), deadline_in(milliseconds));
        let mut time = start;
        loop {
            let is_sleepy = time - start >= SPIN && time < deadline;
            let (result, sleep, yields) = self.with(|state, id| {
                if is_sleepy {
                    state.arm_workers(id);
                } else {
                    state.poll(id);
                }
                let outputs = &mut state.objects.outputs;
                let result = ready(outputs);
                let news = (is_sleepy && result.is_none()).then(|| outputs.add_sleeper());
                // Read under the lock, so that any later completion changes it before or during the sleep.
                let sleep = news.map(|news| (news.load(SeqCst), news));
                Ok((result, sleep, state.workers.should_yield()))
            })?;
            if let Some(result) = result {
                return Ok(Waited::Ready(result));
            } else if time >= deadline {
                return Ok(Waited::TimedOut);
            } else if let Some((seen, news)) = sleep {
                if futex::wait(&news, seen, deadline - time) == Wake::Signal {
                    return Ok(Waited::Interrupted);
                }
            } else if yields {
                std::thread::yield_now();
            }
            time = now();
        }
    }
}
