//! Measures the pure connection cache on a large synthetic job. `docs/cache.md` has the method.
//!
//!     cargo run --release -p weft-sim --example experiment -- [ENDPOINTS [FOLDER [WORD...]]]
//!
//! It adds a row to `FOLDER/cache-ENDPOINTS.tsv` after each run and skips the rows that are there, so it can be
//! interrupted. Words such as `tasks 32 lru-m on` pick the runs that have them all. It then prints the table and
//! draws `FOLDER/cache-ENDPOINTS.svg`.

mod heap;
mod plot;
mod workload;

use std::error::Error;
use std::path::PathBuf;

use weft_rdm::Policy;
use workload::{CAPS, Pattern, Setup};

const COLUMNS: [&str; 9] = [
    "pattern",
    "cap",
    "policy",
    "overlap",
    "connections",
    "connecting ms",
    "draining ms",
    "run ms",
    "peak connections",
];

fn setups() -> Vec<Setup> {
    let mut all = Vec::new();
    for overlap in [true, false] {
        for (pattern, cap) in Pattern::ALL
            .into_iter()
            .flat_map(|pattern| CAPS.map(|cap| (pattern, cap)))
        {
            all.extend([Policy::Lru, Policy::LruM].map(|policy| Setup {
                pattern,
                cap,
                policy,
                overlap,
            }));
        }
    }
    all
}

/// The first cells of a setup's row.
fn key(setup: Setup) -> String {
    let overlap = if setup.overlap { "on" } else { "off" };
    format!(
        "{}\t{}\t{}\t{overlap}\t",
        setup.pattern.label(),
        setup.cap,
        setup.policy
    )
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let endpoints = args
        .next()
        .map_or(Some(8192), |text| text.parse::<usize>().ok());
    let endpoints = endpoints.filter(|count| count.is_power_of_two() && *count >= 128);
    let endpoints = endpoints.ok_or("ENDPOINTS must be a power of two, from 128")?;
    let folder = PathBuf::from(args.next().unwrap_or("target/experiment".into()));
    let words: Vec<_> = args.collect();
    std::fs::create_dir_all(&folder)?;
    let path = folder.join(format!("cache-{endpoints}.tsv"));
    let mut table = std::fs::read_to_string(&path).unwrap_or(COLUMNS.join("\t") + "\theap MiB\n");

    let mut missing = setups();
    missing.retain(|setup| {
        words
            .iter()
            .all(|word| key(*setup).split('\t').any(|cell| cell == word))
    });
    if missing.is_empty() {
        return Err(format!("no run has all of {words:?}").into());
    }
    missing.retain(|setup| !table.contains(&key(*setup)));
    for (index, setup) in missing.iter().enumerate() {
        eprintln!(
            "run {} of {}: {}",
            index + 1,
            missing.len(),
            key(*setup).replace('\t', " ")
        );
        let (result, heap) = heap::peak_during(|| workload::run(endpoints, *setup));
        let (events, time, peak) = result?;
        let mean = |total: u64| total as f64 / endpoints as f64;
        // A connection is opened at one end and has two.
        table += &format!(
            "{}{:.1}\t{:.1}\t{:.1}\t{:.1}\t{peak}\t{}\n",
            key(*setup),
            mean(2 * events.connections_opened),
            mean(events.connecting_ns) / 1e6,
            mean(events.draining_ns) / 1e6,
            time.as_nanos() as f64 / 1e6,
            heap >> 20,
        );
        std::fs::write(&path, &table)?;
    }

    for (index, line) in table.lines().enumerate() {
        println!("| {} |", line.replace('\t', " | "));
        if index == 0 {
            println!("{}|", "|---".repeat(line.split('\t').count()));
        }
    }
    let cell = |setup, column| {
        table
            .lines()
            .find(|line| line.starts_with(&key(setup)))?
            .split('\t')
            .nth(column)?
            .parse()
            .ok()
    };
    std::fs::write(path.with_extension("svg"), plot::draw(endpoints, cell))?;
    Ok(())
}
