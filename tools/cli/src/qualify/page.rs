//! The report as one page, with no script and nothing to fetch. All text passes through [`markup`].

use super::diagnosis::{Usual, bandwidth, latency};
use super::experiment::{PairResult, Results, Status};
use super::finding::{Finding, Severity};
use super::report::{Curve, Report, beside_rxm};
use super::survey::{Host, Rail};
use super::trial::{Carrier, Kind, Point};
use crate::svg::{self, Scale, Series};
use crate::text::{magnitude, markup, microseconds, percent, plural, size};

/// A path's table has this many pairs, the worst first.
const MOST_PAIRS: usize = 40;

/// Each row has a class. A heading that starts with `>` is aligned to the right, with its column.
fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = (&'static str, [String; N])>,
) -> String {
    let line = |tag: &str, class: &str, cells: [String; N]| {
        let cell = |(heading, text): (&&str, String)| {
            let class = if heading.starts_with('>') {
                " class='right'"
            } else {
                ""
            };
            format!("<{tag}{class}>{}</{tag}>", markup(&text))
        };
        format!(
            "<tr class='{class}'>{}</tr>\n",
            String::from_iter(headings.iter().zip(cells).map(cell))
        )
    };
    let top = line(
        "th",
        "",
        headings.map(|heading| heading.trim_start_matches('>').into()),
    );
    let rows: String = rows
        .into_iter()
        .map(|(class, cells)| line("td", class, cells))
        .collect();
    format!("<div class='table'><table>\n{top}{rows}</table></div>\n")
}

fn note(text: &str) -> String {
    format!("<p class='note'>{}</p>\n", markup(text))
}

fn folded(title: &str, is_open: bool, body: &str) -> String {
    let open = if is_open { " open" } else { "" };
    format!(
        "<details{open}><summary>{}</summary>\n{body}</details>\n",
        markup(title)
    )
}

fn finding(one: &Finding) -> String {
    let [title, cause, remedy] = [&one.title(), &one.cause, &one.remedy].map(|text| markup(text));
    format!(
        "<div class='finding {0:?}'><b>{0:?}: {title}</b><dl><dt>Cause</dt><dd>{cause}</dd><dt>Remedy</dt><dd>{remedy}</dd></dl></div>\n",
        one.severity
    )
}

fn colour(curve: &Curve) -> &'static str {
    match (curve.carrier, curve.rail) {
        (Carrier::Rxm, _) => "#d9730d",
        (Carrier::Tcp, _) => "#7a828e",
        (Carrier::Shm, _) => "#1b9e77",
        (_, Some(_)) => "#56b4e9",
        (_, None) => "#14509b",
    }
}

fn speed(curves: &[Curve]) -> String {
    if curves.is_empty() {
        return String::new();
    }
    let chart = |title, scale, value: fn(&Point) -> f64| {
        let series = |curve: &Curve| Series {
            name: curve.name.clone(),
            colour: colour(curve),
            points: curve
                .points
                .iter()
                .map(|point| (point.bytes as u64, value(point)))
                .collect(),
        };
        svg::curves(title, scale, &Vec::from_iter(curves.iter().map(series)))
    };
    let charts = [
        chart("Latency (lower is better)", Scale::Microseconds, |point| {
            point.latency_us
        }),
        chart("Messages a second", Scale::Count, |point| {
            point.messages_per_second
        }),
        chart("Bytes a second", Scale::Bytes, |point| {
            point.bytes_per_second
        }),
    ];
    let key = |curve: &Curve| {
        format!(
            "<span><i style='background:{}'></i>{}</span>",
            colour(curve),
            markup(&curve.name)
        )
    };
    let figures = curves.iter().flat_map(|curve| {
        curve.points.iter().map(|point| {
            let cells = [
                curve.name.clone(),
                size(point.bytes as u64),
                microseconds(point.latency_us),
                magnitude(point.messages_per_second) + "/s",
                size(point.bytes_per_second as u64) + "/s",
            ];
            ("", cells)
        })
    });
    table(
        Curve::HEADINGS,
        curves.iter().filter_map(|curve| Some(("", curve.row()?))),
    ) + &beside_rxm(curves).as_deref().map(note).unwrap_or_default()
        + &format!(
            "<p class='legend'>{}</p>\n<div class='charts'>{}</div>\n",
            String::from_iter(curves.iter().map(key)),
            charts.concat()
        )
        + &note(
            "Medians over the pairs of hosts, by message size, on logarithmic axes. Pinned memory is the kernel's count for one process with one peer.",
        )
        + &folded(
            "Every figure",
            false,
            &table(
                ["path", ">size", ">latency", ">rate", ">bandwidth"],
                figures,
            ),
        )
}

fn experiments(all: &[Results]) -> String {
    if all.is_empty() {
        return note("None was run, since too few hosts passed the check of their set-up.");
    }
    let row = |one: &Results| {
        let class = match one.status {
            Status::Passed => "",
            Status::Failed => "bad",
            Status::Skipped => "skipped",
        };
        (
            class,
            [
                one.status.label().into(),
                one.name.clone(),
                one.summary.clone(),
                format!("{:.1} s", one.seconds),
            ],
        )
    };
    table(
        ["result", "experiment", "what it showed", ">time"],
        all.iter().map(row),
    )
}

