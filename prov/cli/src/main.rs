//! The `weft` command.

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use weft_cli::{stats, text, top};

/// Checks a host for the weft libfabric provider, and explains a job's traffic.
#[derive(Parser)]
#[command(name = "weft", version)]
enum Command {
    Top(top::Args),
    Stats(stats::Args),
    /// Print the script that completes weft's arguments in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn run(command: Command) -> anyhow::Result<bool> {
    match command {
        Command::Top(args) => top::run(&args)?,
        Command::Stats(args) => stats::run(&args)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "weft", &mut script);
            text::print(&String::from_utf8(script)?)?
        }
    }
    Ok(true)
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(passed) => u8::from(!passed).into(),
        Err(error) if error.downcast_ref().map(std::io::Error::kind) == Some(ErrorKind::BrokenPipe) => 0.into(),
        Err(error) => {
            eprintln!("weft: {}", text::printable(&format!("{error:#}")));
            2.into()
        }
    }
}
