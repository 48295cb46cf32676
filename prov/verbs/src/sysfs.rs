//! What the kernel says about RDMA ports, read without opening a device.

use std::fs;
use std::path::PathBuf;

const ROOT: &str = "/sys/class/infiniband";

#[derive(Clone, Debug)]
pub struct PortStatus {
    pub device: String,
    pub port: u8,
    pub active: bool,
    /// The network interfaces that carry the port's IP addresses.
    pub interfaces: Vec<String>,
}

fn names(folder: PathBuf) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries
        .map(|entry| entry.file_name().to_string_lossy().into())
        .collect();
    names.sort();
    names
}

fn read(device: &str, file: &str) -> Option<String> {
    let text = fs::read_to_string(format!("{ROOT}/{device}/{file}")).ok()?;
    Some(text.trim().into())
}

pub(crate) fn is_roce_v2(device: &str, port: u8, gid_index: u8) -> bool {
    read(device, &format!("ports/{port}/gid_attrs/types/{gid_index}"))
        .is_some_and(|kind| kind.contains("v2"))
}

/// The network interface beneath a software device.
pub(crate) fn parent(device: &str) -> Option<String> {
    read(device, "parent")
}

/// The traffic class that an administrator has given rdma_cm for the port.
pub(crate) fn default_roce_tos(device: &str, port: u8) -> Option<u8> {
    let path = format!("/sys/kernel/config/rdma_cm/{device}/ports/{port}/default_roce_tos");
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

pub fn ports() -> Vec<PortStatus> {
    let status = |device: &String, port: String| {
        let mut interfaces = names(format!("{ROOT}/{device}/device/net").into());
        let by_gid = read(device, &format!("ports/{port}/gid_attrs/ndevs/0"));
        interfaces.extend(by_gid.or_else(|| parent(device)));
        interfaces.dedup();
        let active = read(device, &format!("ports/{port}/state"))?.contains("ACTIVE");
        Some(PortStatus {
            device: device.clone(),
            port: port.parse().ok()?,
            active,
            interfaces,
        })
    };
    let devices = names(ROOT.into());
    let of_device = |device| {
        names(format!("{ROOT}/{device}/ports").into())
            .into_iter()
            .filter_map(move |port| status(device, port))
    };
    devices.iter().flat_map(of_device).collect()
}

/// Asks the network interface, which unlike the port needs no command to the device's firmware.
pub(crate) fn is_down(interface: &str) -> bool {
    fs::read_to_string(format!("/sys/class/net/{interface}/operstate"))
        .is_ok_and(|state| state.contains("down"))
}

/// Whether the device is attached to the NUMA node that this thread runs on.
pub(crate) fn is_nearby(device: &str) -> bool {
    let cpu = rustix::thread::sched_getcpu();
    read(device, "device/numa_node").is_some_and(|node| {
        fs::exists(format!("/sys/devices/system/node/node{node}/cpu{cpu}")).unwrap_or(false)
    })
}

/// Whether the kernel has RDMA support loaded. Unlike `ports`, this needs no descriptor.
pub fn has_rdma() -> bool {
    PathBuf::from(ROOT).exists()
}
