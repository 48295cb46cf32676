//! A member stands for one host. It surveys the host, and runs the trials that the leader orders as its children.

use std::io::{BufRead, BufReader, Read, Write, stdin, stdout};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use serde::{Deserialize, Serialize};

use super::survey::{Host, key_digest, survey};
use super::trial::{
    Address, Carrier, Counters, Fault, Kind, Measured, Outcome, Side, Symptom, Trial,
};
use super::wire::{Hello, Note, Order, Said, read_line, receive};
use crate::probe::send_line;

/// How much of a trial's standard error is kept, and how much of that is quoted.
const MOST_OUTPUT: u64 = 1 << 20;
const QUOTED_LINES: usize = 3;
const QUOTED_CHARACTERS: usize = 400;

/// What a member that the leader has started itself reads first. It never comes from the meeting port.
#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub variables: Vec<(String, String)>,
    pub longest_silence: Duration,
}

struct Ending {
    result: Option<Result<Measured, Fault>>,
    output: String,
}

enum Event {
    Order(Result<Order>),
    Share(Side, Vec<Address>),
    Ended(Side, Ending),
}

struct Running {
    child: Child,
    is_stopped: bool,
    /// The experiment has it kill itself.
    is_victim: bool,
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
    }
}

fn watch(side: Side, child: &mut Child, events: SyncSender<Event>) -> Option<()> {
    let (mut said, mut errors) = (BufReader::new(child.stdout.take()?), child.stderr.take()?);
    let id = Pid::from_child(child);
    let errors = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        _ = errors.by_ref().take(MOST_OUTPUT).read_to_end(&mut bytes);
        _ = std::io::copy(&mut errors, &mut std::io::sink());
        bytes
    });
    std::thread::spawn(move || {
        let (mut result, mut stray) = (None, Vec::new());
        while let Ok(line) = read_line(&mut said) {
            match serde_json::from_slice(&line) {
                Ok(Said::Share(addresses)) => _ = events.send(Event::Share(side, addresses)),
                Ok(Said::Ended(ended)) => result = Some(ended),
                Err(_) => stray = line,
            }
        }
        let output = [errors.join().unwrap_or_default(), stray].concat();
        let output = String::from_utf8_lossy(&output).into();
        // A driver can hold a process for ever after its output has closed, and the member must still take orders.
        _ = waitid(
            WaitId::Pid(id),
            WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
        );
        _ = events.send(Event::Ended(side, Ending { result, output }));
    });
    Some(())
}

fn start(trial: &Trial, host: &Host, events: SyncSender<Event>) -> Result<Running> {
    let rail = trial
        .rail
        .map(|at| host.rails.get(at).context("there is no such rail"));
    let folder = host
        .plugin_folder
        .as_ref()
        .filter(|_| trial.carrier != Carrier::Rxm);
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg("trial")
        .envs(trial.variables(rail.transpose()?))
        .envs(folder.map(|folder| ("FI_PROVIDER_PATH", folder)))
        .env_remove("FI_WEFT_TRACE")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut running = Running {
        child: command.spawn().context("cannot start a process")?,
        is_stopped: false,
        is_victim: (trial.kind, trial.side) == (Kind::Kill, Side::Far),
    };
    running.tell(trial);
    watch(trial.side, &mut running.child, events).context("the process has no output")?;
    Ok(running)
}

impl Running {
    /// If the process has gone, its ending says why.
    fn tell(&mut self, value: &impl Serialize) {
        if let Some(input) = &self.child.stdin {
            _ = send_line(input, value);
        }
    }

    fn outcome(mut self, Ending { result, output }: Ending) -> Outcome {
        let status = self.child.wait();
        // A job's processes would crash or hang in exiting too.
        let has_exited = self.is_victim || status.as_ref().is_ok_and(|status| status.success());
        let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        let mut fault = match result {
            Some(Ok(measured)) if has_exited => {
                let mut counters = Counters::default();
                for report in crate::reports::read(output.as_bytes()).unwrap_or_default() {
                    counters.add(&report.into());
                }
                return Ok((measured, counters));
            }
            Some(Err(fault)) => fault,
            _ if self.is_stopped => Fault::new(Symptom::Stopped, "it did not end in time"),
            _ => Fault::new(Symptom::Crashed, format!("the process ended with {status}")),
        };
        let lines = output.lines().map(str::trim);
        let complaints = lines.filter(|line| !line.is_empty() && !line.contains("weft_stats"));
        for line in complaints.rev().take(QUOTED_LINES) {
            let line = line.trim_start_matches("weft: ").chars();
            fault.detail += &format!(" [{}]", String::from_iter(line.take(QUOTED_CHARACTERS)));
        }
        Err(fault)
    }
}

