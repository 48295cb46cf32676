//! Taking in eager messages and writes that are longer than a frame.

use weft_transport::{Transports, View};

use super::job::{Destination, Reassembly};
use super::responder::count_copied;
use super::table::Operations;
use crate::context::Context;
use crate::keys::PeerId;
use crate::op::{Completion, RxQueue};

use crate::wire::Malformed;

const NESTED: Malformed = Malformed("a message begins inside another");

impl<T: Transports> Operations<T> {
    pub fn on_begin(
        &mut self,
        cx: &mut Context<T>,
        queue: RxQueue,
        envelope: Completion,
        first: View,
    ) -> Result<(), Malformed> {
        if self.test(envelope.source, |queues| queues.reassembly.is_some()) {
            return Err(NESTED);
        }
        let to = match cx.take_posted(queue, &envelope) {
            Some(receive) => Destination::Posted(receive),
            None => Destination::Heap(Vec::with_capacity(envelope.len)),
        };
        self.reassemble(cx, Reassembly::new(queue, envelope, to), first)
    }

    pub fn reassemble(
        &mut self,
        cx: &mut Context<T>,
        reassembly: Reassembly,
        first: View,
    ) -> Result<(), Malformed> {
        let peer = reassembly.envelope.source;
        match &mut self.queues(cx, peer).reassembly {
            Some(_) => return Err(NESTED),
            slot => *slot = Some(reassembly.into()),
        }
        self.on_more(cx, peer, first)
    }

    pub fn on_more(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        segment: View,
    ) -> Result<(), Malformed> {
        let slot = &mut self.queues(cx, peer).reassembly;
        let open = match slot {
            Some(open) if segment.len() <= open.envelope.len - open.at => open,
            _ => return Err(Malformed("a segment belongs to no message")),
        };
        match &mut open.to {
            Destination::Posted(receive) => {
                let stored = cx.store(&receive.buffers, open.at, segment);
                open.envelope.error = open.envelope.error.or(stored.err());
            }
            Destination::Heap(bytes) => segment.append_to(bytes),
            Destination::Region { grant, .. } => {
                if let Ok(Err(error)) = grant.as_ref().map(|grant| grant.store(open.at, segment)) {
                    *grant = Err(error);
                }
            }
        }
        open.at += segment.len();
        if let Some(whole) = slot.take_if(|open| open.at == open.envelope.len) {
            let (queue, envelope) = (whole.queue, whole.envelope);
            match whole.to {
                Destination::Posted(receive) => {
                    let completion = receive.completion(envelope);
                    let failure = envelope.error.map(|error| completion.failed(error));
                    cx.complete(failure.unwrap_or(completion), receive.multi)
                }
                Destination::Heap(bytes) => self.on_reassembled(cx, queue, envelope, bytes),
                Destination::Region { id, grant } => {
                    count_copied(cx, &grant, envelope.len);
                    self.responder.finish_write(cx, id, envelope, grant)
                }
            }
        }
        Ok(())
    }
}
