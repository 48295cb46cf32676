//! Reads the reports that endpoints write under `FI_WEFT_STATS`.

use std::io::BufRead;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use weft_rdm::stats::{FORMAT, Report};

use crate::input;

pub const LONGEST_LINE: usize = 64 << 20;
const START: &str = "{\"weft_stats\":";

/// The report in a line, whatever a launcher has put before or after it.
fn parse(line: &str) -> Result<Option<Report>> {
    let Some(at) = line.find(START) else { return Ok(None) };
    // The number comes first, since a newer report may not parse.
    let digits = line[at + START.len()..].trim_start().split(|one: char| !one.is_ascii_digit()).next();
    let format: u64 = digits.unwrap_or_default().parse().context("the report has no format number")?;
    ensure!(
        format == u64::from(FORMAT),
        "the report is in format {format}, but this weft reads format {FORMAT}; use the weft that came with the job's plugin"
    );
    let report = serde_json::Deserializer::from_str(&line[at..]).into_iter().next().transpose();
    report.context("the report is cut or mixed with other output; set FI_WEFT_STATS to a folder to avoid that")
}

pub fn read(input: impl BufRead) -> Result<Vec<Report>> {
    let mut reports = Vec::new();
    input::lines(input, LONGEST_LINE, |line, _| Ok(reports.extend(parse(line)?)))?;
    Ok(reports)
}

/// The reports in a folder, a log or standard input.
pub fn load(path: &Path) -> Result<Vec<Report>> {
    let files = if path.is_dir() { input::files(path, "json", "FI_WEFT_STATS")? } else { vec![path.into()] };
    let mut reports = Vec::new();
    for file in files {
        reports.extend(read(input::open(&file)?).with_context(|| input::name(&file))?);
    }
    ensure!(
        !reports.is_empty(),
        "{} has no weft reports; run the job with FI_WEFT_STATS=1 and keep its standard error, or run weft doctor to see whether it uses weft",
        input::name(path)
    );
    Ok(in_order(reports))
}

/// By rank, with each endpoint once.
pub fn in_order(mut reports: Vec<Report>) -> Vec<Report> {
    reports.sort_by(|a, b| (a.rank, a.pid, &a.name).cmp(&(b.rank, b.pid, &b.name)));
    reports.dedup_by(|a, b| a.name == b.name);
    reports
}
