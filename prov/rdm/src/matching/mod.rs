//! Matching receives with messages, oldest first, in time that does not grow with the queues.
//!
//! MPI ignores a few tag bits on every receive, so "exact or wildcard" is no useful split. Instead receives
//! fall into [`Class`]es, and within a class a match is equality of keys, which a hash table finds. While
//! things match near the head of a queue, as they mostly do, nothing is hashed at all.

mod chains;
mod posted;
mod unexpected;

pub use posted::{Posted, Receive};
pub use unexpected::{Body, Message, Offer, Unexpected};

use crate::op::{Filter, PeerId};

/// How many entries are compared one by one before a queue is indexed.
const SCAN: usize = 2;

/// Which parts of a message a receive looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Class {
    ignore: u64,
    directed: bool,
}

type Key = (u64, PeerId);

impl Class {
    fn of(filter: &Filter) -> Class {
        Class {
            ignore: filter.ignore,
            directed: filter.source != PeerId::ANY,
        }
    }

    #[inline]
    fn key(self, tag: u64, source: PeerId) -> Key {
        (
            tag & !self.ignore,
            if self.directed { source } else { PeerId::ANY },
        )
    }
}

/// One receive queue.
#[derive(Default)]
pub struct Inbox {
    pub posted: Posted,
    pub unexpected: Unexpected,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Buffers, Token};

    /// Both queues against plain lists, with more classes than there are indexes.
    #[test]
    fn matches_agree_with_a_linear_search() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut inbox, mut receives, mut messages) =
                (Inbox::default(), Vec::new(), Vec::new());
            for step in 0..600 {
                let (tag, source) = (rng.u64(0..16), PeerId(rng.u32(0..3)));
                if rng.u64(0..100) < if step / 100 % 2 == 0 { 20 } else { 80 } {
                    let ignore = rng.choice([0, 0, 0, 1, 6, !0]).unwrap();
                    let filter = Filter {
                        tag,
                        ignore,
                        source: if rng.bool() { source } else { PeerId::ANY },
                    };
                    let expected = messages
                        .iter()
                        .position(|(tag, source, _)| filter.accepts(*tag, *source));
                    let found = inbox
                        .unexpected
                        .find(&filter)
                        .map(|id| inbox.unexpected.remove(id).data);
                    assert_eq!(
                        found,
                        expected.map(|at| messages.remove(at).2),
                        "seed {seed}"
                    );
                    if found.is_none() {
                        receives.push((filter, step));
                        inbox.posted.push(Receive::new(
                            filter,
                            Buffers::EMPTY,
                            Token {
                                context: step,
                                label: 0,
                            },
                        ));
                    }
                } else {
                    let expected = receives
                        .iter()
                        .position(|(filter, _)| filter.accepts(tag, source));
                    let found = inbox
                        .posted
                        .take(tag, source)
                        .map(|receive| receive.token.context);
                    assert_eq!(
                        found,
                        expected.map(|at| receives.remove(at).1),
                        "seed {seed}"
                    );
                    if found.is_none() {
                        messages.push((tag, source, step));
                        inbox.unexpected.push(Message {
                            tag,
                            data: step,
                            has_data: true,
                            source,
                            body: Body::NONE,
                        });
                    }
                }
            }
        }
    }
}
