//! The receiving half of a stream that goes by datagram.

use std::ops::Range;

use weft_transport::View;

use super::bytes::ByteQueue;
use super::sender::WINDOW;
use crate::wire::Malformed;

/// Bounds the work that scattered datagrams can cause.
const MAX_RANGES: usize = 128;

/// Bytes that have arrived and do not yet make the next whole frame.
#[derive(Default)]
pub struct ReorderBuffer {
    /// The stream offset of the first byte.
    base: u64,
    bytes: ByteQueue,
    /// Sorted, apart and not empty.
    ranges: Vec<Range<u64>>,
}

impl ReorderBuffer {
    pub fn ranges(&self) -> &[Range<u64>] {
        &self.ranges
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Whether bytes at `offset` follow all that has come, with no gap.
    #[inline]
    pub fn is_next(&self, consumed: u64, offset: u64) -> bool {
        match &self.ranges[..] {
            [] => offset == consumed,
            [only] => only.start <= consumed && only.end == offset,
            _ => false,
        }
    }

    /// Drops everything before `consumed`.
    pub fn advance(&mut self, consumed: u64) {
        self.bytes.pop((consumed - self.base) as usize);
        self.base = consumed;
        self.ranges.retain_mut(|range| {
            range.start = range.start.max(consumed);
            !range.is_empty()
        });
    }

    /// Takes in `body`, which belongs at `offset` of a stream that is `consumed` so far. `consume` gets the bytes
    /// that are next in order, and says how many it has used.
    pub fn receive(
        &mut self,
        consumed: u64,
        offset: u64,
        body: View,
        mut consume: impl FnMut(View) -> Result<usize, Malformed>,
    ) -> Result<(), Malformed> {
        if offset > consumed + WINDOW as u64 {
            return Ok(());
        }
        let body = body.skip((consumed.saturating_sub(offset) as usize).min(body.len()));
        self.advance(consumed);
        self.insert(offset.max(consumed), body);
        if let Some(first) = self.ranges.first().filter(|first| first.start == consumed) {
            let used = consume(self.bytes.view().slice(0, (first.end - consumed) as usize))?;
            self.advance(consumed + used as u64);
        }
        Ok(())
    }

    fn insert(&mut self, offset: u64, bytes: View) {
        let mut new = offset..offset + bytes.len() as u64;
        let first = self.ranges.partition_point(|range| range.end < new.start);
        let last = self.ranges.partition_point(|range| range.start <= new.end);
        if new.is_empty() || first == last && first > 0 && self.ranges.len() >= MAX_RANGES {
            return;
        }
        match (offset - self.base) as usize {
            at if at == self.bytes.len() => self.bytes.push(bytes),
            at => _ = self.bytes.span(at, bytes.len()).fill(bytes),
        }
        if first < last {
            new = new.start.min(self.ranges[first].start)..new.end.max(self.ranges[last - 1].end);
        }
        self.ranges.splice(first..last, [new]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shuffled_and_repeated_pieces_come_out_once_and_in_order() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let stream: Vec<u8> = (0..800).map(|_| rng.u8(..)).collect();
            let mut starts: Vec<usize> = (0..stream.len())
                .step_by(25)
                .flat_map(|at| [at, at])
                .collect();
            rng.shuffle(&mut starts);
            let (mut buffer, mut out) = (ReorderBuffer::default(), Vec::new());
            for at in starts {
                let piece = &stream[at..stream.len().min(at + rng.usize(25..60))];
                let outcome = buffer.receive(out.len() as u64, at as u64, piece.into(), |ready| {
                    let whole = ready.slice(0, ready.len() / 16 * 16);
                    whole.append_to(&mut out);
                    Ok(whole.len())
                });
                assert_eq!(outcome, Ok(()));
            }
            assert!(out == stream && buffer.is_empty(), "seed {seed}");
        }
    }
}
