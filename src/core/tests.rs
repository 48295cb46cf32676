//! A panic cannot be caused from outside, so its containment is tested here.

use std::panic::AssertUnwindSafe;

use weft_rdm::{Buffers, Common, Filter, Level, Queue, Token};

use super::*;
use crate::ffi::guard;

/// A domain with two endpoints on shm, each with a queue of its own.
fn open(serialised: bool) -> (Arc<Domain>, [usize; 2]) {
    let settings = Settings::read(|name| (name == "links").then(|| "shm".into())).unwrap();
    let (fabric, format) = (
        Arc::new(Fabric {
            api_version: version(1, 17),
            generation: 0,
        }),
        Format::Native,
    );
    let (virtual_addresses, provider_keys) = (false, false);
    let traits = Traits {
        fabric,
        settings,
        format,
        virtual_addresses,
        provider_keys,
        serialised,
        tclass: 0,
        key: None,
    };
    let domain = Domain::new(traits).unwrap();
    let spec = NodeSpec {
        source: None,
        key: None,
        traffic_class: None,
        shared_memory: true,
    };
    let add = |state: &mut State| {
        let node = domain.add_node(state, &spec)?;
        assert_eq!(
            state.cqs.insert(Cq {
                nodes: vec![node],
                ..Cq::default()
            }),
            node
        );
        Ok(node)
    };
    let nodes = [domain.with(add).unwrap(), domain.with(add).unwrap()];
    (domain, nodes)
}

/// What a C caller gets from a call that panics after `first`.
fn call_that_panics(domain: &Domain, first: impl FnOnce(&mut State)) -> i32 {
    let first = AssertUnwindSafe(first);
    guard(|| {
        domain.with(|state| {
            first.0(state);
            panic!("a fault for the test")
        })
    })
}

/// Sends the endpoint a message from itself, and returns what its queue then holds.
fn exchange(domain: &Domain, node: usize) -> Vec<(u64, bool)> {
    let step = |state: &mut State| {
        let token = |context| Token {
            context,
            label: Label::new(Label::REPORT, Some(node), None).0,
        };
        let (engine, queue) = (&mut state.enter_node(node).engine, Queue::new(0, false));
        let own = *engine.name();
        let own = engine.hold(&own, 0);
        engine.receive(queue, Filter::ALL, Buffers::EMPTY, token(7));
        engine.send(
            own,
            Common::new(token(8), Level::Silent, queue),
            0,
            Buffers::EMPTY,
        )?;
        state.drive(node);
        Ok(state.cqs[node]
            .entries
            .drain(..)
            .map(|entry| (entry.words[0], entry.failed))
            .collect())
    };
    domain.with(step).unwrap()
}

#[test]
fn a_panic_fails_the_endpoint_that_was_running_and_no_other() {
    for serialised in [false, true] {
        let (domain, [first, second]) = open(serialised);
        assert_eq!(
            call_that_panics(&domain, |state| _ = state.drive(first)),
            -FI_EOTHER
        );
        let check = |state: &mut State| {
            assert_eq!(state.nodes_where(|_| true), [second]);
            assert_eq!(
                state.cqs[first]
                    .failures
                    .iter()
                    .map(|failure| failure.code)
                    .collect::<Vec<_>>(),
                [FI_EOTHER]
            );
            Ok(())
        };
        domain.with(check).unwrap();
        assert_eq!(exchange(&domain, second), [(7, false)]);
        domain.stop();
    }
}

#[test]
fn a_panic_outside_any_endpoint_fails_only_its_call() {
    for serialised in [false, true] {
        let (domain, nodes) = open(serialised);
        assert_eq!(exchange(&domain, nodes[0]), [(7, false)]);
        assert_eq!(call_that_panics(&domain, |_| {}), -FI_EOTHER);
        assert_eq!(nodes.map(|node| exchange(&domain, node)), [[(7, false)]; 2]);
        domain.stop();
    }
}
