//! The ports that `FI_WEFT_PORT_RANGE` allows.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use weft_settings::Settings;

use crate::socket;

/// With no range, the system picks.
pub struct Ports(Option<RangeInclusive<u16>>);

impl Ports {
    pub fn new(settings: &Settings) -> Ports {
        Ports(settings.port_range.clone())
    }

    /// Calls `open` with each port until one is not in use, or just with 0 if there is no range. It starts at a random
    /// one, so that the ranks of a host do not all race for the same.
    pub(crate) fn take<T>(&self, mut open: impl FnMut(u16) -> io::Result<T>) -> io::Result<T> {
        let Some(range) = &self.0 else {
            return open(0);
        };
        let (first, last) = (*range.start(), *range.end());
        let start = first + (weft_os::random()? % range.len() as u64) as u16;
        // Two processes that begin to listen on one port at once can both be refused, which leaves it free.
        let round = (start..=last).chain(first..start);
        for port in round.clone().chain(round) {
            match open(port) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                other => return other,
            }
        }
        log::error!(
            "every port of FI_WEFT_PORT_RANGE, {first}-{last}, is in use; allow one for each endpoint on the host, or two on iWARP"
        );
        Err(io::Error::from_raw_os_error(libc::EADDRINUSE))
    }

    /// As `take`, for an `open` that is costly. It is spared the ports on which something listens already.
    pub fn take_unbound<T>(
        &self,
        ip: IpAddr,
        open: impl Fn(u16) -> io::Result<T>,
    ) -> io::Result<T> {
        self.take(|port| {
            drop(socket::bound(SocketAddr::new(ip, port))?);
            open(port)
        })
    }
}
