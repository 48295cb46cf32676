//! The trace reader.

use std::path::Path;

use weft_cli::trace::{LONGEST_LINE, Link, Trace};
use weft_rdm::Policy;

fn messages(trace: &Trace) -> Vec<(u32, u32, u64)> {
    trace
        .messages
        .iter()
        .map(|message| (message.from, message.to, message.bytes))
        .collect()
}

fn error(text: impl AsRef<[u8]>) -> String {
    format!(
        "{:#}",
        Trace::read(text.as_ref()).err().expect("the trace is bad")
    )
}

#[test]
fn untidy_text_reads_like_clean_text() {
    for text in [
        "0 1 8\n1 2 0\n",
        "\u{feff}# a comment\r\n\r\n0\t1\t8\r\n  1  2  0  # another",
        "src,dst,bytes\n0, 1, 8\n,,\n1,2,0,\n",
        "\"Sender\";\"Receiver\";\"Size\"\n\"0\";\"1\";\"8\"\n001;2;0\n",
        "bytes dst src\n8 1 0\n0 2 1\n",
        "7 65535 8\n65535 3 0\n",
        "0 1 8\r1 2 0\r",
        "sep=;\nsrc;dst;bytes\n0;1;8,0\n1;2;0,000\n",
        "0.0,1.0,8.00\n1.0,2.0,0.0\n",
        "0E+00 1.000000000000000000e+00 0.8e1\n1E+00 2E+00 0E+00\n",
        "src,dst,bytes,note\n0,1,8,\"first; a, b #1\"\n1,2,0,\n",
        ",src,dst,bytes\n0,0,1,8\n1,1,2,0\n",
        "time;size;bytes;from;to\n0,5;99;8;0;1\n0,7;99;0;1;2 # last\n",
        "note\tsrc\tdst\tbytes\n\t0\t1\t8\nslow, again\t1\t2\t0\n",
        "time src dst bytes\n0.5 0 1 8\n0.7 1 2 0\n",
    ] {
        let trace = Trace::read(text.as_bytes()).unwrap();
        assert_eq!(
            (messages(&trace), trace.process_of),
            (vec![(0, 1, 8), (1, 2, 0)], vec![0, 1, 2]),
            "{text:?}"
        );
    }
}

#[test]
fn a_bad_line_is_named() {
    for (line, cause) in [
        ("0 1", "but has 2"),
        ("0 1 8 9", "but has 4"),
        ("#N/A,1,8", "source is \"#N/A\""),
        ("0 1 8.000", "may mean 8 or 8000"),
        ("0;1;8,000", "may mean 8 or 8000"),
        ("0 1 1e30", "below 2^64"),
        ("0 1 nan", "size is \"nan\""),
        ("0 -1 8", "destination is \"-1\""),
        ("0 1 1.5", "size is \"1.5\""),
        ("0 1 18446744073709551616", "below 2^64"),
        ("65536 1 8", "limit on ranks is 65535"),
        ("src dst bytes", "source is \"src\""),
        (&"0".repeat(LONGEST_LINE + 1), "limit of 4096 bytes"),
    ] {
        for end in ["\n", "\r\n", "\r"] {
            let error = error(format!("0 1 8{end}{end}{line}{end}"));
            assert!(
                error.starts_with("line 3") && error.contains(cause),
                "{error}"
            );
        }
    }
}

#[test]
fn a_crlf_that_spans_two_reads_is_one_line_ending() {
    let input = std::io::BufReader::with_capacity(1, &b"0 1 8\r\n\r\n0 1\r\n"[..]);
    assert!(format!("{:#}", Trace::read(input).err().unwrap()).starts_with("line 3"));
}

#[test]
fn further_columns_are_never_guessed_at() {
    for (text, cause) in [
        (
            "5,0,1,8\n",
            "add a header row that names src, dst and bytes",
        ),
        ("src,dst,bytes,bytes\n0,1,8,9\n", "once each"),
        ("src,dst,size,length\n0,1,8,9\n", "once each"),
        (
            "src,dst,bytes,note\n0,1,1,500,\n",
            "it has 5 fields, but the header has 4",
        ),
        (
            "tag src dst bytes time\n0 1 8 5\n",
            "it has 4 fields, but the header has 5",
        ),
    ] {
        assert!(error(text).contains(cause), "{}", error(text));
    }
}

