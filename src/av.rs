//! Address vectors, as fi_av(3) describes. Maps and tables are the same: both hand out 0, 1, 2 and so on.

use std::ffi::{c_char, c_int, c_void};
use std::net::{IpAddr, SocketAddr};

use libfabric_sys::*;
use weft_rdm::Name;

use crate::address::{self, Format};
use crate::core::Table;
use crate::error::{Errno, Result};
use crate::ffi::{Arg, Handle, Object, allow_flags, entry, fid_ops, header, missing};
use crate::{collective, domain};

type This = Object<fid_av, Handle>;

pub fn of<'a, P>(other: Arg<P>) -> Option<&'a Handle> {
    This::checked(other, &FID_OPS)
}

/// `fi_ops_av` as it is from 1.20 on. The three calls added then are absent, which libfabric checks for.
#[repr(C)]
struct Ops([*const (); later::AV_OPS_WORDS]);

// SAFETY: it holds a size and functions, and nothing writes it.
unsafe impl Sync for Ops {}

static FID_OPS: fi_ops = fi_ops {
    bind: missing(),
    ..fid_ops(close)
};
static OPS: Ops = Ops([
    std::ptr::without_provenance(size_of::<Ops>()),
    insert as _,
    insert_service as _,
    insert_symmetric as _,
    remove as _,
    lookup as _,
    straddr as _,
    collective::sets::open as _,
    std::ptr::null(),
    std::ptr::null(),
    std::ptr::null(),
]);

/// Inserts what it can, and returns how many that was.
fn insert_all(
    this: Arg<fid_av>,
    names: impl Iterator<Item = Result<Name>>,
    out: Arg<fi_addr_t>,
    flags: u64,
    context: Arg<c_void>,
) -> Result<c_int> {
    allow_flags(flags, FI_MORE | FI_SYNC_ERR, "fi_av_insert")?;
    This::of(this).with(|state, table| {
        let mut inserted = 0;
        for (at, name) in names.enumerate() {
            let index = name.and_then(|name| state.tables[table].insert(name));
            out.put(at, index.map_or(FI_ADDR_NOTAVAIL, u64::from));
            if flags & FI_SYNC_ERR != 0 {
                context
                    .cast()
                    .put(at, index.err().map_or(0, |Errno(code)| code));
            }
            inserted += c_int::from(index.is_ok());
        }
        Ok(inserted)
    })
}

fn place(format: Format, node: &str, service: Option<&str>) -> Result<SocketAddr> {
    let places = address::resolve(Some(node), service, false)?;
    places
        .into_iter()
        .find(|place| format.holds(place.ip()))
        .ok_or_else(|| {
            fault!(
                libc::EINVAL,
                "{node:?} has no address of the domain's family"
            )
        })
}

/// The node that is `step` after `first`: the next IP address, or the name with its final number raised.
fn nth_node(first: &str, step: usize) -> Result<String> {
    let stem = first.trim_end_matches(|letter: char| letter.is_ascii_digit());
    match (first.parse(), first[stem.len()..].parse::<usize>()) {
        _ if step == 0 => Ok(first.into()),
        (Ok(IpAddr::V4(ip)), _) => {
            Ok(std::net::Ipv4Addr::from_bits(ip.to_bits().wrapping_add(step as u32)).to_string())
        }
        (Ok(IpAddr::V6(ip)), _) => {
            Ok(std::net::Ipv6Addr::from_bits(ip.to_bits().wrapping_add(step as u128)).to_string())
        }
        (_, Ok(number)) => Ok(format!(
            "{stem}{:01$}",
            number.saturating_add(step),
            first.len() - stem.len()
        )),
        _ => Err(fault!(
            libc::EINVAL,
            "cannot count up from the node {first:?}; it must end in a number"
        )),
    }
}

