//! The domain as C sees it. Its state and its thread are in `core`.

use std::ffi::{c_int, c_void};

use libfabric_sys::*;

use crate::address::Format;
use crate::core::{Domain, Traits};
use crate::error::Result;
use crate::ffi::{Arg, Handle, Object, allow_flags, entry, fid_ops, header, table};
use crate::info::Hints;
use crate::{av, cntr, collective, cq, ep, eq, fabric, mr, provider, sets, trigger};

type This = Object<fid_domain, Handle>;

/// The domain behind the first argument of one of its calls.
pub fn of<'a, P>(this: Arg<P>) -> &'a Handle {
    This::of(this)
}

/// Adds an entry to the domain's state, and returns its handle.
pub fn add<P>(
    this: Arg<P>,
    insert: impl FnOnce(&mut crate::core::State) -> Result<usize>,
) -> Result<Handle> {
    let domain = of(this).domain.clone();
    Ok(Handle {
        index: domain.with(insert)?,
        domain,
    })
}

static FID_OPS: fi_ops = fi_ops {
    bind: Some(bind),
    control: Some(control),
    ..fid_ops(close)
};
static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: Some(av::open),
    cq_open: Some(cq::open),
    endpoint: Some(ep::open),
    scalable_ep: Some(ep::contexts::open_scalable),
    cntr_open: Some(cntr::open),
    poll_open: Some(sets::open_poll_set),
    stx_ctx: Some(ep::contexts::open_shared_tx),
    srx_ctx: Some(ep::contexts::open_shared_rx),
    query_atomic: Some(ep::atomic::query),
    query_collective: Some(collective::query),
    endpoint2: Some(ep::open_with_flags),
};

fn create(
    fabric: Arg<fid_fabric>,
    info: Arg<fi_info>,
    out: Arg<*mut fid_domain>,
    context: Arg<c_void>,
) -> Result<c_int> {
    let hints = info.need().and_then(|_| Hints::read(info))?;
    hints.objection().map_or(Ok(()), |what| {
        Err(fault!(libc::EINVAL, "the domain's fi_info asks for {what}"))
    })?;
    let mode = hints.domain.mr_mode;
    let traits = Traits {
        fabric: fabric::of(fabric),
        settings: provider::settings()?,
        format: Format::from_code(
            hints.info.addr_format,
            hints.source.is_some_and(|name| name.place().is_ipv6()),
        )
        .unwrap_or(Format::Native),
        virtual_addresses: mode & (FI_MR_VIRT_ADDR | FI_MR_BASIC) != 0,
        provider_keys: mode & (FI_MR_PROV_KEY | FI_MR_BASIC) != 0,
        serialised: hints.domain.threading == FI_THREAD_DOMAIN,
        tclass: hints.domain.tclass,
        key: hints.key,
    };
    let fid = fid_domain {
        fid: header(FI_CLASS_DOMAIN, context, &FID_OPS),
        ops: table(&OPS),
        mr: table(&mr::DOMAIN_OPS),
    };
    This::publish(
        out,
        fid,
        Handle {
            domain: Domain::new(traits)?,
            index: 0,
        },
    )
}

entry! {
    pub fn open(fabric: *mut fid_fabric, info: *mut fi_info, out: *mut *mut fid_domain, context: *mut c_void) -> c_int {
        create(fabric, info, out, context)
    }

    pub fn open_with_flags(fabric: *mut fid_fabric, info: *mut fi_info, out: *mut *mut fid_domain, flags: u64, context: *mut c_void) -> c_int {
        allow_flags(flags, 0, "fi_domain2")?;
        create(fabric, info, out, context)
    }

    /// Registration is always synchronous, so the queue only serves endpoints that have none of their own.
    fn bind(this: *mut fid, other: *mut fid, flags: u64) -> c_int {
        allow_flags(flags, 0, "fi_domain_bind")?;
        let queue = eq::of(other).ok_or_else(|| fault!(libc::EINVAL, "only an event queue can be bound to a domain"))?;
        of(this).with(|state, _| Ok(state.eq = Some(queue))).map(|()| 0)
    }

    fn control(this: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
        match command as u32 {
            FI_MAP_RAW_MR => mr::map_raw(argument.cast()),
            // A mapped key holds nothing.
            FI_UNMAP_KEY => Ok(0),
            command => trigger::control(of(this), command, argument).map(|()| 0),
        }
    }

    fn close(this: *mut fid) -> c_int {
        let domain = &of(this).domain;
        if domain.is_inherited() {
            return Ok(0);
        }
        domain.with(|state| {
            require!(state.is_empty(), libc::EBUSY, "the domain still has open objects; close them first");
            Ok(())
        })?;
        domain.stop();
        This::free(this)
    }
}
