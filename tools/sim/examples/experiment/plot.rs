//! Draws the table as bar charts: one row per pattern, one column per measure.

use weft_rdm::Policy;

use crate::workload::{CAPS, Pattern, Setup};

const SERIES: [(Policy, bool, &str); 4] = [
    (Policy::Lru, true, "#d55e00"),
    (Policy::Lru, false, "#f0b98d"),
    (Policy::LruM, true, "#0072b2"),
    (Policy::LruM, false, "#9ccbe6"),
];
/// Each chart's column of the table, and its title.
const MEASURES: [(usize, &str); 2] = [
    (4, "connections made per endpoint"),
    (7, "simulated run time, ms"),
];
const BAR: f64 = 30.0;
const HEIGHT: f64 = 150.0;

fn text(x: f64, y: f64, size: u32, anchor: &str, words: &str) -> String {
    format!("<text x='{x}' y='{y:.1}' font-size='{size}' text-anchor='{anchor}'>{words}</text>\n")
}

fn bar(x: f64, y: f64, width: f64, height: f64, colour: &str) -> String {
    format!("<rect x='{x}' y='{y:.1}' width='{width}' height='{height:.1}' fill='{colour}'/>\n")
}

/// `cell` gives a column of a setup's row, if that has been run.
pub fn draw(endpoints: usize, cell: impl Fn(Setup, usize) -> Option<f64>) -> String {
    let mut svg =
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 920 530' font-family='sans-serif'>\n"
            .to_string();
    svg += &bar(0.0, 0.0, 920.0, 530.0, "white");
    svg += &text(
        20.0,
        26.0,
        16,
        "start",
        &format!("The connection cache on {endpoints} simulated endpoints"),
    );
    for (index, (policy, overlap, colour)) in SERIES.into_iter().enumerate() {
        let x = 20.0 + 170.0 * index as f64;
        svg += &bar(x, 40.0, 12.0, 12.0, colour);
        svg += &text(
            x + 18.0,
            51.0,
            12,
            "start",
            &format!("{policy}, overlap {}", if overlap { "on" } else { "off" }),
        );
    }
    for (row, pattern) in Pattern::ALL.into_iter().enumerate() {
        for (place, (column, title)) in MEASURES.into_iter().enumerate() {
            let (left, floor) = (20.0 + 450.0 * place as f64, 265.0 + 230.0 * row as f64);
            let values = CAPS.map(|cap| {
                SERIES.map(|(policy, overlap, _)| {
                    cell(
                        Setup {
                            pattern,
                            cap,
                            policy,
                            overlap,
                        },
                        column,
                    )
                })
            });
            let most = values
                .iter()
                .flatten()
                .flatten()
                .fold(1.0, |most: f64, value| most.max(*value));
            svg += &text(
                left,
                floor - HEIGHT - 25.0,
                14,
                "start",
                &format!("{}: {title}", pattern.label()),
            );
            svg += &bar(left, floor, 14.0 * BAR, 1.0, "#444");
            for (group, values) in values.into_iter().enumerate() {
                let left = left + 5.0 * BAR * group as f64;
                svg += &text(
                    left + 2.0 * BAR,
                    floor + 17.0,
                    12,
                    "middle",
                    &format!("cap {}", CAPS[group]),
                );
                for (index, value) in values.into_iter().enumerate() {
                    let Some(value) = value else { continue };
                    let (x, height) = (left + BAR * index as f64, HEIGHT * value / most);
                    svg += &bar(x, floor - height, BAR - 2.0, height, SERIES[index].2);
                    svg += &text(
                        x + BAR / 2.0 - 1.0,
                        floor - height - 4.0,
                        10,
                        "middle",
                        &format!("{value:.0}"),
                    );
                }
            }
        }
    }
    svg + "</svg>\n"
}
