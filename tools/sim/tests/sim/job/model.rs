//! The reference model that every completion, and what is left at the end, is checked against.
//!
//! Between two endpoints, the nth receive gets the nth message. Each initiator has its own lane in each target's
//! region, where it fences conflicting accesses, so a plain array predicts every read. Atomics count in one word.

use super::*;

/// A message this short is never a rendezvous unless its sender waits for the match, so nothing overtakes it.
const ALWAYS_EAGER: usize = 128;

impl Job {
    pub(super) fn harvest(&mut self, endpoint: usize) {
        while !self.world.engine(endpoint).completions().is_empty() {
            let completion = self
                .world
                .call(endpoint, |engine| engine.completions_mut().pop_front())
                .unwrap();
            if completion.cause == Cause::Written {
                let id = completion.data.unwrap() as usize;
                assert!(
                    !std::mem::replace(&mut self.records[id].noticed, true),
                    "write {id} is noticed twice"
                );
                assert!(
                    self.records[id].style.data,
                    "write {id} is noticed without remote data"
                );
                self.check_written(id);
            } else {
                self.check(endpoint, completion);
            }
        }
    }

    /// Checks that a write is in place, unless a later one may have replaced it.
    fn check_written(&self, id: usize) {
        let Record {
            pair,
            check: Check::Write { at },
            bytes,
            ..
        } = &self.records[id]
        else {
            panic!("no write")
        };
        let lane = &self.lanes[pair];
        if lane.model[*at..][..bytes.len()] == *bytes {
            assert!(
                span(&lane.block).slice(*at, bytes.len()).view().to_vec() == *bytes,
                "write {id} is not visible"
            );
        }
    }

    fn check(&mut self, endpoint: usize, completion: Completion) {
        let id = completion.op.context as usize;
        let Record { pair, fate, .. } = self.records[id];
        let excused = fate == Fate::Abandoned
            || fate != Fate::Ordinary && completion.error == Some(Error::Cancelled);
        let may_fail = self.lenient || !self.survives(pair) || excused;
        assert!(
            may_fail || completion.error.is_none(),
            "operation {id} failed: {:?}",
            completion.error
        );
        assert!(
            self.pending.remove(&id) || completion.error.is_some(),
            "operation {id} is reported unduly"
        );
        assert!(
            self.records[id].outcome.replace(completion.error).is_none(),
            "operation {id} completes twice"
        );
        let record = &self.records[id];
        assert_eq!(record.pair.0, endpoint);
        if fate == Fate::Abandoned {
            return assert!(
                record.block.to_vec().iter().all(|byte| *byte == 0xee),
                "{id} has used a buffer that is gone"
            );
        } else if completion.error.is_some() {
            return self.scribble(id);
        }
        if record.style.fence {
            let earlier = self.pending.range(..id).map(|id| &self.records[*id]);
            let mut earlier = earlier.filter(|other| other.pair == record.pair);
            assert!(
                earlier.all(|other| matches!(other.check, Check::Receive { .. })),
                "{id} has passed its fence"
            );
        }
        match record.check {
            Check::Send if record.style.level == CompletionLevel::Match => {
                assert!(
                    !self
                        .unposted
                        .get(&record.pair)
                        .is_some_and(|ids| ids.contains(&id)),
                    "{id} is not matched"
                );
            }
            Check::Receive { message } => {
                assert_eq!(
                    completion.len,
                    record.bytes.len(),
                    "receive {id} has the wrong length"
                );
                assert_eq!(
                    completion.data,
                    self.records[message].style.data.then_some(message as u64)
                );
                assert!(
                    record.block.to_vec() == record.bytes,
                    "receive {id} has the wrong bytes"
                );
                if completion.len <= ALWAYS_EAGER
                    && self.records[message].style.level != CompletionLevel::Match
                {
                    let latest = self.latest_eager.insert(record.pair, id);
                    assert!(
                        latest < Some(id),
                        "receive {id} is reported after receive {latest:?}"
                    );
                }
            }
            Check::Write { .. } if record.style.level >= CompletionLevel::Delivery => {
                self.check_written(id)
            }
            Check::Read => assert!(
                record.block.to_vec() == record.bytes,
                "read {id} has the wrong bytes"
            ),
            Check::Add { fetch: true } => {
                let (old, counter) = (
                    span(&record.block).view().word(0),
                    self.counters.get_mut(&record.pair.1).unwrap(),
                );
                assert!(
                    old < counter.added && counter.fetched.insert(old),
                    "atomic {id} fetched {old}"
                );
            }
            _ => {}
        }
        self.scribble(id);
    }

    /// Whether an operation is known to have taken effect, once the job has settled.
    fn took_effect(&self, record: &Record) -> bool {
        record.outcome.flatten().is_none() && self.survives(record.pair)
    }

    /// Only what a failed operation or a dead endpoint may have touched is in doubt.
    pub(super) fn check_remains(&self) {
        for endpoint in &self.living {
            assert!(
                !self.world.engine(*endpoint).has_unexpected(),
                "endpoint {endpoint} has a message too many"
            );
        }
        let (mut doubtful_lanes, mut doubtful_adds) = (BTreeSet::new(), BTreeMap::new());
        for (id, record) in self.records.iter().enumerate() {
            match record.check {
                Check::Write { .. } if self.took_effect(record) => {
                    assert_eq!(
                        record.noticed, record.style.data,
                        "the notice of write {id}"
                    );
                }
                Check::Write { .. } => _ = doubtful_lanes.insert(record.pair),
                Check::Add { .. } if !self.took_effect(record) => {
                    *doubtful_adds.entry(record.pair.1).or_insert(0) += 1
                }
                _ => {}
            }
        }
        for (pair, lane) in self
            .lanes
            .iter()
            .filter(|(pair, _)| !doubtful_lanes.contains(*pair))
        {
            assert!(
                lane.block.to_vec() == lane.model,
                "the lane of {pair:?} differs from the model"
            );
        }
        for (endpoint, counter) in &self.counters {
            let possible =
                counter.added - doubtful_adds.get(endpoint).unwrap_or(&0)..=counter.added;
            let value = span(&counter.block).view().word(0);
            assert!(
                possible.contains(&value),
                "the counter of {endpoint} is {value}, not in {possible:?}"
            );
        }
        let has_shm = self.world.events().shm_connections > 0;
        assert!(
            self.world.registrations() <= (1 + usize::from(has_shm)) * self.lanes.len(),
            "memory stays registered after its operation"
        );
    }
}
