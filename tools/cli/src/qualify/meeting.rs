//! How members reach the leader: through pipes to a process that it starts, or by a launcher's ranks calling its port.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use super::args::Args;
use super::finding::{Finding, Severity, some_of};
use super::launcher::Place;
use super::member::{self, Welcome};
use super::wire::{Hello, Order, read_line, receive};
use crate::probe::send_line;
use crate::text::printable;

/// For one attempt to connect, a caller's first line, or a write.
const SOCKET_PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(50);

pub struct Arrival {
    pub hello: Hello,
    pub input: Box<dyn BufRead + Send>,
    pub output: Box<dyn Write + Send>,
}

/// Kills those that have not ended soon after their input has closed.
#[derive(Default)]
pub struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(2);
        for child in &mut self.0 {
            while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
                std::thread::sleep(PAUSE / 10);
            }
            _ = child.kill();
        }
    }
}

#[derive(Default)]
pub struct Meeting {
    /// In the order of the hosts or ranks.
    pub arrivals: Vec<Arrival>,
    pub absences: Vec<Finding>,
    pub children: Children,
}

/// Reports the member's arrival, or what was said in its place.
fn await_member(
    mut child: Child,
    welcome: &Welcome,
    at: usize,
    news: Sender<(usize, Result<Arrival>)>,
) -> Result<Child> {
    let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let (Some(mut output), Some(input), Some(mut errors)) = pipes else {
        return Err(anyhow!("the process has no pipes"));
    };
    let welcome = serde_json::to_value(welcome)?;
    let complaints = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        _ = errors.by_ref().take(1000).read_to_end(&mut bytes);
        _ = std::io::copy(&mut errors, &mut std::io::sink());
        String::from_utf8_lossy(&bytes)
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    });
    std::thread::spawn(move || {
        _ = send_line(&mut output, &welcome);
        let mut input = Box::new(BufReader::new(input));
        // A login may print a banner first.
        while let Ok(line) = read_line(&mut input) {
            if let Ok(hello) = serde_json::from_slice(&line) {
                let output = Box::new(output);
                _ = news.send((
                    at,
                    Ok(Arrival {
                        hello,
                        input,
                        output,
                    }),
                ));
                return;
            }
        }
        let said = complaints.join().unwrap_or_default();
        _ = news.send((at, Err(anyhow!("weft did not start: {said}"))));
    });
    Ok(child)
}

/// Starts a member on each host by remote shell, or with no hosts one here.
pub fn start(args: &Args, hosts: &[String]) -> Result<Meeting> {
    let own = std::env::current_exe()?;
    let mut commands = Vec::new();
    for host in hosts {
        let mut words = args.remote_shell.split_whitespace();
        let mut command = Command::new(
            words
                .next()
                .context("--remote-shell is empty; it takes a command such as ssh")?,
        );
        let line = format!("{} member", crate::mpi::quote(&own.to_string_lossy()));
        command.args(words).arg(host).arg(line);
        commands.push(command);
    }
    if hosts.is_empty() {
        commands.push(Command::new(own));
        commands[0].arg("member");
    }
    // They go through the pipe, since other users can read a command line.
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| name.starts_with("FI_") || name == "LD_LIBRARY_PATH");
    let welcome = Welcome {
        variables: variables.collect(),
        longest_silence: args.longest_silence(),
    };

    let (mut meeting, (sender, news)) = (Meeting::default(), channel());
    for (at, command) in commands.iter_mut().enumerate() {
        let child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let child = child.map_err(|error| {
            anyhow!(
                "cannot run {}: {error}; install it, or name another with --remote-shell",
                command.get_program().display()
            )
        })?;
        meeting
            .children
            .0
            .push(await_member(child, &welcome, at, sender.clone())?);
    }
    drop(sender);
    let silent = |_| Err(anyhow!("weft did not start in {} seconds", args.wait));
    let mut results: Vec<_> = commands.iter().map(silent).collect();
    let deadline = Instant::now() + args.wait();
    while let Ok((at, result)) =
        news.recv_timeout(deadline.saturating_duration_since(Instant::now()))
    {
        results[at] = result;
    }
    let remedy = "check that the remote shell logs in with no password, and that weft has the same path on every host";
    for (at, result) in results.into_iter().enumerate() {
        match result {
            Ok(arrival) => meeting.arrivals.push(arrival),
            Err(cause) => {
                let absence = Finding::new(Severity::Failed, "start", cause.to_string(), remedy);
                meeting.absences.push(absence.on(hosts.get(at)));
            }
        }
    }
    Ok(meeting)
}

