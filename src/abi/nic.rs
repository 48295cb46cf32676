//! The `nic` of an `fi_info`, as fi_nic(3) describes. libfabric copies, prints and frees it through its calls.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;

use libfabric_sys::*;
use weft_verbs::sysfs::Card;

use super::entry::entry;
use super::library::c_string;
use super::memory;
use super::object::{Closing, Fid, Kind, NO_CALLS, Object};
use crate::error::{Errno, Result};
use crate::objects::Context;

pub struct Inner {
    card: Card,
    /// What the attributes point to.
    _texts: [CString; 8],
    device: fi_device_attr,
    bus: fi_bus_attr,
    link: fi_link_attr,
}

type NicFid = Object<fid_nic, Inner>;

// SAFETY: each function is the call that its slot names.
static KIND: Kind<NicFid> = unsafe {
    Kind::new(fi_ops {
        close: entry(close),
        control: entry(control),
        tostr: entry(describe),
        ..NO_CALLS
    })
};

pub fn create(card: Card) -> *mut fid_nic {
    let texts = [
        &card.name,
        &card.device_id,
        &card.revision,
        &card.vendor_id,
        &card.driver,
        &card.firmware,
        &card.gid,
        &card.link_layer,
    ];
    let texts = texts.map(|text| c_string(text));
    let [
        name,
        device_id,
        device_version,
        vendor_id,
        driver,
        firmware,
        address,
        network_type,
    ] = texts.each_ref().map(|text| text.as_ptr().cast_mut());
    let mut bus = fi_bus_attr::default();
    if let Some((domain_id, bus_id, device_id, function_id)) = card.pci {
        bus.bus_type = FI_BUS_PCI;
        bus.attr.pci = fi_pci_attr {
            domain_id,
            bus_id,
            device_id,
            function_id,
        };
    }
    let inner = Inner {
        _texts: texts,
        device: fi_device_attr {
            name,
            device_id,
            device_version,
            vendor_id,
            driver,
            firmware,
        },
        bus,
        link: fi_link_attr {
            address,
            mtu: card.mtu,
            speed: card.megabits as usize * 1_000_000,
            state: FI_LINK_UP,
            network_type,
        },
        card,
    };
    let wrap = |fid| fid_nic {
        fid,
        device_attr: null_mut(),
        bus_attr: null_mut(),
        link_attr: null_mut(),
        prov_attr: null_mut(),
    };
    let nic = Box::leak(KIND.create(FI_CLASS_NIC, Context::NONE, inner, wrap));
    nic.fid.device_attr = (&raw const nic.device).cast_mut();
    nic.fid.bus_attr = (&raw const nic.bus).cast_mut();
    nic.fid.link_attr = (&raw const nic.link).cast_mut();
    std::ptr::from_mut(nic).cast()
}

fn close(this: Closing<NicFid>) -> Result {
    this.free()
}

fn control(this: &NicFid, command: c_int, copy: *mut c_void) -> Result {
    if command as u32 != FI_DUP || copy.is_null() {
        return Err(Errno::new(libc::ENOSYS));
    }
    // SAFETY: the command takes room for a pointer.
    Ok(unsafe { memory::put(copy.cast(), 0, create(this.card.clone())) })
}

/// Appends to what `fi_tostr` has written so far.
fn describe(this: Fid, out: *mut c_char, room: usize) -> Result {
    let this = KIND.find(this).ok_or(Errno::new(libc::EINVAL))?;
    let Card {
        name,
        driver,
        firmware,
        link_layer,
        pci,
        ..
    } = &this.card;
    let pci = pci.map_or("none".into(), |(domain, bus, device, function)| {
        format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    });
    let fields = [
        ("name", name),
        ("driver", driver),
        ("firmware", firmware),
        ("pci", &pci),
        ("network_type", link_layer),
        ("speed", &this.link.speed.to_string()),
        ("state", &"FI_LINK_UP".into()),
    ];
    let lines = fields.map(|(field, value)| format!("        {field}: {value}\n"));
    let text = format!("    nic:\n{}", lines.concat());
    // SAFETY: `out` has a string, and `room` bytes from its end on.
    unsafe { memory::put_text(out.add(libc::strlen(out)), room, text.as_bytes()) };
    Ok(())
}
