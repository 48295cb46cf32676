//! `weft ping`: latency, bandwidth and connection time between two hosts.
//!
//! For each link and rail, the client makes one TCP connection and says which it wants. Both ends then hand that
//! socket to a [`probe`], and the two probes swap their addresses over it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Error, Result, anyhow};
use serde::{Deserialize, Serialize};
use weft_settings::{Settings, Transport};
use weft_verbs::Devices;

use crate::buffer::Place;
use crate::libfabric::Libfabric;
use crate::probe::{self, Figures, PATIENCE, Role, receive_line, send_line};
use crate::text::{print, print_json, printable, size, table};

/// Measure latency, bandwidth and connection time to another host, per link and rail
#[derive(clap::Args)]
pub struct Args {
    /// The host on which weft ping --listen runs
    #[arg(required_unless_present = "listen")]
    host: Option<String>,
    /// Answer one weft ping and exit; with HOST, listen on that address only
    #[arg(long)]
    listen: bool,
    /// The TCP port on which the two ends meet
    #[arg(long, default_value_t = 18520, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Keep this end's buffers in the memory of the first GPU
    #[arg(long)]
    device: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Request {
    Shm,
    /// The client's rail, with no address unless it has one of IP.
    Verbs {
        index: usize,
        address: IpAddr,
    },
    Tcp,
    Done,
}

#[derive(Serialize)]
struct Line {
    link: &'static str,
    /// The device and port, or tcp's address.
    rail: String,
    #[serde(flatten)]
    figures: Option<Figures>,
    error: Option<String>,
}

struct End<'a> {
    folder: &'a Path,
    place: Place,
    settings: Settings,
    /// Or why there are none.
    devices: Result<Devices, String>,
}

impl End<'_> {
    /// The link, the rail and the settings that confine a probe to them.
    fn path(
        &self,
        request: Request,
        local: IpAddr,
    ) -> (Transport, Result<Option<(&'static str, String)>>) {
        match request {
            Request::Verbs { index, address } => {
                let devices = self.devices.as_ref().map_err(|cause| anyhow!("{cause}"));
                // The rail with the same number, unless another is the one in the client's subnet.
                let rail = devices.map(|devices| {
                    let rails = devices.rails();
                    let same = &rails[index % rails.len()];
                    let near = [same]
                        .into_iter()
                        .chain(rails)
                        .find(|rail| devices.is_near(rail, address));
                    let rail = near.unwrap_or(same);
                    format!("{}:{}", rail.device, rail.port)
                });
                (
                    Transport::Verbs,
                    rail.map(|rail| Some(("FI_WEFT_DEVICES", rail))),
                )
            }
            Request::Tcp if self.settings.iface.is_empty() => (
                Transport::Tcp,
                Ok(Some(("FI_WEFT_IFACE", local.to_string()))),
            ),
            Request::Tcp => (
                Transport::Tcp,
                Ok(Some(("FI_WEFT_IFACE", self.settings.iface.join(",")))),
            ),
            _ => (Transport::Shm, Ok(None)),
        }
    }

    fn probe(&self, role: Role, request: Request, socket: TcpStream) -> Result<Line> {
        let (transport, rail) = self.path(request, socket.local_addr()?.ip().to_canonical());
        let link = transport.label();
        let rail = if self.settings.allows(transport) {
            rail
        } else {
            Err(anyhow!("FI_WEFT_LINKS leaves {link} out"))
        };
        let name = rail
            .iter()
            .flatten()
            .map(|(_, name)| name.as_str())
            .collect();
        let outcome = match rail {
            Ok(rail) => {
                let settings: Vec<_> = rail
                    .into_iter()
                    .chain([("FI_WEFT_LINKS", link.into())])
                    .collect();
                probe::spawn(
                    role,
                    self.place,
                    self.folder,
                    &settings,
                    OwnedFd::from(socket).into(),
                )
            }
            Err(error) => {
                // Reading the client's line keeps the close from resetting the connection.
                _ = send_line(&socket, &Err::<(), _>(error.to_string()))
                    .and_then(|()| receive_line::<serde_json::Value>(&socket));
                Err(error)
            }
        };
        let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        Ok(Line {
            link,
            rail: name,
            figures: outcome.ok().flatten(),
            error,
        })
    }

    fn serve(&self, places: &[SocketAddr]) -> Result<Vec<Line>> {
        let listener = TcpListener::bind(places)
            .context("cannot listen; choose another --port, or an address of this host")?;
        eprintln!(
            "weft: listening on {}; run weft ping with this host's name on the other",
            listener.local_addr()?
        );
        let mut lines = Vec::new();
        loop {
            let (socket, from) = listener.accept()?;
            match prepare(&socket).and_then(|()| receive_line(&socket)) {
                Ok(Request::Done) => return Ok(lines),
                Ok(request) => lines.push(self.probe(Role::Echo, request, socket)?),
                Err(error) => eprintln!("weft: ignoring {from}: {error}"),
            }
        }
    }

    fn measure(&self, places: &[SocketAddr]) -> Result<Vec<Line>> {
        let connect = |place: &SocketAddr| {
            TcpStream::connect_timeout(place, PATIENCE)
                .with_context(|| format!("cannot reach {place}"))
        };
        let mut first = Err(anyhow!("the host has no address"));
        for place in places {
            first = first.or_else(|_| connect(place));
        }
        let mut socket =
            first.map_err(|error| anyhow!("{error:#}; start weft ping --listen there first"))?;
        let place = socket.peer_addr()?;
        let nearby = place.ip().is_loopback()
            || place.ip() == socket.local_addr()?.ip()
            || self.settings.shm_dir.is_some();

        let mut requests = Vec::from_iter(
            (nearby && self.settings.allows(Transport::Shm)).then_some(Request::Shm),
        );
        if let Ok(devices) = &self.devices {
            for (index, rail) in devices.rails().iter().enumerate() {
                let address = devices.ips(rail).first().copied();
                let address = address.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
                requests.push(Request::Verbs { index, address });
            }
        }
        requests.extend(self.settings.allows(Transport::Tcp).then_some(Request::Tcp));
        let mut lines = Vec::new();
        for request in requests {
            prepare(&socket).and_then(|()| send_line(&socket, &request))?;
            lines.push(self.probe(Role::Measure, request, socket)?);
            socket = connect(&place)?;
        }
        send_line(&socket, &Request::Done)?;
        // A host with no RDMA at all is not at fault.
        let expected = self.settings.links.is_some() || !weft_verbs::sysfs::ports().is_empty();
        if let Err(cause) = &self.devices
            && expected
            && self.settings.allows(Transport::Verbs)
        {
            lines.push(Line {
                link: Transport::Verbs.label(),
                rail: String::new(),
                figures: None,
                error: Some(cause.clone()),
            });
        }
        anyhow::ensure!(
            !lines.is_empty(),
            "FI_WEFT_LINKS allows no link that leaves this host; add verbs or tcp"
        );
        Ok(lines)
    }
}

