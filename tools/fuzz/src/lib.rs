//! A simulated endpoint with work in flight, for fuzz targets to feed.

use weft_rdm::wire::{Target, Targets};
use weft_rdm::*;
use weft_sim::{Block, MILLISECOND, Profile, World};
use weft_transport::{Buffers, Name, RemoteAccess, WIRE_VERSION};

/// The length of a datagram's header.
pub const HEAD_LEN: usize = 48;
const ROOM: usize = 256;
const QUEUE: RxQueue = RxQueue::untagged(0);
const GOOD_TAG: u64 = 0x600d;

/// Fills in the version, the two incarnations and the signature, so that the rest gets looked at.
fn sign(datagram: &mut [u8], from: &Name, to: &Name) {
    if datagram.len() >= HEAD_LEN {
        datagram[0] = WIRE_VERSION;
        datagram[8..16].copy_from_slice(&from.id().to_le_bytes());
        datagram[16..24].copy_from_slice(&to.id().to_le_bytes());
        let signature = JobKey::new(b"").sign(&datagram[8..24]) as u32;
        datagram[24..28].copy_from_slice(&signature.to_le_bytes());
    }
}

/// Gives endpoint 0 these datagrams as endpoint 1's. It must keep to its buffers and go on serving endpoint 2.
pub fn survive(datagrams: impl IntoIterator<Item = Vec<u8>>) {
    let block = Block::zeroed(7 * ROOM);
    // SAFETY: the block is declared before the world, so it outlives every engine.
    let memory = unsafe { block.span() };
    let [region, inbox, sink] = [1, 3, 5].map(|index| memory.slice(index * ROOM, ROOM));
    let mut world = World::new(0, Profile::ROCE);
    for _ in 0..3 {
        let process = world.add_process(4);
        world.add_endpoint(process, |config| {
            let exposed = Region::new(region, 0, RemoteAccess::all());
            config.regions.insert(0, exposed, weft_rdm::Pages::Fixed);
        });
    }
    let names = [0, 1, 2].map(|endpoint| world.name(endpoint));
    let options = |level| TxOptions::new(OpContext::default(), level, QUEUE);
    world.set_stopped(1, true);

    let source = world.call(0, |engine| engine.hold(&names[1], 1));
    let filter = Filter {
        source,
        ..Filter::ALL
    };
    world.receive(0, QUEUE, filter, Buffers::One(inbox), OpContext::default());
    let targets = Targets::one(Target {
        addr: 0,
        len: ROOM as u64,
        key: 0,
    });
    let read = RmaRequest::Read { targets };
    let injected = options(CompletionLevel::Inject);
    let matched = options(CompletionLevel::Match);
    world
        .rma(0, source, injected, read, Buffers::One(sink))
        .unwrap();
    world
        .send(0, source, matched, 0, Buffers::One(region))
        .unwrap();

    for mut datagram in datagrams {
        sign(&mut datagram, &names[1], &names[0]);
        world.inject_datagram(0, datagram);
        world.run_for(MILLISECOND);
    }
    world.run_for(300 * MILLISECOND);

    let peer = world.call(2, |engine| engine.hold(&names[0], 0));
    let delivered = options(CompletionLevel::Delivery);
    world
        .send(2, peer, delivered, GOOD_TAG, Buffers::EMPTY)
        .unwrap();
    world.run_for(MILLISECOND);
    let completion = world.engine(2).completions().front();
    assert_eq!(completion.map(|completion| completion.error), Some(None));
    assert!(
        block
            .to_vec()
            .chunks(ROOM)
            .step_by(2)
            .flatten()
            .all(|byte| *byte == 0),
        "a guard is overwritten"
    );
}
