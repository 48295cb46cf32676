//! The parts of the command that need neither the plugin nor a network.

use std::io::Write;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

const LOG: &str = "tests/samples/stats-format-1.log";

fn run(arguments: &[&str], input: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weft"));
    let mut child = command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    child.wait_with_output().unwrap()
}

/// Standard output, or standard error if the command reports bad input.
fn weft(arguments: &[&str], input: &str) -> Result<String, String> {
    let output = run(arguments, input);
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
    (0..60)
        .map(|index| format!("0 {} 8\n", 1 + index % 6))
        .collect()
}

/// The same sends as a recording, with the links to the six peers.
fn recorded_rounds(policy: &str, links: [&str; 6]) -> String {
    let sends = (0..60).map(|index| format!("{index} peer{} 8 {}\n", index % 6, links[index % 6]));
    format!("weft-trace 2 p a 10.0.0.1:1 {policy}\n") + &sends.collect::<String>()
}

fn at_cap_2(flags: &[&str], trace: &str) -> Value {
    object(
        &[&["replay", "-", "--max-conns", "2"], flags].concat(),
        trace,
    )
}

fn logged_reports() -> Vec<Value> {
    let log = std::fs::read_to_string(LOG).unwrap();
    log.lines()
        .filter_map(|line| serde_json::from_str(line.split_once("weft: ")?.1).ok())
        .collect()
}

#[test]
fn every_report_is_read_however_the_log_was_saved() {
    let (log, reports) = (std::fs::read_to_string(LOG).unwrap(), logged_reports());
    let clean = object(&["stats", LOG], "");
    for text in [
        log.replace('\n', "\r"),
        log.replace('\n', "\r\n"),
        log.replace('\n', ""),
        // These have their keys in the order of the alphabet.
        reports.iter().map(|report| format!("{report}\n")).collect(),
        reports
            .iter()
            .map(|report| format!("{report:#}\n"))
            .collect(),
        format!("{:#}", json!(reports)),
    ] {
        assert_eq!(object(&["stats", "-"], &text), clean, "{text}");
    }
    let error = weft(&["stats", "-"], &format!("{log}{:#}", reports[0])).unwrap_err();
    assert!(error.contains("keep each report on one line"), "{error}");
}

#[test]
fn no_file_of_a_folder_is_passed_over_in_silence() {
    let folder = format!("{}/reports", env!("CARGO_TARGET_TMPDIR"));
    std::fs::create_dir_all(&folder).unwrap();
    for (index, report) in logged_reports().iter().enumerate() {
        std::fs::write(format!("{folder}/{index}.json"), format!("{report:#}")).unwrap();
    }
    std::fs::write(format!("{folder}/empty.json"), "").unwrap();
    assert_eq!(object(&["stats", &folder], ""), object(&["stats", LOG], ""));
    let warnings = String::from_utf8(run(&["stats", &folder], "").stderr).unwrap();
    assert_eq!(
        warnings,
        format!("weft: skipping {folder}/empty.json, which has no report\n")
    );
}

#[test]
fn a_dropped_last_line_is_mentioned() {
    let output = run(&["replay", "-"], "weft-trace 1 p a x:1\n1 b 8\n2 b 8");
    assert!(output.stdout.starts_with(b"1 message "));
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .contains("dropping the last line of 1 recording")
    );
}

#[test]
fn a_format_1_recording_replays_as_it_always_has() {
    let expected = json!({
        "max_conns": 1,
        "policy": "lru-m",
        "datagrams": true,
        "endpoints": 3,
        "messages": 12,
        "bytes": 48,
        "pairs": 2,
        "connections_opened": 0,
        "evictions": 0,
        "peak_conns": 0,
        "datagram_message_share": 1.0,
        "datagram_byte_share": 1.0,
        "reconnects": 0,
        "pinned_bytes": 1331200
    });
    assert_eq!(
        object(
            &["replay", "tests/samples/trace-format-1", "--max-conns", "1"],
            ""
        ),
        expected
    );
}

#[test]
fn a_replay_follows_the_recorded_link_and_policy() {
    let text = |flags| at_cap_2(flags, &rounds());
    assert_eq!(
        at_cap_2(&[], &recorded_rounds("lru-m", ["datagram+verbs"; 6])),
        text(&[])
    );
    assert_eq!(
        at_cap_2(&[], &recorded_rounds("lru-m", ["verbs"; 6])),
        text(&["--no-datagrams"])
    );
    let tcp = at_cap_2(&[], &recorded_rounds("lru", ["tcp"; 6]));
    assert_eq!(
        (&tcp["connections_opened"], &tcp["policy"]),
        (&json!(60), &json!("lru"))
    );
    assert_eq!(
        (&tcp["datagrams"], &tcp["pinned_bytes"]),
        (&json!(false), &json!(0))
    );
}