fn pairs(results: &Results) -> String {
    let (usual, mut all) = (Usual::of(results), Vec::from_iter(&results.pairs));
    all.sort_by(|a, b| bandwidth(a).total_cmp(&bandwidth(b)));
    all.sort_by_key(|one| !usual.is_slow(one));
    let row = |one: &&PairResult| match one.fault {
        Some(_) => (
            "bad",
            [one.label(), String::new(), String::new(), "failed".into()],
        ),
        None => {
            let cells = [
                one.label(),
                microseconds(latency(one)),
                size(bandwidth(one) as u64) + "/s",
                percent(bandwidth(one) / usual.bandwidth),
            ];
            (if usual.is_slow(one) { "slow" } else { "" }, cells)
        }
    };
    let rows: Vec<_> = all.iter().take(MOST_PAIRS).map(row).collect();
    let mut title = format!(
        "{}: {}",
        results.experiment.path(),
        plural(all.len(), "pair", "pairs")
    );
    if all.len() > MOST_PAIRS {
        title += &format!(", of which these are the {MOST_PAIRS} slowest");
    }
    let is_open = rows.len() <= 3 || rows.iter().any(|(class, _)| !class.is_empty());
    folded(
        &title,
        is_open,
        &table(
            [
                "pair",
                ">8-byte latency",
                ">1 MiB bandwidth",
                ">of the usual",
            ],
            rows,
        ),
    )
}

fn rail(rail: &Rail) -> String {
    let mtu = rail
        .mtu
        .map(|mtu| format!(", MTU {mtu}"))
        .unwrap_or_default();
    let card = format!("{} {}", rail.driver, rail.firmware);
    format!(
        "{} ({}, {}, {} Gb/s{mtu})",
        rail.name(),
        card.trim(),
        rail.fabric,
        f64::from(rail.megabits) / 1e3
    )
}

/// Hosts that are alike share a row.
fn hosts(report: &Report) -> String {
    let facts = |host: &Host| {
        let settings = host
            .settings
            .iter()
            .map(|(name, value)| format!("{name}={value}"));
        let key = host
            .job_key_group
            .map(|group| format!("job key number {group}"));
        [
            String::new(),
            format!("{} {}", host.kernel, host.architecture),
            host.libfabric.clone(),
            host.links.join(", "),
            Vec::from_iter(host.rails.iter().map(rail)).join("; "),
            host.locked_memory_limit.map_or("unlimited".into(), size),
            Vec::from_iter(settings.chain(key)).join("; "),
        ]
    };
    let failures = report
        .findings
        .iter()
        .filter(|one| one.severity == Severity::Failed);
    let failed: std::collections::BTreeSet<_> = failures.flat_map(|one| &one.hosts).collect();
    let mut rows: Vec<(&str, [String; 7])> = Vec::new();
    for host in &report.hosts {
        let class = if failed.contains(&host.name) {
            "bad"
        } else {
            ""
        };
        let mut cells = if host.kernel.is_empty() {
            Default::default()
        } else {
            facts(host)
        };
        match rows
            .iter_mut()
            .find(|row| row.0 == class && row.1[1..] == cells[1..])
        {
            Some((_, known)) => known[0] += &format!(", {}", host.name),
            None => {
                cells[0] = host.name.clone();
                rows.push((class, cells));
            }
        }
    }
    table(
        [
            "hosts",
            "kernel",
            "libfabric",
            "links",
            "rails",
            "locked memory",
            "settings",
        ],
        rows,
    )
}

fn date(seconds: u64) -> String {
    // SAFETY: the structure is plain data, and both pointers are valid for the call.
    let time = unsafe {
        let mut time = std::mem::zeroed();
        libc::gmtime_r(&(seconds as libc::time_t), &mut time);
        time
    };
    let (year, month) = (time.tm_year + 1900, time.tm_mon + 1);
    format!(
        "{year}-{month:02}-{:02} {:02}:{:02} UTC",
        time.tm_mday, time.tm_hour, time.tm_min
    )
}

pub fn render(report: &Report) -> String {
    let is_reach = |one: &&Results| one.experiment.kind == Kind::Reach && !one.pairs.is_empty();
    let limits = report
        .limits
        .iter()
        .map(|limit| format!("<li>{}</li>\n", markup(limit)));
    let sections = [
        ("Findings", report.findings.iter().map(finding).collect()),
        ("Speed", speed(&report.curves)),
        ("Experiments", experiments(&report.experiments)),
        (
            "Paths",
            report
                .experiments
                .iter()
                .filter(is_reach)
                .map(pairs)
                .collect(),
        ),
        ("Hosts", hosts(report)),
        (
            "What this run does not show",
            format!("<ul>\n{}</ul>\n", String::from_iter(limits)),
        ),
    ];
    let body: String = (sections.iter().filter(|(_, body)| !body.is_empty()))
        .map(|(title, body)| format!("<h2>{title}</h2>\n{body}"))
        .collect();
    let about = format!(
        "weft {}, {}, started by {}",
        report.release,
        date(report.started),
        report.launcher
    );
    format!(
        "<!DOCTYPE html>\n<html lang='en'>\n<head>\n<meta charset='utf-8'>\n\
         <meta name='viewport' content='width=device-width, initial-scale=1'>\n\
         <meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>{verdict}: weft qualify</title>\n<style>\n{}</style>\n</head>\n<body>\n<h1>weft qualify</h1>\n{}\
         <div class='verdict {verdict}'><b>{verdict}</b><span>{}</span></div>\n{body}</body>\n</html>\n",
        include_str!("page.css"),
        note(&about),
        markup(&report.headline()),
        verdict = report.verdict(),
    )
}
