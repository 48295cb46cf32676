//! Reads the reports that endpoints write under `FI_WEFT_STATS`.

use std::collections::BTreeSet;
use std::io::BufRead;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Deserializer, Value};
use weft_rdm::stats::{FORMAT, PARTIAL_EXTENSION, Report};

use crate::input;
use crate::text::printable;

pub const LONGEST_LINE: usize = 64 << 20;
const KEY: &str = "\"weft_stats\":";

fn from_json(report: Value) -> Result<Report> {
    // The number comes first, since a newer report may not parse.
    let format = &report["weft_stats"];
    let format = format
        .as_u64()
        .with_context(|| format!("the report has {format} for its format number"))?;
    ensure!(
        format == u64::from(FORMAT),
        "the report is in format {format}, but this weft reads format {FORMAT}; use the weft that came with the job's plugin"
    );
    serde_json::from_value(report).context("the report has been altered; use it as weft wrote it")
}

/// The reports in a line, whatever a launcher has put before, between or after them.
fn in_line(line: &str) -> impl Iterator<Item = Result<Report>> {
    line.match_indices(KEY).filter(|(at, _)| line[..*at].ends_with('{')).map(|(at, _)| {
        let report = Deserializer::from_str(&line[at - 1..]).into_iter().next().transpose();
        let cut = "the report is cut or mixed with other output; set FI_WEFT_STATS to a folder to avoid that";
        from_json(report.context(cut)?.unwrap_or_default())
    })
}

/// The reports in JSON that a tool has indented, sorted or gathered into an array.
fn in_document(text: &str) -> Result<Vec<Report>> {
    let mut reports = Vec::new();
    for value in Deserializer::from_str(text).into_iter() {
        match value? {
            Value::Array(values) => reports.extend(values),
            value => reports.push(value),
        }
    }
    reports
        .into_iter()
        .filter(|value| value.get("weft_stats").is_some())
        .map(from_json)
        .collect()
}

pub fn read(input: impl BufRead) -> Result<Vec<Report>> {
    let (mut reports, mut keys, mut document) = (Vec::new(), 0, Some(String::new()));
    input::lines(input, LONGEST_LINE, |line, _| {
        keys += line.matches(KEY).count();
        document = document
            .take()
            .filter(|text| text.len() + line.len() <= LONGEST_LINE)
            .map(|text| text + line + "\n");
        for report in in_line(line) {
            reports.push(report?);
        }
        Ok(())
    })?;
    if reports.len() == keys {
        return Ok(reports);
    }
    let advice = "keep each report on one line, as weft wrote it";
    let document = document
        .with_context(|| format!("it has reformatted reports, and is over 64 MiB; {advice}"))?;
    in_document(&document)
        .with_context(|| format!("it has reformatted reports that cannot be read; {advice}"))
}

/// The reports in a folder, a log or standard input.
pub fn load(path: &Path) -> Result<Vec<Report>> {
    let mut files = if path.is_dir() {
        input::files(path, &["json", PARTIAL_EXTENSION], "FI_WEFT_STATS")?
    } else {
        vec![path.into()]
    };
    let mut reports = Vec::new();
    let (mut listed, mut has_missed) = (BTreeSet::from_iter(files.clone()), false);
    loop {
        if files.is_empty() && std::mem::take(&mut has_missed) {
            files = input::files(path, &["json"], "FI_WEFT_STATS")?;
            files.retain(|file| listed.insert(file.clone()));
        }
        let Some(file) = files.pop() else { break };
        let input = match input::open(&file) {
            // The endpoint has closed since the folder was listed, and has written its last report.
            Err(_)
                if file != path
                    && file.extension() == Some(PARTIAL_EXTENSION.as_ref())
                    && !file.exists() =>
            {
                has_missed = true;
                continue;
            }
            other => other?,
        };
        let found = read(input).with_context(|| input::name(&file))?;
        if found.is_empty() && file != path {
            eprintln!(
                "weft: skipping {}, which has no report",
                printable(&input::name(&file))
            );
        }
        reports.extend(found);
    }
    ensure!(
        !reports.is_empty(),
        "{} has no weft reports; run the job with FI_WEFT_STATS=1 and keep its standard error, or run weft doctor to see whether it uses weft",
        input::name(path)
    );
    Ok(in_order(reports))
}

/// By user, job and rank, with each endpoint once. Its last report goes before one that it saved while it was open.
pub fn in_order(mut reports: Vec<Report>) -> Vec<Report> {
    fn place(report: &Report) -> impl Ord {
        // Shorter ids first, which puts numbers in their order.
        let job = report.job.as_ref().map(|job| (job.len(), job));
        (
            report.uid,
            job,
            report.rank,
            report.pid,
            &report.name,
            report.open,
        )
    }
    reports.sort_by(|a, b| place(a).cmp(&place(b)));
    reports.dedup_by(|a, b| (a.uid, &a.name) == (b.uid, &b.name));
    reports
}

/// Keeps the reports of one job, if one is named.
pub fn keep_job(reports: &mut Vec<Report>, job: Option<&str>) {
    if let Some(job) = job {
        reports.retain(|report| report.job.as_deref() == Some(job.trim()));
    }
}