#[test]
fn flags_go_before_the_recording() {
    for (link, flags) in [
        ("tcp", &["--datagrams"][..]),
        ("datagram+verbs", &["--no-datagrams"]),
        ("shm", &["--all-remote"]),
        ("shm", &["--all-remote", "--no-datagrams"]),
    ] {
        let flags = [flags, &["--policy", "lru-m"]].concat();
        assert_eq!(
            at_cap_2(&flags, &recorded_rounds("lru", [link; 6])),
            at_cap_2(&flags, &rounds()),
            "{flags:?}"
        );
    }
    let two_policies = recorded_rounds("lru", ["tcp"; 6]) + "weft-trace 2 q b 10.0.0.2:1 lru-m\n";
    assert!(
        weft(&["replay", "-"], &two_policies)
            .unwrap_err()
            .contains("pick one with --policy")
    );
    assert_eq!(
        at_cap_2(&["--policy", "lru"], &two_policies)["connections_opened"],
        60
    );
}

#[test]
fn peers_on_shm_take_no_slot() {
    let trace = recorded_rounds("lru", ["shm", "shm", "tcp", "shm", "shm", "tcp"]);
    let run = at_cap_2(&[], &trace);
    let counts = ["messages", "pairs", "shm_pairs", "connections_opened"]
        .map(|field| run[field].as_u64().unwrap());
    assert_eq!(counts, [60, 2, 4, 2]);
    let sweep = weft(&["replay", "-"], &trace).unwrap();
    assert!(
        sweep.contains("FI_WEFT_MAX_CONNS=2,") && sweep.contains("4 pairs on shm"),
        "{sweep}"
    );
    assert_eq!(
        at_cap_2(&["--all-remote"], &trace),
        at_cap_2(&[], &recorded_rounds("lru", ["tcp"; 6]))
    );
}

#[test]
fn each_pair_keeps_its_own_link() {
    let by_datagram = "datagram+verbs";
    let run = at_cap_2(
        &[],
        &recorded_rounds(
            "lru",
            [
                "tcp",
                by_datagram,
                by_datagram,
                "tcp",
                by_datagram,
                by_datagram,
            ],
        ),
    );
    assert_eq!(
        (&run["connections_opened"], &run["evictions"]),
        (&json!(2), &json!(0))
    );
    assert_eq!(run["datagram_message_share"], 40.0 / 60.0);
}

#[test]
fn a_format_1_log_merges() {
    let all = object(&["stats", LOG], "");
    assert_eq!(
        (&all["endpoints"], &all["connections_opened"]),
        (&json!(6), &json!(2))
    );
    assert_eq!(all["links"]["tcp"]["bytes_sent"], 48);
    assert_eq!(all["processes"][1]["traffic"]["messages_sent"], 6);
    assert!(
        weft(&["stats", LOG], "")
            .unwrap()
            .starts_with("ring: 3 processes, 6 endpoints\n")
    );
    let matrix = picture(&["stats", LOG, "--matrix"], "");
    assert!(matrix.contains("rank 2 to rank 1: 12 B") && !matrix.contains("rank 2 to rank 0"));
}

#[test]
fn prometheus_names_each_family_once() {
    let text = weft(&["stats", LOG, "--prometheus"], "").unwrap();
    assert_eq!(
        text.matches("# TYPE weft_bytes_sent_total counter\n")
            .count(),
        1
    );
    let samples = text
        .lines()
        .filter(|line| line.starts_with("weft_bytes_sent_total{") && line.contains("link=\"tcp\""));
    assert_eq!(
        samples
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .sum::<u64>(),
        48
    );
}

