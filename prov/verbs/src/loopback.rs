//! The NIC as a copier: a queue pair that is connected to itself reads between device memory and a host buffer.
//!
//! It needs no call of the device's driver, which NCCL forbids, since that can wait for a kernel that waits for us.

use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use verbs_sys::*;
use weft_transport::{Copier, CopyFailed, Extent, Host};

use crate::cq::{BATCH, CompletionQueue};
use crate::devices::Devices;
use crate::mr::{OwnMemory, Registration};
use crate::paths::Paths;
use crate::pin::whole_device;
use crate::qp::{Qp, SENDS, SendWr};
use crate::wr_id::WrId;

const BUFFER: usize = 128 << 10;
/// A card that is at work takes microseconds, and reports a failure long before this.
const PATIENCE: Duration = Duration::from_secs(30);

/// The fields are in the order in which they must be dropped.
pub struct Loopback {
    qp: Qp,
    cq: Arc<CompletionQueue>,
    buffer: OwnMemory,
}

impl Loopback {
    fn open(devices: &'static Devices) -> Option<Loopback> {
        let rails = devices.rails();
        let rail = rails.iter().find(|rail| {
            rail.query()
                .is_some_and(|port| port.state == IBV_PORT_ACTIVE)
        })?;
        let mut paths = Paths::new(Ipv4Addr::UNSPECIFIED.into(), None, devices.settings());
        for rail in rails {
            paths.add_rail(rail, devices.state(rail).addresses(), 0, None);
        }
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ;
        let buffer = devices.mr_cache().allocate(rail, BUFFER, access)?;
        let cq = Arc::new(CompletionQueue::new(devices.registrar(), rail, SENDS).ok()?);
        let qp = Qp::new(devices.registrar(), &cq, WrId::default(), None)?;
        qp.initialise(paths.pkey_index(rail.id)).ok()?;
        qp.connect(paths.attr(&paths.to_itself(rail.id)?), &qp.params())
            .ok()?;
        Some(Loopback { qp, cq, buffer })
    }

    /// Either way is a read, which never goes inline, and whose completion shows that the bytes are there.
    fn copy(&mut self, device: &Registration, addr: u64, host: Host) -> Option<()> {
        let (rail, own) = (self.qp.rail().id, self.buffer.sge(0, host.len()));
        let (local, remote_addr, rkey) = match host {
            Host::Source(from) => {
                self.buffer.slice(0, from.len()).fill(from);
                let lkey = device.lkey(rail);
                (ibv_sge { addr, lkey, ..own }, own.addr, self.buffer.rkey())
            }
            Host::Sink(_) => (own, addr, device.rkey(rail)),
        };
        let read = SendWr {
            opcode: IBV_WR_RDMA_READ,
            local,
            remote_addr,
            rkey,
            immediate: 0,
            flags: IBV_SEND_SIGNALED,
        };
        // SAFETY: both sides are registered, and the read ends here or with the queue pair.
        unsafe { self.qp.post_send(read) };
        let (deadline, mut room) = (Instant::now() + PATIENCE, [MaybeUninit::uninit(); BATCH]);
        while !self.qp.has_failed() && !self.cq.has_failed() && Instant::now() < deadline {
            if let [done] = self.cq.poll(&mut room) {
                if let Host::Sink(to) = host {
                    to.fill(self.buffer.slice(0, to.len()).view());
                }
                return (done.status == IBV_WC_SUCCESS).then_some(());
            }
        }
        None
    }
}

/// The copier for one registered extent.
pub struct NicCopier {
    devices: &'static Devices,
    registration: Arc<Registration>,
}

impl NicCopier {
    /// `None` if the NICs cannot register the extent.
    pub fn new(devices: &'static Devices, extent: &Extent) -> Option<NicCopier> {
        let registration = whole_device(devices, extent)?;
        Some(NicCopier {
            devices,
            registration,
        })
    }
}

impl std::fmt::Debug for NicCopier {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("the NIC")
    }
}

impl Copier for NicCopier {
    fn copy(&self, addr: u64, host: Host) -> Result<(), CopyFailed> {
        static LOOPBACK: weft_os::PerProcess<Mutex<Option<Loopback>>> = weft_os::PerProcess::new();
        let mut kept = LOOPBACK.get(Mutex::default).lock();
        // A queue pair that has failed is dropped here, and the next copy makes another.
        *kept = kept
            .take()
            .or_else(|| Loopback::open(self.devices))
            .and_then(|mut loopback| {
                for at in (0..host.len()).step_by(BUFFER) {
                    let part = host.slice(at, BUFFER.min(host.len() - at));
                    loopback.copy(&self.registration, addr + at as u64, part)?;
                }
                Some(loopback)
            });
        if kept.is_none() {
            log::error!(
                "the NIC has failed to copy device memory; check that the buffer is still allocated, and run weft doctor"
            );
        }
        kept.as_ref().map(drop).ok_or(CopyFailed)
    }
}
