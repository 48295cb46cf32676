//! Runs another program to its end, or to a deadline.

use std::process::{Command, Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};

pub fn output(command: &mut Command, limit: Duration) -> Result<Output> {
    let child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    let child = child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let (pid, (sender, receiver)) = (Pid::from_child(&child), std::sync::mpsc::channel());
    std::thread::spawn(move || _ = sender.send(child.wait_with_output()));
    match receiver.recv_timeout(limit) {
        Ok(output) => Ok(output?),
        Err(_) => {
            _ = kill_process(pid, Signal::KILL);
            bail!("it did not finish in {} seconds", limit.as_secs())
        }
    }
}