entry! {
    pub fn open(domain: *mut fid_domain, attr: *mut fi_av_attr, out: *mut *mut fid_av, context: *mut c_void) -> c_int {
        let (name, attr) = (attr.inner(attr.need()?.name).text(), attr.need_mut()?);
        if attr.flags & FI_EVENT != 0 {
            return Err(fault!(libc::ENOSYS, "insertion is always synchronous; open the address vector without FI_EVENT"));
        }
        allow_flags(attr.flags, FI_SYMMETRIC | if name.is_some() { FI_READ } else { 0 }, "fi_av_open")?;
        require!(attr.type_ <= FI_AV_TABLE && (0..=16).contains(&attr.rx_ctx_bits), libc::EINVAL, "bad type, or rx_ctx_bits over 16");
        if attr.type_ == FI_AV_UNSPEC {
            attr.type_ = FI_AV_TABLE;
        }
        let mut table = Table::new(attr.rx_ctx_bits as u32, name.as_deref(), attr.flags & FI_READ != 0)?;
        if name.is_some() {
            table.addresses = (0..attr.count.clamp(1024, 1 << 24) as u64).collect();
            attr.map_addr = table.addresses.as_mut_ptr().cast();
        }
        let handle = domain::add(domain, |state| Ok(state.tables.insert(table)))?;
        This::publish(out, fid_av { fid: header(FI_CLASS_AV, context, &FID_OPS), ops: crate::ffi::table(&OPS).cast() }, handle)
    }

    fn close(this: *mut fid) -> c_int {
        Handle::close::<fid_av>(this, |state, index| {
            require!(state.tables[index].binds == 0, libc::EBUSY, "the address vector is still in use by an endpoint or a set");
            state.tables.remove(index);
            Ok(())
        })
    }

    fn insert(this: *mut fid_av, addresses: *const c_void, count: usize, out: *mut fi_addr_t, flags: u64, context: *mut c_void) -> c_int {
        let format = This::of(this).domain.traits.format;
        require!(count <= c_int::MAX as usize, libc::EINVAL, "cannot insert {count} addresses at once");
        let bytes = addresses.cast::<u8>().array(count * format.len())?;
        insert_all(this, bytes.chunks(format.len()).map(|bytes| format.decode(bytes)), out, flags, context)
    }

    fn insert_service(this: *mut fid_av, node: *const c_char, service: *const c_char, out: *mut fi_addr_t, flags: u64, context: *mut c_void) -> c_int {
        let node = node.text().ok_or_else(|| fault!(libc::EINVAL, "fi_av_insertsvc needs a node"))?;
        let name = place(This::of(this).domain.traits.format, &node, service.text().as_deref()).map(Name::bare);
        insert_all(this, [name].into_iter(), out, flags, context)
    }

    fn insert_symmetric(
        this: *mut fid_av, node: *const c_char, nodes: usize, service: *const c_char, services: usize,
        out: *mut fi_addr_t, flags: u64, context: *mut c_void,
    ) -> c_int {
        let (format, service) = (This::of(this).domain.traits.format, service.text());
        let node = node.text().ok_or_else(|| fault!(libc::EINVAL, "fi_av_insertsym needs a node"))?;
        require!(nodes.saturating_mul(services) <= 1 << 24, libc::EINVAL, "cannot insert over 16 million addresses at once");
        let firsts: Vec<_> = (0..nodes).map(|step| place(format, &nth_node(&node, step)?, service.as_deref())).collect();
        let nth = |first: Result<SocketAddr>, step: usize| {
            let port = u16::try_from(usize::from(first?.port()) + step).map_err(|_| fault!(libc::EINVAL, "a port is over 65535"))?;
            Ok(Name::bare(SocketAddr::new(first?.ip(), port)))
        };
        insert_all(this, firsts.into_iter().flat_map(|first| (0..services).map(move |step| nth(first, step))), out, flags, context)
    }

    fn remove(this: *mut fid_av, addresses: *mut fi_addr_t, count: usize, flags: u64) -> c_int {
        allow_flags(flags, 0, "fi_av_remove")?;
        This::of(this).with(|state, table| {
            let mut outcome = Ok(0);
            for address in addresses.array(count)? {
                match state.tables[table].remove(*address) {
                    Some(_) => {
                        for index in state.nodes_where(|node| node.table == table) {
                            state.enter_node(index).release(*address);
                        }
                    }
                    None => outcome = Err(fault!(libc::EINVAL, "the address {address:#x} is not in the address vector")),
                }
            }
            outcome
        })
    }

    fn lookup(this: *mut fid_av, address: fi_addr_t, out: *mut c_void, len: *mut usize) -> c_int {
        let name = This::of(this).with(|state, table| {
            let table = &mut state.tables[table];
            Ok(table.get(address & u64::MAX >> table.context_bits).copied())
        })?;
        let name = name.ok_or_else(|| fault!(libc::EINVAL, "the address {address:#x} is not in the address vector"))?;
        let bytes = This::of(this).domain.traits.format.encode(&name);
        out.put_bytes(&bytes, std::mem::replace(len.need_mut()?, bytes.len()));
        Ok(0)
    }

    fn straddr(this: *mut fid_av, address: *const c_void, out: *mut c_char, len: *mut usize) -> *const c_char {
        let format = This::of(this).domain.traits.format;
        let text = format.decode(address.cast().array(format.len())?).map_or("weft://invalid".into(), |name| name.to_string());
        out.put_text(&text, std::mem::replace(len.need_mut()?, text.len() + 1));
        Ok(out.raw().cast_const())
    }
}
