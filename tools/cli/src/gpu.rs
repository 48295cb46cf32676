//! What `weft doctor` finds of the ways for GPU memory.

use weft_cuda::{Cuda, OwnedMemory};
use weft_settings::{Settings, Transport};
use weft_transport::{Backing, DeviceSpan};
use weft_verbs::{Devices, NicCopier};

use crate::slurm::Note;

const ALLOW_DIRECT: &str =
    "use NVIDIA's open kernel modules and Linux 5.12 or later, or load nvidia_peermem";

/// It tries what a transfer would.
fn on_verbs(memory: &DeviceSpan, devices: &'static Devices) -> Note {
    // SAFETY: the range is not used.
    let extent = unsafe { memory.for_nic() }.map(|(_, extent)| extent);
    let is_exported =
        extent.is_some_and(|extent| matches!(extent.backing, Backing::Device(Some(_))));
    let by_dmabuf = is_exported && devices.has_dmabuf();
    if extent
        .and_then(|extent| NicCopier::new(devices, extent))
        .is_some()
    {
        let means = if by_dmabuf {
            "a dmabuf"
        } else {
            "a peer-memory module"
        };
        return (format!("verbs goes straight to the NIC, by {means}"), None);
    }
    let cause = match (by_dmabuf || devices.has_peer_memory(), is_exported) {
        (true, _) => "the NIC refuses the GPU's memory",
        (false, true) => "the NIC's driver takes no dmabuf, and there is no peer-memory module",
        (false, false) => "CUDA exports no dmabuf, and there is no peer-memory module",
    };
    (
        format!("verbs is staged, since {cause}"),
        Some(ALLOW_DIRECT),
    )
}

/// A finding for each of the links that work. The error says why this host has no GPU memory.
pub fn ways(settings: &Settings, links: &[&str]) -> Result<Vec<Note>, String> {
    if settings.hmem == Some(false) {
        return Err("FI_WEFT_HMEM is off".into());
    }
    Cuda::get()?;
    let memory = OwnedMemory::allocate(1 << 20)?;
    // SAFETY: it is not cloned.
    let span = unsafe { memory.span() };
    let way = |link: Transport| {
        let staged = |cause: &str| (format!("{} is staged, since {cause}", link.label()), None);
        match link {
            Transport::Tcp => staged("it has no other way"),
            _ if !settings.peer_to_peer => staged("FI_HMEM_DISABLE_P2P is on"),
            Transport::Shm if span.export().is_none() => staged("CUDA gives no IPC handle"),
            Transport::Shm => (
                "shm goes by IPC handles, between GPUs that can open them".into(),
                None,
            ),
            Transport::Verbs => match Devices::open(settings.verbs.clone()) {
                Ok(devices) => on_verbs(span, Box::leak(devices.into())),
                Err(cause) => staged(&cause),
            },
        }
    };
    let working = Transport::ALL
        .into_iter()
        .filter(|link| links.contains(&link.label()));
    Ok(working.map(way).collect())
}