#[test]
fn a_programs_name_stays_text() {
    let name = "<b>\"\\\n\x1b[2J";
    let log = format!("{{\"weft_stats\":1,\"program\":{}}}", json!(name));
    assert_eq!(
        object(&["stats", "-"], &log)["processes"][0]["program"],
        name
    );
    assert!(!weft(&["stats", "-"], &log).unwrap().contains('\x1b'));
    assert!(
        weft(&["stats", "-", "--prometheus"], &log)
            .unwrap()
            .contains(r#"program="<b>\"\\\\n\\u{1b}[2J","#)
    );
}

#[test]
fn bad_input_names_the_cause() {
    for (arguments, input, cause) in [
        (&["stats", "-"][..], "hello\n", "FI_WEFT_STATS=1"),
        (
            &["stats", "-"],
            "\nweft: {\"weft_stats\":2,\"links\":7}\n",
            "line 2: the report is in format 2",
        ),
        (
            &["stats", "-"],
            "weft: {\"weft_stats\":1,\"na\n",
            "line 1: the report is cut",
        ),
        (
            &["stats", "-"],
            "{\"weft_stats\":1,\"pid\":\"7\"}",
            "line 1: the report has been altered",
        ),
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
    let run = |cap| {
        object(
            &[
                "replay",
                "-",
                "--no-datagrams",
                "--policy",
                "lru",
                "--max-conns",
                cap,
            ],
            &rounds(),
        )
    };
    let (small, large) = (run("2"), run("6"));
    assert_eq!(
        (&small["connections_opened"], &small["reconnects"]),
        (&json!(60), &json!(54))
    );
    assert_eq!(
        (&large["connections_opened"], &large["datagram_byte_share"]),
        (&json!(6), &json!(0.0))
    );
}

#[test]
fn datagrams_are_the_default() {
    let run = object(&["replay", "-", "--max-conns", "2"], &rounds());
    assert!(
        run["datagram_byte_share"].as_f64().unwrap() > 0.5
            && run["connections_opened"].as_u64().unwrap() <= 6,
        "{run}"
    );
}

#[test]
fn a_sweep_recommends_the_smallest_cap_that_fits() {
    assert_eq!(
        object(&["replay", "-", "--no-datagrams"], &rounds())["recommended_max_conns"],
        8
    );
    assert!(
        weft(&["replay", "-", "--no-datagrams"], &rounds())
            .unwrap()
            .contains("FI_WEFT_MAX_CONNS=8")
    );
    assert!(
        picture(&["replay", "-", "--no-datagrams", "--plot"], &rounds()).contains("recommended: 8")
    );
}

#[test]
fn pages_and_completions_follow_the_code() {
    let page = weft(&["manual", "fi_weft"], "").unwrap();
    assert!(
        weft_settings::HELP
            .iter()
            .all(|(name, _)| page.contains(&format!("FI_WEFT_{}", name.to_uppercase())))
    );
    assert!(
        weft(&["manual", "weft"], "")
            .unwrap()
            .contains(r"\-\-no\-datagrams")
    );
    let script = weft(&["completions", "bash"], "").unwrap();
    assert!(script.contains("--prometheus") && !script.contains("probe"));
}

/// Rank `rank` of a healthy job of two on RDMA, with `changes` laid over it.
fn rank_report(rank: u32, changes: &Value) -> String {
    let mut report = json!({
        "weft_stats": 1, "name": format!("weft://10.0.0.{rank}:1/a"), "program": "app", "pid": 7, "uid": 1000,
        "job": "42", "host": format!("node{rank}"), "rank": rank, "ranks": 2, "rails": 1,
        "wanted_conns": 128, "max_conns": 128, "peak_conns": 1, "connections_opened": 1,
        "links": {"verbs": {"messages_sent": 10, "bytes_sent": 1024, "direct_bytes": 2048}},
        "peers": [{"name": format!("weft://10.0.0.{}:1/a", 1 - rank), "bytes_sent": 3072}]
    });
    for (field, value) in changes.as_object().unwrap() {
        report[field] = value.clone();
    }
    format!("{report}\n")
}

#[test]
fn a_job_is_summed_up_and_its_columns_have_their_own_names() {
    let log = rank_report(0, &json!({})) + &rank_report(1, &json!({}));
    let text = weft(&["stats", "-"], &log).unwrap();
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    for part in [
        "messages copied direct 42 1000 app 2 2 20 2.0 KiB 4.0 KiB",
        "to total rank 0 rank 1 3.0 KiB",
        "nothing to change",
    ] {
        assert!(words.contains(part), "{text}");
    }
    let all = object(&["stats", "-"], &log);
    assert_eq!(all["links"]["verbs"]["bytes_sent"], 2048);
    assert_eq!(
        [
            &all["flows"][0]["bytes_sent"],
            &all["flows"][0]["total_bytes"]
        ],
        [3072; 2]
    );
}

#[test]
fn each_fault_gets_its_own_advice() {
    let thrashing = |cap: u32| json!({"max_conns": cap, "peak_conns": cap, "connections_opened": 900, "connections_evicted": 700});
    let on_tcp = json!({"rails": 0, "links": {"tcp": {"bytes_sent": 8}}});
    for (changes, topic, words) in [
        (json!({"open": true}), "unfinished", "1 of 2 processes"),
        (
            json!({"ranks": 9}),
            "missing_ranks",
            "7 of 9 ranks left no report: 2, 3, 4, 5 and 3 more",
        ),
        (
            json!({"peers_failed": 1, "connections_broken": 1}),
            "failed_peers",
            "standard error",
        ),
        (json!({"strangers": 3}), "strangers", "FI_WEFT_JOB_KEY"),
        (on_tcp.clone(), "tcp", "inside a job on node1,"),
        (thrashing(128), "cap", "FI_WEFT_MAX_CONNS=256"),
        (
            thrashing(20),
            "cap",
            "lowered the cap from 128; raise ulimit -l",
        ),
        (
            json!({"peak_conns": 128, "links": {"datagram": {"bytes_sent": 1 << 30}}}),
            "cap",
            "went by datagram",
        ),
        (
            json!({"connections_broken": 2}),
            "broken_connections",
            "cables",
        ),
        (
            json!({"datagrams_sent": 2000, "retransmissions": 100}),
            "retransmissions",
            "5.0%",
        ),
        (
            json!({"registrations": 50000}),
            "registrations",
            "50000 times",
        ),
        (
            json!({"unexpected_messages": 20000}),
            "unexpected_messages",
            "rank 1 holds 20000",
        ),
    ] {
        let log = rank_report(0, &json!({})) + &rank_report(1, &changes);
        let advice = &object(&["stats", "-"], &log)["advice"];
        assert!(
            advice[0]["topic"] == topic && advice[1].is_null(),
            "{advice}"
        );
        assert!(
            weft(&["stats", "-"], &log).unwrap().contains(words),
            "{advice}"
        );
    }
    let without_rdma = rank_report(0, &on_tcp) + &rank_report(1, &on_tcp);
    assert_eq!(object(&["stats", "-"], &without_rdma)["advice"], json!([]));
}

#[test]
fn a_folder_gives_each_endpoint_s_latest_report_and_one_job_if_asked() {
    let folder = format!("{}/jobs", env!("CARGO_TARGET_TMPDIR"));
    std::fs::create_dir_all(&folder).unwrap();
    let saved = json!({"open": true, "links": {"verbs": {"messages_sent": 3}}});
    for (file, text) in [
        ("0.json", rank_report(0, &json!({}))),
        ("0.partial", rank_report(0, &saved)),
        ("1.partial", rank_report(1, &saved)),
        ("1.draft", "{\"weft_stats\":1,\"na".into()),
        (
            "2.json",
            rank_report(0, &json!({"job": "100", "name": "other"})),
        ),
    ] {
        std::fs::write(format!("{folder}/{file}"), text).unwrap();
    }
    let messages = |arguments: &[&str]| {
        let jobs = object(arguments, "")["jobs"].take();
        let jobs = jobs.as_array().unwrap().iter();
        Value::from_iter(jobs.map(|job| json!([job["job"], job["traffic"]["messages_sent"]])))
    };
    assert_eq!(
        messages(&["stats", &folder]),
        json!([["42", 13], ["100", 10]])
    );
    assert_eq!(
        messages(&["stats", &folder, "--job", " 42"]),
        json!([["42", 13]])
    );
    let error = weft(&["stats", &folder, "--job", "9"], "").unwrap_err();
    assert!(error.contains("no report is of job 9"), "{error}");
}

#[test]
fn a_file_that_holds_no_totals_is_left_alone() {
    let state = format!("{}/not-totals", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&state, "precious").unwrap();
    let error = weft(&["stats", "--prometheus=Totals", "--state", &state], "").unwrap_err();
    assert!(error.contains("does not hold weft's totals"), "{error}");
    assert_eq!(std::fs::read_to_string(state).unwrap(), "precious");
}

/// That release's plugin wrote the folder, in `star 3 shm tcp`.
#[test]
fn the_first_release_s_reports_and_traces_still_open() {
    const FOLDER: &str = "tests/samples/written-by-58ef27d";
    let all = object(&["stats", FOLDER], "");
    let links = &all["links"];
    assert_eq!(
        [&links["shm"]["bytes_sent"], &links["tcp"]["bytes_sent"]],
        [48; 2]
    );
    assert_eq!(
        (&all["jobs"][0]["processes"], &all["advice"]),
        (&json!(3), &json!([]))
    );
    let replay = object(&["replay", FOLDER, "--max-conns", "2"], "");
    assert_eq!(
        [&replay["messages"], &replay["bytes"], &replay["pairs"]],
        [12, 96, 2]
    );
}
