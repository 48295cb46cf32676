//! The interface that `FI_WEFT_IFACE` chooses.

use std::net::IpAddr;

use weft_os::Interface;
use weft_settings::Settings;

/// A bridge for containers has the same address on every host.
const BRIDGES: [&str; 5] = ["docker", "virbr", "br-", "cni", "podman"];

/// Reads an address with an optional prefix length.
fn subnet(text: &str) -> Option<Interface> {
    let mut parts = text.splitn(2, '/');
    let ip: IpAddr = parts.next()?.parse().ok()?;
    let most = if ip.is_ipv4() { 32 } else { 128 };
    let prefix = parts.next().map_or(Ok(most), str::parse).ok()?;
    let name = String::new();
    (prefix <= most).then_some(Interface { name, ip, prefix })
}

/// `None` if no interface is up. The error names the setting and what it takes.
pub fn interface(settings: &Settings) -> Result<Option<Interface>, String> {
    let all = weft_os::interfaces();
    if settings.iface.is_empty() {
        let is_real = |one: &&Interface| !BRIDGES.iter().any(|name| one.name.starts_with(name));
        return Ok(all.iter().find(is_real).or(all.first()).cloned());
    }
    for wanted in &settings.iface {
        let is_wanted = |one: &&Interface| {
            one.name.eq_ignore_ascii_case(wanted)
                || subnet(wanted).is_some_and(|net| net.is_near(one.ip))
        };
        if let Some(found) = all.iter().find(is_wanted) {
            return Ok(Some(found.clone()));
        }
    }
    let have = all.iter().map(|one| format!("{} {}", one.name, one.ip));
    Err(format!(
        "FI_WEFT_IFACE is {:?}, but it takes a name or subnet of an interface that is up: {}",
        settings.iface.join(","),
        have.collect::<Vec<_>>().join(", ")
    ))
}
