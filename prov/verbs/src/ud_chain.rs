//! Datagrams that wait to be posted together, with one doorbell.

use std::ptr::null_mut;

use arrayvec::ArrayVec;
use verbs_sys::{ibv_send_wr, ibv_sge};

/// The first one waits while the others are copied, so a chain is kept short.
const LONGEST: usize = 16;

/// The requests of a call that has failed.
#[derive(Debug, PartialEq, Eq)]
pub struct Refused {
    /// Oldest first.
    pub wr_ids: Vec<u64>,
    /// The driver has named none. Soft-RoCE does so when its doorbell fails, and sends them at the next one.
    pub may_be_queued: bool,
}

/// Each request has its one buffer beside it.
#[derive(Default)]
pub struct Chain(ArrayVec<(ibv_send_wr, ibv_sge), { LONGEST - 1 }>);

// SAFETY: a request's own links are set only in the call that posts it, and any thread may use an address handle.
unsafe impl Send for Chain {}

impl Chain {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns false if the request must end the chain instead.
    pub fn hold(&mut self, request: ibv_send_wr, buffer: ibv_sge) -> bool {
        self.0.try_push((request, buffer)).is_ok()
    }

    /// Gives `post_send` the requests that are held and then `last`, and a place for the first that it refuses.
    #[inline(always)]
    pub fn post(
        &mut self,
        last: Option<&mut ibv_send_wr>,
        post_send: impl FnOnce(*mut ibv_send_wr, &mut *mut ibv_send_wr) -> i32,
    ) -> Result<(), Refused> {
        let mut first = last.map_or(null_mut(), std::ptr::from_mut);
        for (request, buffer) in self.0.iter_mut().rev() {
            request.sg_list = buffer;
            request.next = first;
            first = request;
        }
        let mut bad = null_mut();
        let outcome = match post_send(first, &mut bad) {
            0 => Ok(()),
            // SAFETY: the requests are still linked, and a driver names one of them or none.
            _ => Err(unsafe { refused(first, bad) }),
        };
        self.0.clear();
        outcome
    }
}

/// # Safety
/// Each request of the chain must be valid, and `bad` one of them or null.
#[cold]
unsafe fn refused(first: *const ibv_send_wr, bad: *const ibv_send_wr) -> Refused {
    // SAFETY: the caller's promise.
    let request = |at: *const ibv_send_wr| unsafe { at.as_ref() };
    let requests =
        std::iter::successors(request(bad).or(request(first)), |last| request(last.next));
    Refused {
        wr_ids: requests.map(|request| request.wr_id).collect(),
        may_be_queued: bad.is_null(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(wr_id: u64) -> ibv_send_wr {
        ibv_send_wr {
            wr_id,
            ..Default::default()
        }
    }

    #[test]
    fn a_refusal_names_all_from_the_bad_request_on_or_else_all() {
        for (taken, wr_ids) in [(Some(2), vec![2, 3]), (None, vec![0, 1, 2, 3])] {
            let mut chain = Chain::default();
            for id in 0..3 {
                assert!(chain.hold(request(id), ibv_sge::default()));
            }
            let outcome = chain.post(Some(&mut request(3)), |first, bad| {
                // SAFETY: the chain has more requests than are taken.
                let after = |count| (0..count).fold(first, |at, _| unsafe { (*at).next });
                *bad = taken.map_or(null_mut(), after);
                libc::EINVAL
            });
            let expected = Refused {
                wr_ids,
                may_be_queued: taken.is_none(),
            };
            assert_eq!((outcome, chain.is_empty()), (Err(expected), true));
        }
    }
}
