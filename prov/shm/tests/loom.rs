//! Runs the transport's `signal` module and the engine's ring accounts under loom, which tries the interleavings of up
//! to three preemptions, with weak memory. loom has no `membarrier`, so both sides use fences.

#[allow(dead_code)]
#[path = "../src/signal.rs"]
mod signal;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;
use signal::{Barrier, Doorbell, End, Slot};
use weft_rdm::Ring;
use weft_transport::{RingUpdate, Rings, Span};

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

fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    // A loop that makes no progress passes this bound and fails.
    builder.max_branches = 2000;
    builder.preemption_bound = Some(3);
    builder.check(model);
}

const FRAME: usize = 8;
const SLOTS: usize = 2;
const FRAMES: u64 = 2 * SLOTS as u64 + 1;

/// Its memory stays zero, which reads as frames of 8 bytes. loom's cells stand for what they hold.
fn ring() -> Ring {
    let memory = Span::from(vec![0u8; (SLOTS + 1) * FRAME].leak()).into();
    let rings = Rings {
        tx: memory,
        rx: memory,
        size: (SLOTS * FRAME) as u32,
        rx_size: (SLOTS * FRAME) as u32,
        least_size: (SLOTS * FRAME) as u32,
        window: 0,
        burst: 0,
        eager: 0,
    };
    // SAFETY: the memory is leaked.
    unsafe { Ring::new(rings) }
}

#[test]
fn frames_are_read_whole_and_in_order_around_the_ring() {
    explore(|| {
        let shared = Arc::new(<([End; 2], [UnsafeCell<u64>; SLOTS])>::default());
        let theirs = shared.clone();
        let writer = thread::spawn(move || {
            let ([mine, other], cells) = &*theirs;
            let mut ring = ring();
            let mut last = 0;
            for frame in 1..=FRAMES {
                loop {
                    if let Some(update) = other.poll(&mut last) {
                        ring.on_update(update).unwrap();
                    }
                    if ring.reserve(FRAME).is_some() {
                        break;
                    }
                    thread::yield_now();
                }
                let write = ring.next_write().unwrap();
                // SAFETY: loom fails the test if this races with the reader.
                cells[write.at / FRAME].with_mut(|cell| unsafe { *cell = frame });
                mine.publish(write.update, other, Barrier::Full);
                ring.on_written(write);
            }
        });
        let ([other, mine], cells) = &*shared;
        let mut ring = ring();
        let mut last = 0;
        for frame in 1..=FRAMES {
            let position = loop {
                // SAFETY: the bytes are not used.
                if let Some((position, ..)) = unsafe { ring.next_frame() }.unwrap() {
                    break position as usize;
                }
                match other.poll(&mut last) {
                    Some(update) => ring.on_update(update).unwrap(),
                    None => thread::yield_now(),
                }
            };
            // SAFETY: loom fails the test if this races with the writer.
            let read = cells[position / FRAME % SLOTS].with(|cell| unsafe { *cell });
            assert_eq!(read, frame);
            let write = ring.credit_write();
            mine.publish(write.update, other, Barrier::Full);
            ring.on_written(write);
        }
        writer.join().unwrap();
    });
}

/// Two peers publish while the owner, which watches the first, goes to sleep.
#[test]
fn an_endpoint_that_goes_to_sleep_sees_every_update_or_is_woken() {
    const SLOT_OF: [Slot; 2] = [Slot(3), Slot(70)];
    explore(|| {
        let shared = Arc::new(<(Doorbell, [[End; 2]; 2])>::default());
        let (doorbell, pairs) = &*shared;
        pairs[0][0].watch();
        let peers = [0, 1].map(|peer| {
            let shared = shared.clone();
            thread::spawn(move || {
                let (doorbell, [owner, mine]) = (&shared.0, &shared.1[peer]);
                let update = RingUpdate::unpack(8);
                mine.publish(update, owner, Barrier::Full) && doorbell.ring(SLOT_OF[peer])
            })
        });

        let mut last = [0; 2];
        let poll = |last: &mut [u64; 2]| {
            if doorbell.is_rung() {
                doorbell.answer(|slot| {
                    let peer = usize::from(slot == SLOT_OF[1]);
                    pairs[peer][1].poll(&mut last[peer]);
                });
            }
        };
        End::unwatch([&pairs[0][0]].into_iter(), || ());
        pairs[0][1].poll(&mut last[0]);
        doorbell.sleep();
        poll(&mut last);
        if peers.map(|peer| peer.join().unwrap()).contains(&true) {
            poll(&mut last);
        }
        assert_eq!(
            last, [8; 2],
            "an update is neither seen nor followed by a wake-up"
        );
    });
}