fn prepare(socket: &TcpStream) -> std::io::Result<BufReader<TcpStream>> {
    socket.set_nodelay(true)?;
    socket.set_write_timeout(Some(SOCKET_PATIENCE))?;
    Ok(BufReader::new(socket.try_clone()?))
}

fn greet(socket: TcpStream) -> Result<Arrival> {
    let mut input = Box::new(prepare(&socket)?);
    socket.set_read_timeout(Some(SOCKET_PATIENCE))?;
    let hello = receive(&mut input)?;
    socket.set_read_timeout(None)?;
    let output = Box::new(socket);
    Ok(Arrival {
        hello,
        input,
        output,
    })
}

/// As rank 0, admits the other ranks. The port closes once they are all there.
pub fn host(args: &Args, place: &Place) -> Result<Meeting> {
    let addresses: &[IpAddr] = match place.first {
        Some(_) => &[Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
        None => &[Ipv4Addr::LOCALHOST.into()],
    };
    let places: Vec<_> = addresses
        .iter()
        .map(|ip| SocketAddr::new(*ip, args.port))
        .collect();
    let listener = TcpListener::bind(&places[..]).with_context(|| {
        format!(
            "cannot listen on port {}; choose another with --port",
            args.port
        )
    })?;
    listener.set_nonblocking(true)?;
    let deadline = Instant::now() + args.wait();
    let mut meeting = start(args, &[])?;

    let (mut missing, (sender, callers)) = (BTreeSet::from_iter(1..place.size), channel());
    while !missing.is_empty() && Instant::now() < deadline {
        match listener.accept() {
            Ok((socket, from)) => {
                // Each caller has a thread, so that a silent one holds up nobody.
                let sender = sender.clone();
                _ = std::thread::Builder::new()
                    .spawn(move || _ = sender.send((from, greet(socket))));
            }
            Err(_) => std::thread::sleep(PAUSE),
        }
        for (from, caller) in callers.try_iter() {
            let admitted = caller.and_then(|mut caller| {
                let cause = if caller.hello.token != place.token {
                    "it belongs to another job, or has another WEFT_QUALIFY_TOKEN; give each job its own --port"
                } else if !missing.remove(&caller.hello.rank) {
                    "its rank is taken, or is beyond the job's size"
                } else {
                    return Ok(caller);
                };
                _ = send_line(&mut caller.output, &Order::Refused(cause.into()));
                Err(anyhow!(cause))
            });
            match admitted {
                Ok(arrival) => meeting.arrivals.push(arrival),
                Err(cause) => eprintln!("weft: ignoring {from}: {}", printable(&cause.to_string())),
            }
        }
    }
    meeting.arrivals.sort_by_key(|arrival| arrival.hello.rank);
    if !missing.is_empty() {
        let ranks: Vec<_> = missing.iter().map(|rank| format!("rank {rank}")).collect();
        let cause = format!("{} did not join in {} seconds", some_of(&ranks), args.wait);
        let remedy = format!(
            "see what they printed, and check that they reach TCP port {} of rank 0's host; --first and --port choose another way",
            args.port
        );
        meeting
            .absences
            .push(Finding::new(Severity::Failed, "start", cause, &remedy));
    }
    Ok(meeting)
}

/// As any other rank, calls rank 0 and serves it.
pub fn join(args: &Args, place: &Place) -> Result<()> {
    let (first, deadline) = (
        place.first.as_deref().unwrap_or("127.0.0.1"),
        Instant::now() + args.wait(),
    );
    let places: Vec<_> = (first, args.port)
        .to_socket_addrs()
        .with_context(|| {
            format!(
                "cannot resolve {first:?}; give rank 0's name or address, with no port, in --first"
            )
        })?
        .collect();
    ensure!(
        !places.is_empty(),
        "{first:?} has no address; give one in --first"
    );
    for address in places.iter().cycle() {
        match TcpStream::connect_timeout(address, SOCKET_PATIENCE.min(args.wait())) {
            Ok(socket) => {
                send_line(&socket, &Hello::new(place.rank, &place.token))?;
                return member::serve(prepare(&socket)?, &socket, args.longest_silence());
            }
            Err(error) => ensure!(
                Instant::now() < deadline,
                "rank {} cannot reach rank 0 at {address}: {error}; name its host in --first, and check that a firewall allows --port",
                place.rank
            ),
        }
        std::thread::sleep(4 * PAUSE);
    }
    Ok(())
}
