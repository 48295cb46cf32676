//! A schedule's way to the other members of its group.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::{Mutex, MutexGuard};

pub enum Step {
    /// To a rank.
    Send(usize, Vec<u8>),
    /// From a rank, into an entry of [`Mail::boxes`].
    Receive(usize, usize),
}

/// The engine writes `data` until it is full.
pub struct Mailbox {
    pub data: Vec<u8>,
    pub is_full: bool,
}

#[derive(Default)]
pub struct Mail {
    /// Those that have yet to be posted.
    pub steps: VecDeque<Step>,
    pub boxes: Vec<Mailbox>,
}

/// Between two ranks, messages arrive in order.
#[derive(Clone)]
pub struct Wire {
    pub rank: usize,
    pub size: usize,
    mail: Arc<Mutex<Mail>>,
}

impl Wire {
    pub fn new(rank: usize, size: usize) -> Wire {
        let mail = Arc::default();
        Wire { rank, size, mail }
    }

    pub fn mail(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock()
    }

    pub fn send(&self, to: usize, data: Vec<u8>) {
        self.mail().steps.push_back(Step::Send(to, data));
    }

    /// Posts the receive at once, whenever it is awaited.
    pub fn receive(&self, from: usize, len: usize) -> impl Future<Output = Vec<u8>> {
        let mut mail = self.mail();
        let index = mail.boxes.len();
        mail.boxes.push(Mailbox {
            data: vec![0; len],
            is_full: false,
        });
        mail.steps.push_back(Step::Receive(from, index));
        std::future::poll_fn(move |_| match &mut self.mail().boxes[index] {
            mailbox if mailbox.is_full => Poll::Ready(std::mem::take(&mut mailbox.data)),
            _ => Poll::Pending,
        })
    }
}
