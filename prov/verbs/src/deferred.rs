//! Work that waits for the start of the next poll. It has one list, so that a poll makes one test for it.

use weft_transport::ConnId;

use crate::rail::RailId;

#[derive(Clone, Copy, PartialEq)]
pub enum Deferred {
    /// The connection has a read to post or a failure to report.
    Flush(ConnId),
    /// The rail has a batch of buffers to repost. The engine may read their datagrams until then.
    Repost(RailId),
    /// A datagram queue pair is due to be reset. It goes at the list's start, so that it runs last.
    Reset,
}
