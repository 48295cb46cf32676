//! The paths of a small message on an open connection. Each handles the usual case in a straight line, and
//! leaves everything else untouched for the general code.

use super::Engine;
use super::state::Awaited;
use super::submit::data_flag;
use crate::link::{ConnId, Links, Note};
use crate::matching::Receive;
use crate::mem::{Buffers, Span, View};
use crate::op::{Completion, Filter, Level, PeerId, Queue, Token};
use crate::wire::{ACK, Frame, Header, MAX_PAYLOAD, MESSAGE};

/// What became of a message that was offered to [`Engine::send_quickly`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quick {
    /// Nothing has happened: use [`Engine::send`].
    Declined,
    /// As `Declined`, and only because the ring has no room.
    Full,
    /// It has reached `Level::Sent`.
    Sent,
    /// As `Sent`, and the engine has done other work, which may have left completions or a backlog.
    SentAndMore,
}

/// How a message is to be sent.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub queue: Queue,
    pub tag: u64,
    pub data: Option<u64>,
    /// Completes this token when the peer has the message.
    pub confirm: Option<Token>,
    pub more: bool,
}

impl<L: Links> Engine<L> {
    /// Writes a message straight into the peer's ring, if it is small and nothing is queued before it.
    #[inline(always)]
    pub fn send_quickly(&mut self, id: PeerId, envelope: Envelope, bytes: View) -> Quick {
        let (
            len,
            Envelope {
                queue,
                tag,
                data,
                confirm,
                more,
            },
        ) = (bytes.len(), envelope);
        let Some(peer) = self
            .peers
            .get_mut(id.0 as usize)
            .filter(|_| len <= MAX_PAYLOAD)
        else {
            return Quick::Declined;
        };
        let number = peer.conn;
        let Some(conn) = self
            .conns
            .get_mut(number as usize)
            .filter(|conn| conn.clear)
        else {
            return Quick::Declined;
        };
        let frame = Frame::Message {
            tag,
            data: data.unwrap_or(0),
        };
        let header = frame.header(
            data_flag(data) | if confirm.is_some() { ACK } else { 0 },
            queue,
            len,
        );
        let Some(room) = conn.pipe.reserve(header.size()) else {
            return Quick::Full;
        };
        header.write(&frame, room).fill(bytes);

        let (kind, more) = (conn.route.kind, more || conn.pipe.is_bursting(self.polls));
        let flushed = !more
            && conn.pipe.flush_last(
                header.size(),
                #[inline(always)]
                |at, len, note| self.links.send(number, kind, at, len, note),
            );
        peer.bytes_sent += len as u64;
        let traffic = self.stats.on(kind);
        traffic.messages_sent += 1;
        traffic.bytes_sent += len as u64;
        if conn.cached {
            self.cache.count(&mut peer.usage, len);
            self.cache.touch(number);
        }
        if let Some(token) = confirm {
            let offset = conn.tx_base.wrapping_add(conn.pipe.written);
            peer.work().awaiting.push_back(Awaited {
                offset,
                token,
                level: Level::Delivered,
            });
        }
        // Behind a full window, the peer's next note sends it.
        if (flushed || !conn.pipe.can_flush()) && self.dirty.is_empty() {
            return Quick::Sent;
        }
        self.finish_send(id, more);
        Quick::SentAndMore
    }

    #[inline(never)]
    pub(super) fn finish_send(&mut self, id: PeerId, more: bool) {
        self.mark(id);
        if !more {
            self.catch_up();
        }
    }

    /// Posts a receive if no message is waiting in its queue. Otherwise returns false: use [`Engine::receive`].
    #[inline(always)]
    pub fn receive_quickly(
        &mut self,
        queue: Queue,
        filter: Filter,
        buffer: Span<'static>,
        token: Token,
    ) -> bool {
        let source = self.peers.get(filter.source.0 as usize);
        let plain = source.is_none_or(|peer| peer.dead.is_none() && !peer.name.is_bare());
        let inbox = self
            .inboxes
            .get_mut(usize::from(queue.0))
            .filter(|inbox| plain && inbox.unexpected.is_empty() && inbox.posted.has_room());
        inbox
            .map(|inbox| {
                inbox
                    .posted
                    .push(Receive::new(filter, Buffers::One(buffer), token))
            })
            .is_some()
    }

    /// Takes in a note, and copies its messages to the oldest receives for as long as they match.
    /// Returns false if anything is left to do; taking the note in again does no harm.
    #[inline(always)]
    pub(super) fn hear_quickly(
        &mut self,
        number: ConnId,
        note: Note,
        take: &mut impl FnMut(&Completion) -> bool,
    ) -> bool {
        let Some(conn) = self
            .conns
            .get_mut(number as usize)
            .filter(|conn| conn.clear && !note.closing)
        else {
            return false;
        };
        let (source, pipe) = (conn.peer, &mut conn.pipe);
        let (Some(base), Some(peer)) = (conn.rx_base, self.peers.get_mut(source.0 as usize)) else {
            return false;
        };
        if base.wrapping_add(pipe.consumed) != peer.consumed || pipe.hear(note).is_err() {
            return false;
        }
        while let Some(bytes) = pipe.unread() {
            if bytes.len() < 24 {
                return false;
            }
            let (word, tag) = (bytes.word(0), bytes.word(1));
            let header = Header {
                kind: MESSAGE,
                fields: 2,
                ..Header::unpack(word)
            };
            let len = usize::from(header.payload);
            if (word ^ header.pack()) as u32 != 0
                || len > MAX_PAYLOAD
                || header.size() > bytes.len()
            {
                return false;
            }
            let inbox = self.inboxes.get_mut(usize::from(header.queue.0));
            let Some((buffer, token)) = inbox.and_then(
                #[inline(always)]
                |inbox| inbox.posted.take_plain(tag, source, len),
            ) else {
                return false;
            };
            pipe.consumed += header.size() as u64;
            peer.consumed += header.size() as u64;
            pipe.note_due |= header.flags & ACK != 0;
            let traffic = self.stats.on(conn.route.kind);
            traffic.messages_received += 1;
            traffic.bytes_received += len as u64;
            if conn.cached {
                self.cache.count(&mut peer.usage, len);
                self.cache.touch(number);
            }
            let data = header.data(bytes.word(2));
            let completion = Completion {
                len,
                addr: buffer.addr(),
                tag,
                data,
                source,
                ..Completion::of(token, None)
            };
            if !self.completions.is_empty() || !take(&completion) {
                self.completions.push_back(completion);
            }
            buffer.slice(0, len).fill(header.payload(bytes));
        }
        !peer.busy && !pipe.note_due && pipe.all_sent()
    }
}
