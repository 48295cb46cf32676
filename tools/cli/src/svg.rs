//! The command's pictures. Apart from a curve's name, they hold numbers and fixed words, which need no escaping.

use std::path::Path;

use anyhow::{Context, Result};

use crate::summary::Summary;
use crate::text::{magnitude, markup, microseconds, size};

/// A larger job has several processes to a row.
const MOST_ROWS: usize = 128;
const BLUE: &str = "#14509b";

pub fn save(path: &Path, picture: &str) -> Result<()> {
    std::fs::write(path, picture).with_context(|| format!("cannot write {}", path.display()))
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{words}</text>\n")
}

fn document(width: u32, height: u32, title: &str, body: &str) -> String {
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' width='{width}' height='{height}' \
         font-family='sans-serif' font-size='12'>\n<title>{title}</title>\n<rect width='100%' height='100%' fill='white'/>\n\
         <text x='{}' y='26' text-anchor='middle' font-size='16'>{title}</text>\n{body}</svg>\n",
        width / 2
    )
}

/// Bytes from each process to each other, shaded on a logarithmic scale.
pub fn matrix(all: &Summary) -> String {
    let (left, top, side) = (100.0, 50.0, 512.0);
    let group = all.processes.len().div_ceil(MOST_ROWS).max(1);
    let rows = all.processes.len().div_ceil(group);
    let mut cells = vec![0u64; rows * rows];
    for (flow, to) in all.flows.iter().filter_map(|flow| Some((flow, flow.to?))) {
        let cell = &mut cells[flow.from / group * rows + to / group];
        *cell = cell.saturating_add(flow.bytes_sent);
    }
    let filled = || {
        cells
            .iter()
            .copied()
            .enumerate()
            .filter(|(_, bytes)| *bytes > 0)
    };
    let least = filled().map(|(_, bytes)| bytes).min().unwrap_or(0);
    let most = filled().map(|(_, bytes)| bytes).max().unwrap_or(0);
    let shade = |bytes: u64| {
        1.0 - 0.85 * (most as f64 / bytes as f64).ln() / (most as f64 / least as f64).ln().max(1.0)
    };
    let (step, label) = (side / rows as f64, |row: usize| {
        all.processes[row * group].label()
    });

    let mut body = format!(
        "<rect x='{left}' y='{top}' width='{side}' height='{side}' fill='none' stroke='#999'/>\n"
    );
    for (at, bytes) in filled() {
        let (from, to) = (at / rows, at % rows);
        let (x, y) = (left + to as f64 * step, top + from as f64 * step);
        body += &format!(
            "<rect x='{x:.2}' y='{y:.2}' width='{step:.2}' height='{step:.2}' fill='{BLUE}' fill-opacity='{:.2}'>\
             <title>{} to {}: {}</title></rect>\n",
            shade(bytes),
            label(from),
            label(to),
            size(bytes)
        );
    }
    for row in (0..rows).step_by(rows.div_ceil(8).max(1)) {
        let middle = (row as f64 + 0.5) * step;
        body += &text(left - 6.0, top + middle + 4.0, "end", &label(row));
        body += &text(left + middle, top + side + 18.0, "middle", &label(row));
    }
    for (x, bytes) in [(left, least), (left + 110.0, most)]
        .into_iter()
        .filter(|_| most > 0)
    {
        body += &format!(
            "<rect x='{x}' y='594' width='16' height='16' fill='{BLUE}' fill-opacity='{:.2}'/>\n",
            shade(bytes)
        );
        body += &text(x + 22.0, 607.0, "start", &size(bytes));
    }
    let grouping = if group > 1 {
        format!(", {group} processes to a row")
    } else {
        String::new()
    };
    body += &text(
        left + side,
        607.0,
        "end",
        &format!("logarithmic scale{grouping}"),
    );
    document(660, 630, "Bytes sent, from each row to each column", &body)
}

