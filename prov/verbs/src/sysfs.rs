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

/// A device, with the link of one of its ports. Text that the kernel does not give is empty.
#[derive(Clone, Debug)]
pub struct Card {
    pub name: String,
    pub driver: String,
    pub vendor_id: String,
    pub device_id: String,
    pub revision: String,
    pub firmware: String,
    /// Domain, bus, device and function.
    pub pci: Option<(u16, u8, u8, u8)>,
    pub gid: String,
    pub link_layer: String,
    pub megabits: u32,
    /// That of its network interface, or 0.
    pub mtu: usize,
    /// Devices of two kinds cannot reach each other.
    pub(crate) kind: [String; 2],
    pub(crate) is_software: bool,
}

/// From a name such as `0000:3b:00.1`.
fn pci_address(name: &str) -> Option<(u16, u8, u8, u8)> {
    let mut parts = name.split([':', '.']);
    let domain = u16::from_str_radix(parts.next()?, 16).ok()?;
    let mut byte = || u8::from_str_radix(parts.next()?, 16).ok();
    Some((domain, byte()?, byte()?, byte()?))
}

/// From a rate such as `2.5 Gb/sec (1X SDR)`.
fn megabits(rate: &str) -> Option<u32> {
    Some((rate.split(' ').next()?.parse::<f64>().ok()? * 1000.0) as u32)
}

impl Card {
    pub fn read(
        PortStatus {
            device,
            port,
            interfaces,
            ..
        }: &PortStatus,
    ) -> Card {
        let text = |file: &str| read(device, file).unwrap_or_default();
        let of_port = |file: &str| text(&format!("ports/{port}/{file}"));
        let target = |link: &str| {
            let path = fs::canonicalize(format!("{ROOT}/{device}/{link}")).ok()?;
            Some(path.file_name()?.to_string_lossy().into_owned())
        };
        let mtu = |name: &String| {
            fs::read_to_string(format!("/sys/class/net/{name}/mtu"))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        let is_software = parent(device).is_some();
        Card {
            name: device.clone(),
            driver: target("device/driver")
                .filter(|_| !is_software)
                .unwrap_or_else(|| text("node_desc")),
            vendor_id: text("device/vendor"),
            device_id: text("device/device"),
            revision: text("hw_rev"),
            firmware: text("fw_ver"),
            pci: target("device").as_deref().and_then(pci_address),
            gid: of_port("gids/0"),
            link_layer: of_port("link_layer"),
            megabits: megabits(&of_port("rate")).unwrap_or(0),
            mtu: interfaces.iter().find_map(mtu).unwrap_or(0),
            kind: [text("node_type"), of_port("link_layer")],
            is_software,
        }
    }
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

/// Whether NVIDIA's peer-memory module is loaded, under its present name or its former one.
pub fn has_peer_memory() -> bool {
    let is_loaded = |module| std::path::Path::new("/sys/module").join(module).exists();
    ["nvidia_peermem", "nv_peer_mem"].into_iter().any(is_loaded)
}

/// Whether the kernel has RDMA support loaded. Unlike `ports`, this needs no descriptor.
pub fn has_rdma() -> bool {
    PathBuf::from(ROOT).exists()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pci_addresses_and_rates_are_read_as_the_kernel_writes_them() {
        assert_eq!(pci_address("0001:3b:1f.7"), Some((1, 0x3b, 0x1f, 7)));
        assert_eq!(pci_address("mlx5_core.sf.2"), None);
        assert_eq!(megabits("2.5 Gb/sec (1X SDR)"), Some(2500));
        assert_eq!(megabits("200 Gb/sec (4X HDR)"), Some(200_000));
    }
}
