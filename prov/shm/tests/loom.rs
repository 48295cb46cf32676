//! Runs the link's `signal` module and the engine's ring accounts under loom, which tries the interleavings of up
//! to three preemptions, with weak memory. loom has no `membarrier`, so both sides use fences.

#[allow(dead_code)]
#[path = "../src/signal.rs"]
mod signal;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;
use signal::{Doorbell, End, Line};
use weft_rdm::link::{Note, Rings};
use weft_rdm::{Pipe, Span};

/// loom weakens `SeqCst` accesses to acquire and release. Fences around them restore their order.
mod atomic {
    use std::sync::atomic::Ordering::{self, SeqCst};

    pub use loom::sync::atomic::fence;

    #[derive(Default)]
    pub struct AtomicU64(loom::sync::atomic::AtomicU64);

    fn ordered<R>(order: Ordering, access: impl FnOnce() -> R) -> R {
        let result = access();
        if order == SeqCst {
            fence(SeqCst);
        }
        result
    }

    impl AtomicU64 {
        pub fn load(&self, order: Ordering) -> u64 {
            self.0.load(order)
        }

        pub fn store(&self, value: u64, order: Ordering) {
            ordered(order, || self.0.store(value, order));
        }

        pub fn swap(&self, value: u64, order: Ordering) -> u64 {
            ordered(order, || self.0.swap(value, order))
        }

        pub fn fetch_or(&self, bits: u64, order: Ordering) -> u64 {
            ordered(order, || self.0.fetch_or(bits, order))
        }
    }
}

fn word() -> Line<atomic::AtomicU64> {
    Line(Default::default())
}

fn end() -> End {
    End {
        note: word(),
        watching: word(),
    }
}

fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    // A loop that makes no progress passes this bound and fails.
    (builder.max_branches, builder.preemption_bound) = (2000, Some(3));
    builder.check(model);
}

const FRAME: usize = 8;
const SLOTS: usize = 2;
const FRAMES: u64 = 2 * SLOTS as u64 + 1;

/// Only the offsets of this pipe's memory are used: loom's cells stand for the bytes.
fn pipe() -> (Pipe, u64) {
    let memory = Span::from(vec![0u8; (SLOTS + 1) * FRAME].leak());
    (
        Pipe::new(Rings {
            tx: memory,
            rx: memory,
            size: (SLOTS * FRAME) as u32,
            window: 0,
            burst: 0,
            eager: 0,
        }),
        memory.addr(),
    )
}

#[test]
fn frames_are_read_whole_and_in_order_around_the_ring() {
    explore(|| {
        let shared = Arc::new(([end(), end()], [(); SLOTS].map(|()| UnsafeCell::new(0))));
        let theirs = shared.clone();
        let writer = thread::spawn(move || {
            let (([mine, other], ring), (mut pipe, base), mut last) = (&*theirs, pipe(), 0);
            for frame in 1..=FRAMES {
                let room = loop {
                    other
                        .news(&mut last)
                        .into_iter()
                        .for_each(|note| pipe.hear(note).unwrap());
                    match pipe.reserve(FRAME) {
                        Some(room) => break room,
                        None => thread::yield_now(),
                    }
                };
                // SAFETY: loom fails the test if this races with the reader.
                ring[(room.addr() - base) as usize / FRAME]
                    .with_mut(|slot| unsafe { *slot = frame });
                pipe.flush(|_, _, note| mine.publish(note, other, false));
            }
        });
        let (([other, mine], ring), (mut pipe, _), mut last) = (&*shared, pipe(), 0);
        for frame in 1..=FRAMES {
            while pipe.unread().is_none() {
                match other.news(&mut last) {
                    Some(note) => pipe.hear(note).unwrap(),
                    None => thread::yield_now(),
                }
            }
            // SAFETY: loom fails the test if this races with the writer.
            assert_eq!(
                ring[pipe.consumed as usize / FRAME % SLOTS].with(|slot| unsafe { *slot }),
                frame
            );
            pipe.consumed += FRAME as u64;
            pipe.send_note(false, |_, _, note| mine.publish(note, other, false));
        }
        writer.join().unwrap();
    });
}

/// Two peers publish while the owner, which watches the first, goes to sleep.
#[test]
fn an_endpoint_that_goes_to_sleep_sees_every_note_or_is_woken() {
    const SLOT_OF: [usize; 2] = [3, 70];
    explore(|| {
        let doorbell = Doorbell {
            summary: word(),
            asleep: word(),
            rung: [(); 64].map(|()| Default::default()),
        };
        let shared = Arc::new((doorbell, [[end(), end()], [end(), end()]]));
        let (doorbell, pairs) = &*shared;
        pairs[0][0].watch();
        let peers = [0, 1].map(|peer| {
            let shared = shared.clone();
            thread::spawn(move || {
                let (doorbell, [owner, mine]) = (&shared.0, &shared.1[peer]);
                mine.publish(
                    Note {
                        written: 8,
                        ..Note::default()
                    },
                    owner,
                    false,
                ) && doorbell.ring(SLOT_OF[peer] as u32)
            })
        });

        let mut last = [0; 2];
        let poll = |last: &mut [u64; 2]| {
            if doorbell.is_rung() {
                doorbell.answer(|slot| {
                    let peer = usize::from(slot == SLOT_OF[1]);
                    pairs[peer][1].news(&mut last[peer]);
                });
            }
        };
        End::unwatch([&pairs[0][0]].into_iter(), || ());
        pairs[0][1].news(&mut last[0]);
        doorbell.sleep();
        poll(&mut last);
        if peers.map(|peer| peer.join().unwrap()).contains(&true) {
            poll(&mut last);
        }
        assert_eq!(
            last, [8; 2],
            "a note is neither seen nor followed by a wake-up"
        );
    });
}
