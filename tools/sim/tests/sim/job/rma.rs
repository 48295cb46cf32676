//! Reads, writes and atomic operations, and the regions that they go to.

use super::*;

impl Job {
    fn post_rma(&mut self, id: usize, request: RmaRequest, buffers: Buffers) {
        let pair = self.records[id].pair;
        let (peer, options) = (self.peer(pair), self.options(id));
        let outcome = self.world.rma(pair.0, peer, options, request, buffers);
        self.after_post(id, outcome);
    }

    /// Notes an access to a lane, and fences it if an unfinished one overlaps.
    fn access(
        &mut self,
        pair: Pair,
        range: &Range<usize>,
        style: &mut Style,
    ) -> (&mut Lane, Targets) {
        let lane = self.lanes.entry(pair).or_insert_with(|| {
            let block = Block::zeroed(LANE);
            self.regions[&pair.1].insert(
                pair.0 as u64,
                Region::new(place(&self.device, &[span(&block)]), 0, RemoteAccess::all()),
                Pages::Fixed,
            );
            Lane {
                block,
                model: vec![0; LANE],
                accesses: Vec::new(),
            }
        });
        lane.accesses
            .retain(|(id, _)| self.records[*id].outcome.is_none());
        style.fence |= lane
            .accesses
            .iter()
            .any(|(_, other)| other.start < range.end && range.start < other.end);
        if style.fence {
            lane.accesses.clear();
        }
        lane.accesses.push((self.records.len(), range.clone()));
        (
            lane,
            Targets::one(Target {
                addr: range.start as u64,
                len: range.len() as u64,
                key: pair.0 as u64,
            }),
        )
    }

    pub fn write(&mut self, pair: Pair, range: Range<usize>, mut style: Style) -> usize {
        let bytes = pattern(self.records.len(), range.len());
        let (lane, targets) = self.access(pair, &range, &mut style);
        lane.model[range.clone()].copy_from_slice(&bytes);
        let (id, buffers) = self.record(
            pair,
            style,
            Check::Write { at: range.start },
            bytes.clone(),
            bytes,
        );
        self.post_rma(id, RmaRequest::Write { targets }, buffers);
        id
    }

    pub fn read(&mut self, pair: Pair, range: Range<usize>, mut style: Style) -> usize {
        let (lane, targets) = self.access(pair, &range, &mut style);
        let bytes = lane.model[range].to_vec();
        let (id, buffers) = self.record(pair, style, Check::Read, vec![0xdd; bytes.len()], bytes);
        self.post_rma(id, RmaRequest::Read { targets }, buffers);
        id
    }

    /// Writes to memory that may not exist.
    pub fn write_astray(&mut self, pair: Pair, target: Target) -> usize {
        let (id, buffers) = self.record(
            pair,
            SENT,
            Check::Send,
            vec![1; target.len as usize],
            vec![],
        );
        self.post_rma(
            id,
            RmaRequest::Write {
                targets: Targets::one(target),
            },
            buffers,
        );
        id
    }

    /// Closes the region that holds a lane. What is in it must stay as it is.
    pub fn close_lane(&mut self, (from, to): Pair) {
        self.regions[&to].remove(from as u64);
        self.world.call(to, |engine| engine.revoke(from as u64));
    }

    /// Adds 1 to the target's counter.
    pub fn add_one(&mut self, pair: Pair, fetch: bool, style: Style) -> usize {
        let counter = self.counters.entry(pair.1).or_insert_with(|| {
            let block = Block::zeroed(8);
            self.regions[&pair.1].insert(
                COUNTER_KEY,
                Region::new(place(&self.device, &[span(&block)]), 0, RemoteAccess::all()),
                Pages::Fixed,
            );
            Counter {
                block,
                added: 0,
                fetched: BTreeSet::new(),
            }
        });
        counter.added += 1;
        let style = Style {
            inject: false,
            data: false,
            split: false,
            ..style
        };
        let (id, result) = self.record(pair, style, Check::Add { fetch }, vec![0xdd; 8], vec![]);
        let targets = Targets::one(Target {
            addr: 0,
            len: 8,
            key: COUNTER_KEY,
        });
        let reduction = Reduction::new(Operator::Sum, Datatype::U64).unwrap();
        let request = RmaRequest::Atomic {
            targets,
            reduction,
            result: fetch.then_some(result),
        };
        self.post_rma(id, request, 1u64.to_ne_bytes().to_vec().into());
        id
    }
}
