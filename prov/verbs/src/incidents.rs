//! A device's asynchronous events. Whichever endpoint sees them first takes them for the whole process.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use verbs_sys::*;

use crate::addresses::Addresses;
use crate::rail::Rail;

/// What events have said about one queue. The queue has its address as its context, and must be destroyed first.
#[derive(Default)]
pub struct Flags {
    pub failed: AtomicBool,
    /// A queue pair in the error state will take no more receives from its shared queue.
    pub drained: AtomicBool,
}

impl Flags {
    pub fn context(&self) -> *mut c_void {
        std::ptr::from_ref(self).cast_mut().cast()
    }
}

/// What can change about a rail.
pub struct RailState {
    addresses: Mutex<Addresses>,
    has_failed: AtomicBool,
    wanted_pkey: Option<u16>,
}

impl RailState {
    pub fn new(addresses: Addresses, wanted_pkey: Option<u16>) -> RailState {
        RailState {
            addresses: addresses.into(),
            has_failed: false.into(),
            wanted_pkey,
        }
    }

    pub fn addresses(&self) -> Addresses {
        self.addresses.lock().clone()
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(SeqCst)
    }

    /// Takes all the events that wait, and announces any that endpoints must act on.
    pub fn take_events(&self, rail: &Rail) {
        let (mut is_news, mut is_readdressed) = (false, false);
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open, and its descriptor does not block.
        while unsafe { (rail.api.ibv_get_async_event)(rail.context(), &mut event) } == 0 {
            log::debug!("{rail} has asynchronous event {}", event.event_type);
            // SAFETY: the type says which variant the element has. Its queue cannot be destroyed before the
            // acknowledgement, and has null or its `Flags` as its context.
            unsafe {
                let flags = match event.event_type {
                    IBV_EVENT_CQ_ERR => (*event.element.cq).cq_context,
                    IBV_EVENT_SRQ_ERR => (*event.element.srq).srq_context,
                    IBV_EVENT_QP_FATAL | IBV_EVENT_QP_LAST_WQE_REACHED => {
                        (*event.element.qp).qp_context
                    }
                    _ => std::ptr::null_mut(),
                };
                match (event.event_type, flags.cast::<Flags>().as_ref()) {
                    (IBV_EVENT_QP_LAST_WQE_REACHED, Some(flags)) => {
                        flags.drained.store(true, SeqCst)
                    }
                    (_, Some(flags)) => {
                        flags.failed.store(true, SeqCst);
                        is_news = true;
                    }
                    (IBV_EVENT_DEVICE_FATAL, _) => {
                        self.has_failed.store(true, SeqCst);
                        is_news = true;
                    }
                    (
                        IBV_EVENT_PORT_ACTIVE
                        | IBV_EVENT_PORT_ERR
                        | IBV_EVENT_LID_CHANGE
                        | IBV_EVENT_GID_CHANGE
                        | IBV_EVENT_PKEY_CHANGE,
                        _,
                    ) => is_readdressed |= event.element.port_num == rail.port.into(),
                    // A reliable queue pair's errors also flush its receives.
                    _ => {}
                }
                (rail.api.ibv_ack_async_event)(&mut event);
            }
        }
        if is_readdressed && self.read_again(rail) || is_news {
            rail.announce();
        }
    }

    /// Returns whether anything has changed.
    fn read_again(&self, rail: &Rail) -> bool {
        let mut addresses = self.addresses.lock();
        let before = addresses.clone();
        match Addresses::read(rail, self.wanted_pkey) {
            _ if rail.fabric == weft_transport::Fabric::RdmaCm => {}
            Ok(now) if !now.is_down => addresses.update(now),
            _ => addresses.is_down = true,
        }
        if addresses.lid != before.lid {
            log::error!(
                "the subnet manager has moved {rail} from LID {} to {}, so peers that hold older names no longer reach it",
                before.lid,
                addresses.lid
            );
        }
        *addresses != before
    }
}
