//! An endpoint as C holds it, and the generic calls of fi_endpoint(3): bind, control and close.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libfabric_sys::*;

use super::entry::entry;
use super::memory::{self, Out};
use super::object::{Closing, Fid, Kind, NO_CALLS, Object};
use super::{av, cntr, cq, eq};
use crate::domain::{EndpointHandle, Handle};
use crate::endpoint::{Binding, DIRECTIONS, OpInfo};
use crate::error::{Errno, Result, allow_flags};
use crate::limits::{LEVELS, RX_DEFAULTS, TX_DEFAULTS};
use crate::objects::{Context, EndpointId, Side};
use crate::worker::Hmem;

pub struct Inner {
    pub handle: EndpointHandle,
    /// By [`Side`]: the flags of calls that take none. An alias differs only in these.
    defaults: [AtomicU64; 2],
    is_alias: bool,
    /// Its domain's.
    hmem: Option<Arc<Hmem>>,
}

pub type Ep = Object<fid_ep, Inner>;

impl Inner {
    pub fn new(handle: Handle<EndpointId>, tx_defaults: u64, rx_defaults: u64) -> Inner {
        Inner {
            hmem: handle.domain.config().hmem.clone(),
            handle: EndpointHandle::new(handle),
            defaults: [tx_defaults.into(), rx_defaults.into()],
            is_alias: false,
        }
    }

    #[inline(always)]
    pub fn hmem(&self) -> Option<&Hmem> {
        self.hmem.as_deref()
    }

    #[inline]
    pub fn defaults(&self, side: Side) -> u64 {
        // The mask only tells the compiler which flags it need not test for.
        self.defaults[side as usize].load(Relaxed) & settable(side)
    }

    /// For a transmit call that takes no flags.
    #[inline]
    pub fn tx_info(&self, context: Context) -> OpInfo {
        OpInfo::new(context, self.defaults(Side::Transmit))
    }

    /// For `fi_inject` and its kin, which keep the endpoint's completion level for its counters.
    #[inline]
    pub fn inject_info(&self) -> OpInfo {
        let level = self.defaults(Side::Transmit) & LEVELS & !FI_MATCH_COMPLETE;
        OpInfo {
            is_quiet: true,
            ..OpInfo::new(Context::NONE, level | FI_INJECT)
        }
    }
}

/// Transmitting needs no resource per context, so a shared one only counts who holds a clone.
pub type SharedTx = Object<fid_stx, (Handle<()>, Arc<()>)>;

// SAFETY: each function is the call that its slot names.
pub static KIND: Kind<Ep> = unsafe {
    Kind::new(fi_ops {
        close: entry(close),
        bind: entry(bind),
        control: entry(control),
        ..NO_CALLS
    })
};
// SAFETY: each function is the call that its slot names.
pub static SHARED_TX_KIND: Kind<SharedTx> = unsafe {
    Kind::new(fi_ops {
        close: entry(close_shared_tx),
        ..NO_CALLS
    })
};

fn bind(this: &Ep, other: Fid, flags: u64) -> Result {
    let domain = &this.handle.domain;
    this.handle.with(|state, id| {
        let binding = if let Some(cq) = cq::KIND.find(other) {
            let cq = cq.cq.handle.key_in(domain)?;
            let allowed = FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION;
            allow_flags(flags, allowed, "binding a completion queue")?;
            require!(
                flags & (FI_SEND | FI_RECV) != 0,
                FI_EBADFLAGS,
                "bind a completion queue with FI_TRANSMIT, FI_RECV or both"
            );
            Binding::Cq(cq, flags)
        } else if let Some(cntr) = cntr::KIND.find(other) {
            let cntr = cntr.cntr.handle.key_in(domain)?;
            allow_flags(flags, DIRECTIONS, "binding a counter")?;
            Binding::Cntr(cntr, flags)
        } else if let Some(av) = av::KIND.find(other) {
            Binding::Av(av.handle.key_in(domain)?)
        } else if let Some(eq) = eq::KIND.find(other) {
            Binding::Eq(eq.queue.clone())
        } else if let Some(shared) = SHARED_TX_KIND.find(other) {
            Binding::SharedTx(shared.1.clone())
        } else if let Some(shared) = KIND.find(other) {
            Binding::SharedRx(shared.handle.key_in(domain)?)
        } else {
            return Err(Binding::impossible());
        };
        state.bind(id, binding)
    })
}

/// The flags that may be defaults.
#[inline(always)]
fn settable(side: Side) -> u64 {
    match side {
        Side::Transmit => TX_DEFAULTS | FI_TRIGGER,
        Side::Receive => RX_DEFAULTS | FI_TRIGGER,
    }
}

/// Which of the two defaults a control command means, and the flags for it.
fn direction(flags: u64) -> Result<(Side, u64)> {
    let side = match flags & (FI_SEND | FI_RECV) {
        FI_SEND => Side::Transmit,
        FI_RECV => Side::Receive,
        _ => {
            return Err(fault!(
                EINVAL,
                "give exactly one of FI_TRANSMIT and FI_RECV"
            ));
        }
    };
    let allowed = settable(side);
    allow_flags(flags, allowed | FI_SEND | FI_RECV, "an endpoint's defaults")?;
    Ok((side, flags & allowed))
}

fn alias(this: &Ep, flags: u64, out: Out<*mut fid_ep>) -> Result {
    let (side, flags) = direction(flags)?;
    let mut defaults = [Side::Transmit, Side::Receive].map(|side| this.defaults(side));
    defaults[side as usize] = flags;
    this.handle
        .with(|state, id| Ok(state.endpoints[id].add_dependant()))?;
    let alias = Inner {
        is_alias: true,
        ..Inner::new(this.handle.clone(), defaults[0], defaults[1])
    };
    let (original, wrap) = (this.fid.fid, |fid| fid_ep { fid, ..this.fid });
    KIND.create(original.fclass as u32, original.context.into(), alias, wrap)
        .publish(out)
}

fn control(this: &Ep, command: c_int, argument: *mut c_void) -> Result {
    // SAFETY: the caller promises that the argument is what the command takes.
    unsafe {
        match command as u32 {
            FI_ENABLE => this.handle.enable(),
            FI_GETOPSFLAG => {
                let flags: u64 = *memory::required(argument.cast())?;
                let (side, _) = direction(flags & (FI_SEND | FI_RECV))?;
                Ok(memory::put(argument.cast(), 0, this.defaults(side)))
            }
            FI_SETOPSFLAG => {
                let (side, flags) = direction(*memory::required(argument.cast())?)?;
                Ok(this.defaults[side as usize].store(flags, Relaxed))
            }
            FI_ALIAS => {
                let given = memory::required::<fi_alias>(argument.cast())?;
                alias(this, given.flags, Out::new(given.fid.cast()))
            }
            _ => Err(Errno::new(libc::ENOSYS)),
        }
    }
}

fn close(this: Closing<Ep>) -> Result {
    let handle = this.handle.clone();
    if this.is_alias || handle.domain.is_inherited() {
        return this.close(handle, |state, id| Ok(state.endpoints[id].drop_dependant()));
    }
    handle.close()?;
    this.free()
}

fn close_shared_tx(this: Closing<SharedTx>) -> Result {
    let (handle, users) = (this.0.clone(), Arc::strong_count(&this.1));
    this.close(handle, |state, ()| {
        require!(
            users == 1,
            EBUSY,
            "the shared context is still bound to an endpoint"
        );
        Ok(state.others -= 1)
    })
}
