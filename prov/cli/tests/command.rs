//! The parts of the command that need neither the plugin nor a network.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

const LOG: &str = "tests/samples/stats-format-1.log";

/// Standard output, or standard error if the command reports bad input.
fn weft(arguments: &[&str], input: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weft"));
    let mut child =
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    match output.status.code() {
        Some(0) => Ok(String::from_utf8(output.stdout).unwrap()),
        Some(2) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("{output:?}"),
    }
}

fn object(arguments: &[&str], input: &str) -> Value {
    serde_json::from_str(&weft(&[arguments, &["--json"]].concat(), input).unwrap()).unwrap()
}

fn picture(arguments: &[&str], input: &str) -> String {
    let path = format!("{}/{}.svg", env!("CARGO_TARGET_TMPDIR"), arguments[0]);
    weft(&[arguments, &[&path]].concat(), input).unwrap();
    std::fs::read_to_string(path).unwrap()
}

/// Rank 0 sends to six others in turn, ten times.
fn rounds() -> String {
    (0..60).map(|index| format!("0 {} 8\n", 1 + index % 6)).collect()
}

#[test]
fn a_format_1_log_merges() {
    let all = object(&["stats", LOG], "");
    assert_eq!((&all["endpoints"], &all["connections_opened"]), (&json!(6), &json!(2)));
    assert_eq!(all["links"]["tcp"]["bytes_sent"], 48);
    assert_eq!(all["processes"][1]["traffic"]["messages_sent"], 6);
    assert!(weft(&["stats", LOG], "").unwrap().starts_with("ring: 3 processes, 6 endpoints\n"));
    let matrix = picture(&["stats", LOG, "--matrix"], "");
    assert!(matrix.contains("rank 2 to rank 1: 12 B") && !matrix.contains("rank 2 to rank 0"));
}

#[test]
fn prometheus_names_each_family_once() {
    let text = weft(&["stats", LOG, "--prometheus"], "").unwrap();
    assert_eq!(text.matches("# TYPE weft_bytes_sent_total counter\n").count(), 1);
    let samples =
        text.lines().filter(|line| line.starts_with("weft_bytes_sent_total{") && line.contains("link=\"tcp\""));
    assert_eq!(samples.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum::<u64>(), 48);
}

#[test]
fn a_programs_name_stays_text() {
    let name = "<b>\"\\\n\x1b[2J";
    let log = format!("{{\"weft_stats\":1,\"program\":{}}}", json!(name));
    assert_eq!(object(&["stats", "-"], &log)["processes"][0]["program"], name);
    assert!(!weft(&["stats", "-"], &log).unwrap().contains('\x1b'));
    assert!(weft(&["stats", "-", "--prometheus"], &log).unwrap().contains(r#"program="<b>\"\\\\n\\u{1b}[2J","#));
}

#[test]
fn bad_input_names_the_cause() {
    for (arguments, input, cause) in [
        (&["stats", "-"][..], "hello\n", "FI_WEFT_STATS=1"),
        (&["stats", "-"], "\nweft: {\"weft_stats\":2,\"links\":7}\n", "line 2: the report is in format 2"),
        (&["stats", "-"], "weft: {\"weft_stats\":1,\"na\n", "line 1: the report is cut"),
        (&["stats", "tests/samples"], "", "no .json files"),
        (&["replay", "absent"], "", "cannot open absent"),
        (&["replay", "-", "--max-conns", "0"], "", "from 1 to 65536"),
        (&["replay", "-", "--policy", "fifo"], "", "lru or lru-m"),
        (&["top", "--interval", "nan"], "", "from 0.1 to 3600"),
    ] {
        let error = weft(arguments, input).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn lru_reconnects_for_every_message_of_a_cycle_that_does_not_fit() {
    let run = |cap| object(&["replay", "-", "--no-datagrams", "--policy", "lru", "--max-conns", cap], &rounds());
    let (small, large) = (run("2"), run("6"));
    assert_eq!((&small["connections_opened"], &small["reconnects"]), (&json!(60), &json!(54)));
    assert_eq!((&large["connections_opened"], &large["datagram_byte_share"]), (&json!(6), &json!(0.0)));
}

#[test]
fn datagrams_are_the_default() {
    let run = object(&["replay", "-", "--max-conns", "2"], &rounds());
    assert!(
        run["datagram_byte_share"].as_f64().unwrap() > 0.5 && run["connections_opened"].as_u64().unwrap() <= 6,
        "{run}"
    );
}

#[test]
fn a_sweep_recommends_the_smallest_cap_that_fits() {
    assert_eq!(object(&["replay", "-", "--no-datagrams"], &rounds())["recommended_max_conns"], 8);
    assert!(weft(&["replay", "-", "--no-datagrams"], &rounds()).unwrap().contains("FI_WEFT_MAX_CONNS=8"));
    assert!(picture(&["replay", "-", "--no-datagrams", "--plot"], &rounds()).contains("recommended: 8"));
}

#[test]
fn pages_and_completions_follow_the_code() {
    let page = weft(&["manual", "fi_weft"], "").unwrap();
    assert!(weft_settings::HELP.iter().all(|(name, _)| page.contains(&format!("FI_WEFT_{}", name.to_uppercase()))));
    assert!(weft(&["manual", "weft"], "").unwrap().contains(r"\-\-no\-datagrams"));
    let script = weft(&["completions", "bash"], "").unwrap();
    assert!(script.contains("--prometheus") && !script.contains("probe"));
}
