//! The `weft` command.

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use weft_cli::{doctor, manual, ping, probe, qualify, replay, stats, text, top};

/// Checks a host for the weft libfabric provider, and explains a job's traffic.
#[derive(Parser)]
#[command(name = "weft", version)]
enum Command {
    Doctor(doctor::Args),
    Top(top::Args),
    Stats(stats::Args),
    Replay(replay::Args),
    Ping(ping::Args),
    Qualify(qualify::Args),
    /// Print the script that completes weft's arguments in a shell
    Completions {
        /// The shell: bash, zsh, fish, elvish or powershell
        #[arg(ignore_case = true, hide_possible_values = true)]
        shell: clap_complete::Shell,
    },
    /// Print a manual page, for scripts/install
    #[command(hide = true)]
    Manual {
        page: manual::Page,
    },
    /// Test one link, for doctor and ping
    #[command(hide = true)]
    Probe {
        role: probe::Role,
        place: weft_cli::buffer::Place,
    },
    /// Carry out the orders on standard input, for qualify
    #[command(hide = true)]
    Member,
    /// Be one side of an experiment, for qualify
    #[command(hide = true)]
    Trial,
}

/// Returns whether what was checked has passed.
fn run(command: Command) -> anyhow::Result<bool> {
    match command {
        Command::Doctor(args) => return doctor::run(&args),
        Command::Ping(args) => return ping::run(&args),
        Command::Qualify(args) => return qualify::run(&args),
        Command::Member => qualify::serve_parent()?,
        Command::Trial => qualify::run_trial()?,
        Command::Replay(args) => replay::run(&args)?,
        Command::Probe { role, place } => probe::run(role, place)?,
        Command::Manual { page } => text::print(&manual::render(page, Command::command()))?,
        Command::Top(args) => top::run(&args)?,
        Command::Stats(args) => stats::run(&args)?,
        Command::Completions { shell } => {
            let (all, mut script) = (Command::command(), Vec::new());
            let public = all
                .get_subcommands()
                .filter(|part| !part.is_hide_set())
                .cloned();
            let mut public = clap::Command::new("weft")
                .version(env!("CARGO_PKG_VERSION"))
                .subcommands(public);
            clap_complete::generate(shell, &mut public, "weft", &mut script);
            text::print(&String::from_utf8(script)?)?
        }
    }
    Ok(true)
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(passed) => u8::from(!passed).into(),
        Err(error)
            if error.downcast_ref().map(std::io::Error::kind) == Some(ErrorKind::BrokenPipe) =>
        {
            0.into()
        }
        Err(error) => {
            eprintln!("weft: {}", text::printable(&format!("{error:#}")));
            2.into()
        }
    }
}
