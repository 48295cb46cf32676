//! Where an engine's successes go as they happen.

use weft_rdm::{Completion, CompletionSink};

use super::cq::{Entry, EntryArray};
use super::keys::CqId;
use super::outputs::Outputs;
use super::route::{CompletionRoute, RouteFlags};

/// The queue that a call is reading, and the array that it fills.
pub struct Reader<'a, A> {
    cq: Option<CqId>,
    array: &'a mut A,
}

impl<'a, A> Reader<'a, A> {
    /// The queue must be empty, so that no entry overtakes another.
    #[inline(always)]
    pub fn new(cq: CqId, array: &'a mut A) -> Self {
        let cq = Some(cq);
        Reader { cq, array }
    }

    pub fn none(array: &'a mut A) -> Self {
        Reader { cq: None, array }
    }
}

pub struct Sink<'a, 'b, A> {
    outputs: &'a mut Outputs,
    reader: Reader<'b, A>,
}

impl<'a, 'b, A> Sink<'a, 'b, A> {
    #[inline(always)]
    pub fn new(outputs: &'a mut Outputs, reader: Reader<'b, A>) -> Self {
        Sink { outputs, reader }
    }
}

/// It declines what needs more than a queue and a counter: a look-up in the address vector, a
/// collective, or a counter that triggered operations wait for.
impl<A: EntryArray> CompletionSink for Sink<'_, '_, A> {
    #[inline(always)]
    fn accept(&mut self, completion: &Completion, av_index: impl FnOnce() -> Option<u32>) -> bool {
        let route = CompletionRoute::of(completion.op);
        let mut entry = Entry::new(route, completion);
        if self.reader.cq.is_some_and(|cq| route.only_reports_to(cq))
            && self.reader.array.push(&entry)
        {
            return true;
        }
        if route.has(RouteFlags::STEP) {
            return false;
        }
        if route.has(RouteFlags::SOURCE) {
            let Some(index) = av_index() else {
                return false;
            };
            entry.source = self.outputs.source(index);
        }
        if let Some(cntr) = route.cntr()
            && !self.outputs.count_unless_awaited(cntr)
        {
            return false;
        }
        if let Some(cq) = route.reported_to()
            && !(Some(cq) == self.reader.cq && self.reader.array.push(&entry))
        {
            self.outputs.write_cq(cq, entry);
        }
        true
    }
}
