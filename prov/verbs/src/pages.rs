//! Ranges of addresses, and the pages that they touch.

use std::ops::Range;

use weft_transport::Span;

pub fn range_of(memory: Span) -> Range<u64> {
    memory.addr()..memory.addr().saturating_add(memory.len() as u64)
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

pub fn page_numbers(range: &Range<u64>) -> Range<u64> {
    let page = rustix::param::page_size() as u64;
    range.start / page..range.end.div_ceil(page)
}

/// `range`, widened to whole pages.
pub fn whole_pages(range: &Range<u64>) -> Range<u64> {
    let page = rustix::param::page_size() as u64;
    let numbers = page_numbers(range);
    numbers.start * page..numbers.end.saturating_mul(page)
}

/// The size of the pages that `memory` touches, which is what the kernel charges for it.
pub fn footprint(memory: &Range<u64>) -> usize {
    let pages = whole_pages(memory);
    (pages.end - pages.start) as usize
}
