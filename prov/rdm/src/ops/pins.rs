//! The initiator's side of a region that is pinned on demand: one range for one operation.

use std::task::Poll;

use weft_transport::{ConnId, RemoteAccess, RemoteBuffer, Transports};

use super::job::OpId;
use super::table::Operations;
use crate::context::Context;
use crate::keys::PeerId;
use crate::wire::{Frame, FrameFlags, Target, Targets};

impl<T: Transports> Operations<T> {
    /// The rkeys for the first operation in line, or `None` if the target has declined. The range stays pinned until
    /// the operation or the connection ends.
    pub(super) fn poll_pin(
        &mut self,
        cx: &mut Context<T>,
        id: OpId,
        conn: ConnId,
        target: Target,
        access: RemoteAccess,
    ) -> Poll<Option<RemoteBuffer>> {
        match self.conns[conn].pin {
            Some((asker, Some(remote))) if asker == id => {
                return Poll::Ready(Some(remote).filter(|remote| remote.rkeys != [0; 3]));
            }
            Some((asker, None)) if asker == id => return Poll::Pending,
            _ => self.conns[conn].pin = Some((id, None)),
        }
        let op = &mut self.pending[id.slot()];
        let request = Frame::PinRequest {
            id: id.0,
            serial: (*op.pinned_on.insert(cx.streams[op.peer].serial)).into(),
            access: access.bits().into(),
            targets: Targets::one(target),
        };
        cx.request(op.peer, request, FrameFlags::empty(), &[]);
        Poll::Pending
    }

    pub fn on_pin_reply(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        id: u64,
        serial: u64,
        remote: RemoteBuffer,
    ) {
        if let Some(conn) = cx.streams[peer].conn_with_serial(serial)
            && let Some((asker, reply)) = &mut self.conns[conn].pin
            && asker.0 == id
        {
            *reply = Some(remote);
            cx.schedule.push(peer);
        }
    }
}
