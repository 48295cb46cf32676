//! The calls of fi_domain(3).

use std::ffi::{c_int, c_void};

use libfabric_sys::*;
use weft_rdm::Pages;

use super::entry::entry;
use super::hints::Hints;
use super::memory::Out;
use super::object::{Closing, DomainFid, FabricFid, Fid, Kind, NO_CALLS, table};
use super::{
    atomic, av, cntr, collective, cq, deferred, endpoint_ops, eq, hmem, library, mr, poll_set,
};
use crate::domain::{Domain, Model};
use crate::error::{Errno, Result, allow_flags};
use crate::objects::address::Format;
use crate::objects::{Addressing, Context, Keying, MemoryRegions};
use crate::worker::{DomainConfig, Hmem, home_of};

// SAFETY: each function is the call that its slot names.
static KIND: Kind<DomainFid> = unsafe {
    Kind::new(fi_ops {
        close: entry(close),
        bind: entry(bind),
        control: entry(control),
        ops_set: entry(hmem::set_ops),
        ..NO_CALLS
    })
};
// SAFETY: each function is the call that its slot names.
static OPS: fi_ops_domain = unsafe {
    fi_ops_domain {
        size: size_of::<fi_ops_domain>(),
        av_open: entry(av::open),
        cq_open: entry(cq::open),
        endpoint: entry(endpoint_ops::open),
        scalable_ep: entry(endpoint_ops::open_scalable),
        cntr_open: entry(cntr::open),
        poll_open: entry(poll_set::open),
        stx_ctx: entry(endpoint_ops::open_shared_tx),
        srx_ctx: entry(endpoint_ops::open_shared_rx),
        query_atomic: entry(atomic::query),
        query_collective: entry(collective::query),
        endpoint2: entry(endpoint_ops::open_with_flags),
    }
};

type Opened = Out<*mut fid_domain>;

pub fn open(fabric: &FabricFid, info: &fi_info, out: Opened, context: Context) -> Result {
    // SAFETY: the caller's promise.
    let hints = unsafe { Hints::accept(info, "domain") }?;
    let mut settings = library::settings()?;
    settings.verbs.home = hints
        .domain_name
        .as_deref()
        .and_then(|name| home_of(name, &settings));
    let config = DomainConfig {
        fabric: (*fabric).clone(),
        settings,
        format: Format::choose(hints.info.addr_format, hints.source),
        tclass: hints.domain.tclass,
        is_automatic: hints.domain.data_progress < FI_PROGRESS_MANUAL,
        hmem: (hints.offered_caps() & FI_HMEM != 0)
            .then(|| Hmem::new(hints.domain.mr_mode & FI_MR_HMEM as i32 != 0).into()),
        key: hints.key,
    };
    let keying = match hints.domain.mr_mode & (FI_MR_PROV_KEY | FI_MR_BASIC) {
        0 => Keying::Application,
        _ => Keying::Provider,
    };
    let addressing = match hints.domain.mr_mode & (FI_MR_VIRT_ADDR | FI_MR_BASIC) {
        0 => Addressing::Offset,
        _ => Addressing::Virtual,
    };
    // fi_mr(3): without this mode, the pages behind a region may change.
    let pages = match hints.domain.mr_mode & (FI_MR_ALLOCATED | FI_MR_BASIC) {
        0 => Pages::MayChange,
        _ => Pages::Fixed,
    };
    let model = match hints.domain.threading {
        FI_THREAD_DOMAIN => Model::Serialised,
        FI_THREAD_COMPLETION => Model::PerCompletion,
        _ => Model::Concurrent,
    };
    let shared = config.key.as_ref().unwrap_or(&config.settings.job_key);
    let own = weft_os::random()?.to_le_bytes();
    let secret = if shared.is_empty() { &own[..] } else { shared };
    let regions = MemoryRegions::new(keying, addressing, pages, secret);
    // SAFETY: the application promises what fi_domain(3) says of its threading model.
    let domain = unsafe { Domain::new(config, regions, model) }?;
    let (ops, mr) = (table(&OPS), table(&mr::DOMAIN_OPS));
    let wrap = |fid| fid_domain { fid, ops, mr };
    KIND.create(FI_CLASS_DOMAIN, context, domain, wrap)
        .publish(out)
}

pub fn open_with_flags(
    fabric: &FabricFid,
    info: &fi_info,
    out: Opened,
    flags: u64,
    context: Context,
) -> Result {
    allow_flags(flags, 0, "fi_domain2")?;
    open(fabric, info, out, context)
}

/// Registration is always synchronous, so the queue only serves endpoints that have none.
fn bind(this: &DomainFid, other: Fid, flags: u64) -> Result {
    allow_flags(flags, 0, "fi_domain_bind")?;
    let eq = eq::KIND.find(other);
    let eq = eq.ok_or_else(|| fault!(EINVAL, "only an event queue can be bound to a domain"))?;
    this.with(|state| Ok(state.eq = Some(eq.queue.clone())))
}

fn control(this: &DomainFid, command: c_int, argument: *mut c_void) -> Result {
    // SAFETY: the caller promises that the argument is what the command takes.
    unsafe {
        match command as u32 {
            FI_MAP_RAW_MR => mr::map_raw(argument.cast()),
            // A mapped key holds nothing.
            FI_UNMAP_KEY => Ok(()),
            FI_QUEUE_WORK => deferred::queue(this, argument.cast()),
            FI_CANCEL_WORK => this.with(|state| state.cancel_work(argument.into())),
            FI_FLUSH_WORK => deferred::flush(this, Fid::new(argument)),
            _ => Err(Errno::new(libc::ENOSYS)),
        }
    }
}

fn close(this: Closing<DomainFid>) -> Result {
    if this.is_inherited() {
        return Ok(());
    }
    require!(
        this.with(|state| Ok(state.is_empty()))?,
        EBUSY,
        "the domain still has open objects; close them first"
    );
    this.stop();
    this.free()
}
