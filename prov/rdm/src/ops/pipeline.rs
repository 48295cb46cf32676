//! One peer's pieces: the parts in which a long transfer passes through host memory.

use std::collections::VecDeque;
use std::task::Poll;

use weft_transport::{Copying, RemoteBuffer, Started};

use super::job::{OpId, Piece};
use crate::op::Error;
use crate::wire::Frame;

/// The most pieces that are under way to a peer, and from it.
pub const WINDOW: usize = 8;

/// A copy between a slot and the memory of an operation.
pub enum CopyState {
    /// The piece has arrived, and the copy is next.
    Due,
    Running(Box<dyn Copying>),
    Ended(Result<(), Error>),
}

impl From<Started> for CopyState {
    fn from(started: Started) -> CopyState {
        match started {
            Ok(Some(copying)) => CopyState::Running(copying),
            ended => CopyState::Ended(ended.map(drop).map_err(Error::from)),
        }
    }
}

impl CopyState {
    pub fn poll(&mut self) -> Poll<Result<(), Error>> {
        if let CopyState::Running(copying) = self {
            *self = CopyState::Ended(std::task::ready!(copying.poll()).map_err(Error::from));
        }
        match self {
            CopyState::Ended(outcome) => Poll::Ready(*outcome),
            _ => Poll::Pending,
        }
    }
}

pub struct Copied {
    /// Dropped before the slot.
    pub copy: CopyState,
    pub piece: Piece,
}

/// A piece that the peer has offered as its rendezvous `rts`.
pub struct Offer {
    pub piece: Piece,
    pub rts: u64,
    pub remote: RemoteBuffer,
}

#[derive(Default)]
pub struct Pipeline {
    /// Operations with bytes left to cut into pieces.
    pub sources: VecDeque<OpId>,
    pub filling: VecDeque<Copied>,
    /// The next frame, which waits for the rkeys of its piece.
    pub unsent: Option<(OpId, Frame)>,
    /// How many pieces are pending as a rendezvous of ours.
    pub offered: usize,

    pub offers: VecDeque<Offer>,
    /// How many pieces are pending as a rendezvous of the peer's.
    pub pulling: usize,
    pub landing: VecDeque<Copied>,
}

impl Pipeline {
    pub fn outbound(&self) -> usize {
        self.filling.len() + self.offered
    }

    pub fn inbound(&self) -> usize {
        self.pulling + self.landing.len()
    }

    pub fn is_empty(&self) -> bool {
        let waiting = self.sources.len() + self.offers.len();
        self.outbound() + self.inbound() + waiting == 0 && self.unsent.is_none()
    }

    pub fn is_copying(&self) -> bool {
        !self.filling.is_empty() || !self.landing.is_empty()
    }

    /// Returns once no copy is running.
    pub fn await_copies(&mut self) {
        for Copied { copy, .. } in self.filling.iter_mut().chain(&mut self.landing) {
            if let CopyState::Running(copying) = copy {
                copying.wait();
            }
        }
    }
}