fn prepare(socket: &TcpStream) -> Result<()> {
    socket.set_read_timeout(Some(2 * PATIENCE))?;
    Ok(socket.set_nodelay(true)?)
}

/// Returns whether every path worked.
pub fn run(args: &Args) -> Result<bool> {
    let settings = Settings::from_environment().map_err(Error::msg)?;
    let folder = Libfabric::load()?
        .plugin_folder()
        .context("the plugin is not found; run weft doctor")?;
    let devices = if settings.allows(Transport::Verbs) {
        Devices::open(settings.verbs.clone())
    } else {
        Err(String::new())
    };
    let places: Vec<SocketAddr> = match &args.host {
        Some(host) => {
            let found = (host.trim().trim_matches(['[', ']']), args.port).to_socket_addrs();
            found
                .with_context(|| {
                    format!("cannot resolve {host:?}, which takes a host name or an IP address with no port")
                })?
                .collect()
        }
        None => vec![
            (Ipv6Addr::UNSPECIFIED, args.port).into(),
            (Ipv4Addr::UNSPECIFIED, args.port).into(),
        ],
    };
    let end = End {
        folder: &folder,
        place: Place::of_flag(args.device),
        settings,
        devices,
    };
    let lines = if args.listen {
        end.serve(&places)?
    } else {
        end.measure(&places)?
    };

    let row = |line: &Line| {
        let Figures {
            connect_us,
            latency_us,
            bytes_per_second,
        } = line.figures?;
        let bandwidth = size(bytes_per_second as u64) + "/s";
        Some([
            line.link.into(),
            line.rail.clone(),
            format!("{latency_us:.2} us"),
            bandwidth,
            format!("{connect_us:.0} us"),
        ])
    };
    let failure = |line: &Line| {
        Some(
            printable(&format!(
                "{} {} failed: {}",
                line.link,
                line.rail,
                line.error.as_ref()?
            )) + "\n",
        )
    };
    let failures: String = lines.iter().filter_map(failure).collect();
    if args.json {
        print_json(&serde_json::json!({ "paths": lines }))?;
    } else if args.listen {
        print(&format!(
            "answered on {} of {} paths\n{failures}",
            lines.len() - failures.lines().count(),
            lines.len()
        ))?;
    } else {
        print(
            &(table(
                ["link", "rail", ">latency", ">bandwidth", ">connect"],
                lines.iter().filter_map(row),
            ) + &failures),
        )?;
    }
    Ok(failures.is_empty())
}
