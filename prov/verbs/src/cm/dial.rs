//! Calling `rdma_connect` on a thread of its own.
//!
//! siw's waits for the peer's host. On any iWARP device, destroying an id that is connecting waits for the peer's
//! answer or for 10 to 20 s. So the thread keeps the id until it is answered, and destroys it if it is given up.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use weft_os::{EventFd, Interest, Poller};

use crate::qp::{Dial, Qp};
use crate::rdmacm::ReadDepths;
use crate::wr_id::WrId;

/// How long a closing endpoint waits for its threads.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Dialler {
    /// Each thread has a reference.
    signal: Arc<EventFd>,
    report: Sender<(WrId, io::Error)>,
    failures: Receiver<(WrId, io::Error)>,
}

impl Dialler {
    /// `poller` reports `key` when there is a failure.
    pub fn new(poller: &Poller, key: u64) -> io::Result<Dialler> {
        let (signal, (report, failures)) = (Arc::new(EventFd::new()?), channel());
        poller.add(&*signal, key, Interest::IN | Interest::ET)?;
        Ok(Dialler {
            signal,
            report,
            failures,
        })
    }

    pub fn dial(&self, qp: &mut Qp, private: Vec<u8>, depths: ReadDepths) -> io::Result<()> {
        let (owner, held) = (qp.wr_id(), qp.hold().ok_or(io::ErrorKind::Unsupported)?);
        let (signal, report, (release, released)) =
            (self.signal.clone(), self.report.clone(), channel::<()>());
        let thread = weft_os::spawn("weft-connect", move || {
            if let Err(error) = held.0.connect(&private, depths) {
                _ = report.send((owner, error));
                signal.signal();
            }
            _ = released.recv();
            drop(held);
        })?;
        qp.set_dial(Dial { release, thread });
        Ok(())
    }

    pub fn take_failure(&self) -> Option<(WrId, io::Error)> {
        self.failures.try_recv().ok()
    }
}

impl Drop for Dialler {
    fn drop(&mut self) {
        let start = Instant::now();
        while Arc::strong_count(&self.signal) > 1 && start.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
