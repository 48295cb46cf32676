//! `weft trial`: the process that is one side of one experiment. Its member talks to it on standard input and output.

use std::io::stdin;
use std::sync::mpsc::channel;
use std::time::Instant;

use anyhow::{Error, Result, bail};
use rustix::process::{Signal, getpid, kill_process};

use super::session::{SOURCE, Session};
use super::trial::{Death, Fault, Kind, Side, Symptom, Trial};
use super::wire::{Said, receive};
use super::{speed, transfers};
use crate::fabric::{Failure, Op};
use crate::text::print_json;

/// The far side dies with a long message unmatched. The near side's send must then fail, and not hang.
fn outlive(session: &mut Session) -> Result<()> {
    transfers::one(session)?;
    if session.trial.side == Side::Far {
        session.ready()?;
        session.rendezvous()?;
        print_json(&Said::Ended(Ok(session.measured.clone())))?;
        kill_process(getpid(), Signal::KILL)?;
    }
    session.stage = "a send to a peer that was killed".into();
    session.post(Op::SendTagged(SOURCE..SOURCE + speed::LONG, 1))?;
    session.ready()?;
    let start = Instant::now();
    let Err(error) = session.rendezvous().and_then(|_| session.wait()) else {
        bail!("it succeeded, though no receive had matched it");
    };
    let by_timeout = match error.downcast_ref::<Failure>().map(|failure| failure.code) {
        Some(libc::ECONNRESET) => false,
        Some(libc::ETIMEDOUT) => true,
        _ => return Err(error),
    };
    session.measured.death = Some(Death {
        noticed_after_seconds: start.elapsed().as_secs_f64(),
        by_timeout,
    });
    Ok(())
}

fn experiment(session: &mut Session) -> Result<()> {
    session.connect()?;
    match session.trial.kind {
        Kind::Reach | Kind::Speed => speed::measure(session)?,
        Kind::Data | Kind::Break => transfers::all(session)?,
        Kind::Evict => transfers::in_turn(session)?,
        Kind::Kill => return outlive(session),
    }
    // Neither side may close while the other still needs it.
    session.rendezvous().map(drop)
}

fn classify(error: &Error, session: &Session) -> Fault {
    let code = error.downcast_ref::<Failure>().map(|failure| failure.code);
    let symptom = match (error.downcast_ref::<Fault>(), code) {
        (Some(fault), _) => fault.symptom,
        (_, Some(libc::ECONNREFUSED)) => Symptom::Refused,
        (_, Some(libc::ENOMEM)) => Symptom::NoMemory,
        (_, Some(libc::EHOSTUNREACH)) => Symptom::Unreachable,
        (_, Some(libc::ETIMEDOUT)) => session.silence,
        _ => Symptom::TransferFailed,
    };
    Fault::new(symptom, format!("in {}, {error:#}", session.stage))
}

pub fn run_trial() -> Result<()> {
    let trial: Trial = receive(&mut stdin().lock())?;
    let (sender, shared) = channel();
    std::thread::spawn(move || {
        while let Ok(addresses) = receive(&mut stdin().lock()) {
            _ = sender.send(addresses);
        }
        // The member has gone, so nobody else will end this process.
        _ = kill_process(getpid(), Signal::KILL);
    });
    let mut session = match Session::open(trial, shared) {
        Ok(session) => session,
        Err(error) => {
            let fault = Fault::new(Symptom::CannotOpen, format!("{error:#}"));
            return Ok(print_json(&Said::Ended(Err(fault)))?);
        }
    };
    if let Err(error) = experiment(&mut session) {
        print_json(&Said::Ended(Err(classify(&error, &session))))?;
        // Closing would wait for a peer that may be out of reach.
        kill_process(getpid(), Signal::KILL)?;
    }
    let measured = session.measured.clone();
    drop(session);
    Ok(print_json(&Said::Ended(Ok(measured)))?)
}