#[test]
fn other_files_are_named_for_what_they_are() {
    assert!(error(b"\xfd7zXZ\0\0").contains("xzcat"));
    assert!(error("# nothing\n").contains("no messages"));
    assert!(
        error("weft-trace 3 something new\n")
            .contains("format 3, but this weft reads formats 1 to 2")
    );
    assert!(error("weft-trace 2 p a x:1 fifo\n").contains("the policy is \"fifo\""));
    assert!(
        error("weft-trace 2 p a x:1 lru\n1 b 8 pigeon\n")
            .contains("line 2: the link is \"pigeon\"")
    );
}

#[test]
fn recordings_merge_by_time_and_share_processes() {
    let files = [
        "weft-trace 1 p a 10.0.0.1:1\n10 c 1\n40 10.0.0.2:1 4\n50 c 12",
        "weft-trace 1 p b 10.0.0.1:2\n20 absent 2\n",
        "weft-trace 1 q c 10.0.0.2:1\n30 a 3\n",
        "",
    ];
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("recording");
    std::fs::create_dir_all(&folder).unwrap();
    for (index, text) in files.iter().enumerate() {
        std::fs::write(folder.join(format!("{index}.trace")), text).unwrap();
    }
    let trace = Trace::load(&folder).unwrap();
    assert_eq!(
        messages(&trace),
        [(0, 1, 1), (2, 3, 2), (1, 0, 3), (0, 1, 4)]
    );
    assert_eq!(trace.process_of, [0, 1, 0, 2]);
}

#[test]
fn a_format_1_recording_still_reads() {
    let trace = Trace::load(Path::new("tests/samples/trace-format-1")).unwrap();
    assert_eq!((trace.messages.len(), trace.process_of.len()), (12, 3));
    assert!(trace.messages.iter().all(|message| message.bytes == 4));
}

#[test]
fn a_format_2_recording_still_reads() {
    let trace = Trace::load(Path::new("tests/samples/trace-format-2")).unwrap();
    assert_eq!(
        (trace.messages.len(), trace.process_of.len(), trace.policies),
        (36, 3, vec![Policy::Lru])
    );
    assert_eq!(
        trace
            .messages
            .iter()
            .map(|message| message.bytes)
            .sum::<u64>(),
        6 * 325_308
    );
    assert_eq!(Vec::from_iter(trace.links.into_values()), [Link::Tcp; 3]);
}

#[test]
fn a_last_line_counts_only_if_it_shows_that_it_is_whole() {
    for link in ["shm", "tcp", "verbs", "datagram+verbs"] {
        let last = format!("2 b 16 {link}");
        for len in 1..=last.len() {
            let trace = Trace::read(
                format!("weft-trace 2 p a x:1 lru\n1 b 8 {link}\n{}", &last[..len]).as_bytes(),
            )
            .unwrap();
            assert_eq!(
                (trace.messages.len(), trace.cut_lines),
                if len == last.len() { (2, 0) } else { (1, 1) }
            );
        }
    }
}

#[test]
fn a_pair_has_datagrams_only_if_both_ends_say_so() {
    let text =
        "weft-trace 2 p a x:1 lru\n1 y:1 8 verbs\nweft-trace 2 q b y:1 lru\n2 a 8 datagram+verbs\n";
    assert_eq!(
        Vec::from_iter(Trace::read(text.as_bytes()).unwrap().links),
        [([0, 1], Link::Verbs)]
    );
}

#[test]
fn random_bytes_give_a_sound_trace_or_an_error() {
    let seeds = [
        "src,dst,bytes\n0,1,8\n2 1 99\n",
        "weft-trace 1 p a x:1\n1 b 8\nweft-trace 1 q b y:1\n2 x:1 8\n",
        "note,src,dst,bytes\n\"a,b\",0,1,8.0\r\n",
        "weft-trace 2 p a x:1 lru\n1 b 8 tcp\n2 x:1 8 shm\n",
    ];
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..50_000 {
        let mut bytes = seeds[round % seeds.len()].as_bytes().to_vec();
        for _ in 0..1 << random.u8(..7) {
            let at = random.usize(..bytes.len());
            bytes[at] = if random.bool() {
                random.u8(..)
            } else {
                bytes[random.usize(..bytes.len())]
            };
        }
        if let Ok(trace) = Trace::read(&bytes[..]) {
            let count = trace.process_of.len() as u32;
            assert!(
                trace
                    .messages
                    .iter()
                    .all(|message| message.from.max(message.to) < count),
                "{bytes:?}"
            );
            assert!(
                trace.process_of.iter().all(|process| *process < count),
                "{bytes:?}"
            );
            accepted += 1;
        }
    }
    assert!((1000..49_000).contains(&accepted), "{accepted}");
}