/// One bar chart for each titled series, whose points are a height and its label. `best` stands out.
pub fn sweep(
    caps: &[usize],
    best: Option<usize>,
    panels: &[(&'static str, Vec<(f64, String)>)],
) -> String {
    let width = (caps.len() as u32 * 64 + 60).max(560);
    let (step, mut body) = (f64::from(width - 60) / caps.len() as f64, String::new());
    for (index, (title, points)) in panels.iter().enumerate() {
        let base = 200.0 + 190.0 * index as f64;
        let most = points
            .iter()
            .fold(f64::MIN_POSITIVE, |most, (value, _)| most.max(*value));
        body +=
            &(text(30.0, base - 140.0, "start", title) + &text(30.0, base + 16.0, "end", "cap"));
        body += &format!("<path d='M30 {base}H{}' stroke='#999'/>\n", width - 30);
        for (at, (cap, (value, label))) in caps.iter().zip(points).enumerate() {
            let (middle, height) = (30.0 + (at as f64 + 0.5) * step, 115.0 * value / most);
            let (x, y, colour) = (
                middle - 20.0,
                base - height,
                if best == Some(*cap) { "#d9730d" } else { BLUE },
            );
            body += &format!(
                "<rect x='{x:.1}' y='{y:.1}' width='40' height='{height:.1}' fill='{colour}'/>\n"
            );
            body += &(text(middle, y - 4.0, "middle", label)
                + &text(middle, base + 16.0, "middle", &cap.to_string()));
        }
    }
    let advice = best
        .map(|cap| format!(" (recommended: {cap})"))
        .unwrap_or_default();
    document(
        width,
        45 + 190 * panels.len() as u32,
        &format!("What each cap costs{advice}"),
        &body,
    )
}

pub struct Series {
    pub name: String,
    pub colour: &'static str,
    /// A message's size, and the value there.
    pub points: Vec<(u64, f64)>,
}

/// What an axis counts, and so where its lines are.
#[derive(Clone, Copy)]
pub enum Scale {
    Count,
    Microseconds,
    Bytes,
}

impl Scale {
    fn base(self) -> f64 {
        match self {
            Scale::Count | Scale::Microseconds => 10.0,
            Scale::Bytes => 16.0,
        }
    }

    fn label(self, value: f64) -> String {
        match self {
            Scale::Count => magnitude(value),
            Scale::Microseconds => microseconds(value),
            Scale::Bytes => size(value.round() as u64).replace(".0 ", " "),
        }
    }
}

/// Values by message size, with both axes logarithmic.
pub fn curves(title: &'static str, scale: Scale, all: &[Series]) -> String {
    let (left, right, top, bottom) = (66.0, 384.0, 44.0, 284.0);
    let drawn = |series: &Series| {
        let mut points = series.points.clone();
        points.retain(|(bytes, value)| *bytes > 0 && value.is_normal() && *value > 0.0);
        points
    };
    let points: Vec<_> = all.iter().flat_map(drawn).collect();
    let span = |value: &dyn Fn(&(u64, f64)) -> f64| {
        let least = points.iter().map(value).reduce(f64::min).unwrap_or(0.0);
        (least, points.iter().map(value).fold(least + 1.0, f64::max))
    };
    let (first, last) = span(&|(bytes, _)| (*bytes as f64).log2());
    let (low, high) = span(&|(_, value)| value.log(scale.base()));
    let (low, high) = (low.floor(), high.ceil());
    let x = |bytes: f64| left + (right - left) * (bytes.log2() - first) / (last - first);
    let y = |value: f64| bottom - (bottom - top) * (value.log(scale.base()) - low) / (high - low);

    let mut body = String::new();
    for value in (low as i32..=high as i32).map(|power| scale.base().powi(power)) {
        body += &format!(
            "<path d='M{left} {:.1}H{right}' stroke='#dde1e6'/>\n",
            y(value)
        );
        body += &text(left - 6.0, y(value) + 4.0, "end", &scale.label(value));
    }
    for power in (first.ceil() as i32..=last as i32).filter(|power| power % 4 == 0) {
        let bytes = 2f64.powi(power);
        body += &format!(
            "<path d='M{:.1} {top}V{bottom}' stroke='#dde1e6'/>\n",
            x(bytes)
        );
        body += &text(
            x(bytes),
            bottom + 18.0,
            "middle",
            &Scale::Bytes.label(bytes),
        );
    }
    for series in all {
        let (name, colour, mut line) = (markup(&series.name), series.colour, String::new());
        for (bytes, value) in drawn(series) {
            let (x, y) = (x(bytes as f64), y(value));
            line += &format!("{x:.1},{y:.1} ");
            body += &format!(
                "<circle cx='{x:.1}' cy='{y:.1}' r='3' fill='{colour}'><title>{name} at {}: {}</title></circle>\n",
                size(bytes),
                scale.label(value)
            );
        }
        body += &format!(
            "<polyline points='{line}' fill='none' stroke='{colour}' stroke-width='2' pointer-events='none'/>\n"
        );
    }
    document(400, 312, title, &body)
}