/// Carries out orders until it is told to leave.
pub fn serve(
    mut input: impl BufRead + Send + 'static,
    mut output: impl Write,
    longest_silence: Duration,
) -> Result<()> {
    let (sender, events) = sync_channel(16);
    let orders = sender.clone();
    std::thread::spawn(move || while orders.send(Event::Order(receive(&mut input))).is_ok() {});
    let gone = |error: Error| {
        anyhow!("the first rank of weft qualify has gone; see what it printed ({error})")
    };
    let (mut host, mut running) = (Host::default(), [None::<Running>, None]);
    let mut is_surveyed = false;
    loop {
        let note = match events
            .recv_timeout(longest_silence)
            .map_err(|error| gone(error.into()))?
        {
            Event::Order(order) => match order.map_err(gone)? {
                Order::Survey { salt, patience } => {
                    // Digests with several salts would give the job key away.
                    anyhow::ensure!(!is_surveyed, "the first rank's orders make no sense");
                    is_surveyed = true;
                    host = survey(patience);
                    let (host, key_digest) = (Box::new(host.clone()), key_digest(salt));
                    Some(Note::Surveyed { host, key_digest })
                }
                Order::Start(trial) => {
                    let place = &mut running[trial.side as usize];
                    anyhow::ensure!(place.is_none(), "the first rank's orders make no sense");
                    let started = start(&trial, &host, sender.clone());
                    started
                        .map(|child| *place = Some(child))
                        .err()
                        .map(|error| {
                            let fault = Fault::new(Symptom::CannotOpen, format!("{error:#}"));
                            Note::Done(trial.side, Box::new(Err(fault)))
                        })
                }
                Order::Share(side, addresses) => {
                    if let Some(child) = &mut running[side as usize] {
                        child.tell(&addresses);
                    }
                    None
                }
                Order::Stop => {
                    for one in running.iter_mut().flatten() {
                        one.is_stopped = true;
                        _ = one.child.kill();
                    }
                    None
                }
                Order::Leave => return Ok(()),
                Order::Refused(cause) => bail!("the first rank has refused this one: {cause}"),
            },
            Event::Share(side, addresses) => Some(Note::Share(side, addresses)),
            Event::Ended(side, ending) => running[side as usize]
                .take()
                .map(|child| Note::Done(side, Box::new(child.outcome(ending)))),
        };
        if let Some(note) = note {
            send_line(&mut output, &note).map_err(gone)?;
        }
    }
}

/// `weft member`: serves the leader that has started this process, here or through a remote shell.
pub fn serve_parent() -> Result<()> {
    let mut input = BufReader::new(stdin());
    let welcome: Welcome = receive(&mut input)?;
    for (name, value) in &welcome.variables {
        // SAFETY: the process has no other thread yet.
        unsafe { std::env::set_var(name, value) };
    }
    // The shell's start-up files may have left a line unfinished.
    println!();
    send_line(stdout(), &Hello::new(0, ""))?;
    serve(input, stdout(), welcome.longest_silence)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_has_not_ended_when_only_its_output_has() {
        let mut child = Command::new("sh")
            .args(["-c", "exec sleep 60 >&- 2>&-"])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (sender, events) = sync_channel(1);
        watch(Side::Far, &mut child, sender).unwrap();
        let early = events.recv_timeout(Duration::from_millis(300));
        child.kill().unwrap();
        assert!(early.is_err());
        let ending = events.recv_timeout(Duration::from_secs(60));
        assert!(matches!(ending, Ok(Event::Ended(Side::Far, _))));
        assert!(!child.wait().unwrap().success());
    }

    #[test]
    fn a_trial_that_passes_and_then_crashes_has_failed() {
        let symptom = |script, is_victim| {
            let running = Running {
                child: Command::new("sh").args(["-c", script]).spawn().unwrap(),
                is_stopped: false,
                is_victim,
            };
            let (result, output) = (Some(Ok(Measured::default())), String::new());
            let outcome = running.outcome(Ending { result, output });
            outcome.err().map(|fault| fault.symptom)
        };
        assert_eq!(symptom("exit 0", false), None);
        assert_eq!(symptom("kill -KILL $$", false), Some(Symptom::Crashed));
        assert_eq!(symptom("kill -KILL $$", true), None);
    }
}
