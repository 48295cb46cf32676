//! The domains that this host offers. Finding them opens no device.

use weft_settings::{Settings, Transport};
use weft_verbs::sysfs::Card;

use super::transports::check_settings;
use crate::error::{Result, unusable};

pub struct Offer {
    pub name: String,
    pub card: Option<Card>,
}

/// First the one that stripes over all rails, which is named after its links, as in `mlx5_0+shm+tcp`. Then one for
/// each device.
pub fn offers(settings: &Settings) -> Result<Vec<Offer>> {
    let ports = check_settings(settings).map_err(|cause| unusable(libc::EINVAL, &cause))?;
    let active = ports.iter().filter(|port| port.active);
    let mut links: Vec<&str> = active.map(|port| &*port.device).collect();
    links.dedup();
    for link in [Transport::Shm, Transport::Tcp] {
        if settings.allows(link) {
            links.push(link.label());
        }
    }
    if links.is_empty() {
        let cause = "FI_WEFT_LINKS allows only verbs, but no RDMA port is active; add shm or tcp, or run weft doctor";
        return Err(unusable(libc::ENODATA, cause));
    }
    let of_card = |card: Card| Offer {
        name: card.name.clone(),
        card: Some(card),
    };
    let cards = weft_verbs::alike_devices(&ports, &settings.verbs);
    let (name, mut all) = (
        links.join("+"),
        Vec::from_iter(cards.into_iter().map(of_card)),
    );
    // With no `nic` of its own, the first is not taken for one more device.
    if all.iter().all(|offer| offer.name != name) {
        all.insert(0, Offer { name, card: None });
    }
    Ok(all)
}

/// The device that a domain of this name keeps to, if there are others.
pub fn home_of(domain: &str, settings: &Settings) -> Option<String> {
    let ports = weft_verbs::allowed_ports(settings).ok()?;
    let (own, others): (Vec<_>, Vec<_>) = ports.iter().partition(|port| port.device == domain);
    (!own.is_empty() && others.iter().any(|port| port.active)).then(|| domain.into())
}
