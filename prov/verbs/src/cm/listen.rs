//! Where an endpoint listens with rdma_cm.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use weft_transport::Name;

use crate::devices::Devices;
use crate::rdmacm::{Channel, CmId};

/// Ports above those that Linux hands out by default.
const SPARE_PORTS: std::ops::RangeInclusive<u16> = 61000..=u16::MAX;

/// The port at which an endpoint that is bound to `place` listens at the address `rail`. At other addresses its own
/// port belongs to whoever is bound there, so it takes a spare one that follows from its place.
pub fn port_on_rail(place: SocketAddr, rail: IpAddr) -> u16 {
    let address = match place.ip() {
        ip if ip == rail => return place.port(),
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    let count = SPARE_PORTS.len() as u128;
    // Neighbouring addresses start far apart, since servers tend to take runs of ports.
    SPARE_PORTS.start() + ((address % count * 1733 + u128::from(place.port())) % count) as u16
}

#[derive(Default)]
pub struct Listeners(Vec<(SocketAddr, Option<CmId>)>);

fn listen(channel: &Arc<Channel>, place: SocketAddr) -> io::Result<(u16, CmId)> {
    let id = CmId::bound(channel, place)?;
    Ok((id.listen()?, id))
}

impl Listeners {
    /// Listens at every address of the rails, and picks `name`'s port if that is 0. Where connections are set up in
    /// datagrams only probes come this way, so a bound endpoint listens at its own address alone.
    pub fn open(
        channel: &Arc<Channel>,
        devices: &Devices,
        name: &mut Name,
    ) -> io::Result<Listeners> {
        let mut listeners = Vec::new();
        for ip in devices.cm_interfaces().iter().map(|interface| interface.ip) {
            let port = match name.is_bound() {
                true if ip != name.place().ip() && !devices.uses_rdma_cm() => continue,
                true => port_on_rail(name.place(), ip),
                false => name.port.get(),
            };
            let (port, id) = listen(channel, (ip, port).into())?;
            if name.port == 0 {
                name.port = port.into();
            }
            listeners.push(((ip, port).into(), Some(id)));
        }
        Ok(Listeners(listeners))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// After a bond has failed over, a listener is still bound to the old device and its requests are rejected.
    pub fn renew(&mut self, channel: &Arc<Channel>) {
        for (place, id) in &mut self.0 {
            *id = None;
            match listen(channel, *place) {
                Ok((_, new)) => *id = Some(new),
                Err(error) => {
                    log::error!("cannot listen at {place} again after its device changed: {error}")
                }
            }
        }
    }
}
