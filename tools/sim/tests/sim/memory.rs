//! What peers cost, measured by an allocator that counts each thread's bytes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use weft_sim::{MILLISECOND, Profile, SECOND};

use crate::job::*;
use crate::seeds::*;

struct Counting;

thread_local! {
    static HELD: Cell<isize> = const { Cell::new(0) };
}

// SAFETY: it passes every call on to the system's allocator, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.set(HELD.get() + layout.size() as isize);
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What an endpoint holds on the heap, found by ending it.
fn weigh(job: &mut Job, endpoint: usize) -> isize {
    let before = HELD.get();
    job.world.kill(endpoint);
    before - HELD.get()
}

/// Endpoint 0 exchanges messages with each of its clients. With `dying`, it then lets go and they end.
fn serve(profile: Profile, clients: usize, dying: bool) -> isize {
    let mut job = Job::new(
        &Case {
            seed: 0,
            profile: profile.compact(),
            fault: None,
        },
        1 + clients,
        4,
    );
    for client in 1..=clients {
        job.message((client, 0), 50, SENT);
        job.message((0, client), 50, DELIVERED);
        job.settle();
        job.run_for(5 * MILLISECOND);
        if dying {
            job.kill(client);
            let peer = job.peer((0, client));
            job.world
                .call(0, |engine| engine.release(peer, client as u32));
            job.run_for(50 * MILLISECOND);
        }
    }
    job.run_for(15 * SECOND);
    job.wait_until_idle();
    weigh(&mut job, 0)
}

#[test]
fn an_idle_peer_costs_at_most_256_bytes() {
    for profile in [Profile::IWARP, Profile::ROCE] {
        let base = serve(profile, 32, false);
        // Tables grow in steps, so some counts leave them nearly full and others at their emptiest.
        for peers in (900..1300).step_by(50) {
            let each = (serve(profile, peers, false) - base) / (peers as isize - 32);
            println!("{each} bytes for each of {peers} peers");
            assert!(
                (64..=256).contains(&each),
                "{each} bytes for each of {peers} peers"
            );
        }
    }
}

#[test]
fn clients_that_have_gone_cost_nothing() {
    for profile in [Profile::IWARP, Profile::ROCE] {
        let [few, many] = [1200, 2400].map(|clients| serve(profile, clients, true));
        assert!(many < few + few / 4, "{few} bytes grew to {many}");
    }
}
