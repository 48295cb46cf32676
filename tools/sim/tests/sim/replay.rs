//! Replay, on traces whose answers can be worked out by hand.

use weft_rdm::Policy;
use weft_sim::replay::{Message, Options, Outcome, run};

/// Endpoint 0 sends to each of `peers` in turn.
fn cycle(peers: u32, rounds: u32, bytes: u64) -> Vec<Message> {
    (0..peers * rounds)
        .map(|index| Message {
            from: 0,
            to: 1 + index % peers,
            bytes,
        })
        .collect()
}

fn replay(messages: &[Message], max_conns: usize, policy: Policy, datagrams: bool) -> Outcome {
    let process_of: Vec<u32> = (0..64).collect();
    let mut last = 0;
    let outcome = run(
        &process_of,
        messages,
        Options {
            max_conns,
            policy,
            datagrams,
        },
        |done| last = done,
    )
    .unwrap();
    assert_eq!(last, messages.len());
    outcome
}

#[test]
fn a_sweep_over_one_peer_too_many_defeats_lru_and_not_lru_m() {
    let trace = cycle(17, 50, 100);
    assert_eq!(
        replay(&trace, 17, Policy::Lru, false).connections_opened,
        17
    );
    let lru = replay(&trace, 16, Policy::Lru, false);
    assert_eq!(
        (
            lru.pairs,
            lru.connections_opened,
            lru.evictions,
            lru.peak_conns
        ),
        (17, 850, 834, 17)
    );
    assert!(replay(&trace, 16, Policy::LruM, false).connections_opened < 850 / 4);
}

#[test]
fn lru_m_keeps_a_clique_through_a_sweep_of_strangers() {
    let strangers = (9..64).map(|to| Message {
        from: 0,
        to,
        bytes: 100,
    });
    let trace: Vec<_> = cycle(8, 10, 100)
        .into_iter()
        .chain(strangers)
        .chain(cycle(8, 10, 100))
        .collect();
    let opened = [Policy::Lru, Policy::LruM]
        .map(|policy| replay(&trace, 16, policy, false).connections_opened);
    assert_eq!(opened, [63 + 8, 63]);
}

#[test]
fn lru_m_follows_a_working_set_that_drifts() {
    let window = |first: u32| {
        (0..36).map(move |index| Message {
            from: 0,
            to: first + index % 12,
            bytes: 100,
        })
    };
    let trace: Vec<_> = (1..52).flat_map(|first| window(first).rev()).collect();
    let [lru, lru_m] = [Policy::Lru, Policy::LruM]
        .map(|policy| replay(&trace, 16, policy, false).connections_opened);
    assert!(lru == 62 && lru_m <= 68, "{lru} and {lru_m}");
}

#[test]
fn with_datagrams_equal_peers_do_not_take_each_others_slots() {
    let outcome = replay(&cycle(16, 400, 1000), 4, Policy::LruM, true);
    assert_eq!((outcome.connections_opened, outcome.evictions), (4, 0));
    assert!(
        (0.75..0.76).contains(&outcome.datagram_byte_share),
        "{outcome:?}"
    );
}

#[test]
fn huge_messages_cost_no_memory() {
    let outcome = replay(&cycle(2, 50, u64::MAX), 2, Policy::LruM, true);
    assert_eq!(
        (outcome.messages, outcome.bytes, outcome.connections_opened),
        (100, u64::MAX, 2)
    );
    assert!(outcome.datagram_byte_share <= 0.04, "{outcome:?}");
}

#[test]
fn the_endpoints_of_a_process_share_its_cap() {
    let trace: Vec<_> = (0..20)
        .map(|index| Message {
            from: index % 2,
            to: 2 + index % 2,
            bytes: 8,
        })
        .collect();
    let options = Options {
        max_conns: 1,
        policy: Policy::Lru,
        datagrams: false,
    };
    let opened = |process_of: &[u32]| {
        run(process_of, &trace, options, |_| {})
            .unwrap()
            .connections_opened
    };
    assert_eq!((opened(&[0, 1, 2, 3]), opened(&[7, 7, 8, 9])), (2, 20));
}

#[test]
fn two_endpoints_of_one_process_talk_under_a_cap_of_one() {
    let options = Options {
        max_conns: 1,
        policy: Policy::LruM,
        datagrams: false,
    };
    assert_eq!(
        run(&[0, 0], &cycle(1, 20, 8), options, |_| {})
            .unwrap()
            .messages,
        20
    );
}

#[test]
fn bad_input_is_named() {
    let options = Options {
        max_conns: 1,
        policy: Policy::Lru,
        datagrams: true,
    };
    assert!(
        run(&[0, 1], &cycle(2, 1, 8), options, |_| {})
            .unwrap_err()
            .contains("message 2 names endpoint 2")
    );
    assert!(
        run(
            &[],
            &[],
            Options {
                max_conns: 0,
                ..options
            },
            |_| {}
        )
        .unwrap_err()
        .contains("at least 1")
    );
    assert_eq!(
        run(&[], &[], options, |_| {}).unwrap().datagram_byte_share,
        0.0
    );
}
