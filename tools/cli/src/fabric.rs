//! An endpoint, opened as any application opens one: through the system's libfabric and a provider.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use libfabric_sys::*;
use serde::{Deserialize, Serialize};

use crate::buffer::{Buffer, Place};
use crate::libfabric::Libfabric;

/// Room for any provider's address.
const LONGEST_NAME: usize = 256;

/// A call, or a transfer, that libfabric has failed.
#[derive(Debug)]
pub struct Failure {
    what: &'static str,
    /// libfabric's codes below 256 are those of errno.
    pub code: i32,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let cause = std::io::Error::from_raw_os_error(self.code);
        write!(out, "{} failed: {cause}", self.what)
    }
}

impl std::error::Error for Failure {}

fn check(what: &'static str, code: isize) -> Result<isize> {
    if code < 0 {
        let code = -code as i32;
        return Err(Failure { what, code }.into());
    }
    Ok(code)
}

/// Calls a slot of one of an object's tables, as the inline functions in libfabric's headers do.
macro_rules! call {
    ($table:expr, $slot:ident($($argument:expr),*)) => {
        (*$table).$slot.context(concat!("the provider lacks ", stringify!($slot)))?($($argument),*) as isize
    };
}

/// What to ask `fi_getinfo` for.
pub struct Hints<'a> {
    pub provider: &'a CStr,
    pub caps: u64,
}

/// Where a peer's one-sided operations go.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RemoteBuffer {
    pub address: u64,
    pub key: u64,
}

/// Ranges and offsets are in the endpoint's [`Buffer`].
#[derive(Clone, Debug)]
pub enum Op {
    Send(Range<usize>),
    Receive(Range<usize>),
    /// It has no completion.
    Inject(Range<usize>),
    SendTagged(Range<usize>, u64),
    ReceiveTagged(Range<usize>, u64),
    SendScattered([Range<usize>; 2], u64),
    ReceiveScattered([Range<usize>; 2], u64),
    /// It completes once the target can see the data.
    Write(Range<usize>, RemoteBuffer),
    Read(Range<usize>, RemoteBuffer),
    /// Of a 64-bit word, as is the next.
    FetchAdd {
        operand: usize,
        result: usize,
        target: RemoteBuffer,
    },
    CompareSwap {
        operand: usize,
        compare: usize,
        result: usize,
        target: RemoteBuffer,
    },
}

pub struct Completion {
    pub context: usize,
    /// Of a message that has arrived.
    pub received: Option<usize>,
}

pub struct Endpoint {
    /// In the order of opening.
    objects: Vec<*mut fid>,
    domain: *mut fid_domain,
    ep: *mut fid_ep,
    av: *mut fid_av,
    cq: *mut fid_cq,
    has_virtual_addresses: bool,
    /// Drop closes the objects first.
    memory: Buffer,
}

impl Endpoint {
    pub fn open(libfabric: &Libfabric, wanted: &Hints, memory: Buffer) -> Result<Endpoint> {
        let mut this = Endpoint {
            objects: Vec::new(),
            domain: null_mut(),
            ep: null_mut(),
            av: null_mut(),
            cq: null_mut(),
            has_virtual_addresses: false,
            memory,
        };
        // SAFETY: libfabric allocates the hints with all their attributes and frees the name with them. A list
        // that fi_getinfo has returned is valid until it is freed here.
        unsafe {
            let hints = (libfabric.core.dupinfo)(null())
                .as_mut()
                .context("out of memory")?;
            hints.caps = wanted.caps
                | if this.memory.place() == Place::Device {
                    FI_HMEM
                } else {
                    0
                };
            (*hints.ep_attr).type_ = FI_EP_RDM;
            (*hints.tx_attr).msg_order = FI_ORDER_SAS;
            (*hints.rx_attr).msg_order = FI_ORDER_SAS;
            (*hints.domain_attr).threading = FI_THREAD_DOMAIN;
            (*hints.domain_attr).mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
            (*hints.fabric_attr).prov_name = libc::strdup(wanted.provider.as_ptr());
            let mut info = null_mut();
            let code = (libfabric.getinfo)(version(1, 9), null(), null(), 0, hints, &mut info);
            (libfabric.core.freeinfo)(hints);
            check("fi_getinfo", code as isize).with_context(|| {
                let provider = wanted.provider.to_string_lossy();
                format!("libfabric does not offer {provider}")
            })?;
            this.has_virtual_addresses = (*(*info).domain_attr).mr_mode & FI_MR_VIRT_ADDR != 0;
            let opened = this.open_objects(libfabric, info);
            (libfabric.core.freeinfo)(info);
            opened?;
        }
        Ok(this)
    }

    /// # Safety
    /// `info` must come from `fi_getinfo`.
    unsafe fn open_objects(&mut self, libfabric: &Libfabric, info: *mut fi_info) -> Result<()> {
        let (mut fabric, mut domain) = (null_mut(), null_mut());
        let mut cq_attr = fi_cq_attr {
            format: FI_CQ_FORMAT_MSG,
            ..Default::default()
        };
        // SAFETY: an object is used only after the call that opens it has succeeded, and each starts with its fid.
        unsafe {
            check(
                "fi_fabric",
                (libfabric.fabric)((*info).fabric_attr, &mut fabric, null_mut()) as isize,
            )?;
            self.objects.push(fabric.cast());
            check(
                "fi_domain",
                call!((*fabric).ops, domain(fabric, info, &mut domain, null_mut())),
            )?;
            self.objects.push(domain.cast());
            self.domain = domain;
            check(
                "fi_av_open",
                call!(
                    (*domain).ops,
                    av_open(domain, &mut Default::default(), &mut self.av, null_mut())
                ),
            )?;
            self.objects.push(self.av.cast());
            check(
                "fi_cq_open",
                call!(
                    (*domain).ops,
                    cq_open(domain, &mut cq_attr, &mut self.cq, null_mut())
                ),
            )?;
            self.objects.push(self.cq.cast());
            check(
                "fi_endpoint",
                call!(
                    (*domain).ops,
                    endpoint(domain, info, &mut self.ep, null_mut())
                ),
            )?;
            self.objects.push(self.ep.cast());
            let ep = self.ep.cast::<fid>();
            check("fi_ep_bind", call!((*ep).ops, bind(ep, self.av.cast(), 0)))?;
            check(
                "fi_ep_bind",
                call!((*ep).ops, bind(ep, self.cq.cast(), FI_SEND | FI_RECV)),
            )?;
            check(
                "fi_enable",
                call!((*ep).ops, control(ep, FI_ENABLE as c_int, null_mut())),
            )
            .map(drop)
        }
    }

    pub fn fill(&mut self, at: usize, bytes: &[u8]) {
        self.memory.fill(at, bytes)
    }

    pub fn memory(&self) -> &Buffer {
        &self.memory
    }

    pub fn name(&self) -> Result<Vec<u8>> {
        let (mut name, mut len) = (vec![0u8; LONGEST_NAME], LONGEST_NAME);
        // SAFETY: the endpoint is open, and the buffer has the length that is passed.
        check("fi_getname", unsafe {
            call!(
                (*self.ep).cm,
                getname(self.ep.cast(), name.as_mut_ptr().cast(), &mut len)
            )
        })?;
        name.truncate(len);
        Ok(name)
    }

    pub fn insert(&mut self, name: &[u8]) -> Result<fi_addr_t> {
        let (mut name, mut peer) = (name.to_vec(), 0);
        name.resize(LONGEST_NAME, 0);
        // SAFETY: the vector is open, and the name has been padded to more than any provider reads.
        let count = unsafe {
            call!(
                (*self.av).ops,
                insert(self.av, name.as_ptr().cast(), 1, &mut peer, 0, null_mut())
            )
        };
        ensure!(
            check("fi_av_insert", count)? == 1,
            "the peer's address is refused"
        );
        Ok(peer)
    }

    /// Opens a part of the memory to peers, until the endpoint closes.
    pub fn expose(&mut self, range: Range<usize>) -> Result<RemoteBuffer> {
        let (start, mut mr) = (self.memory.pointer(&range), null_mut());
        let (domain, access) = (self.domain, FI_REMOTE_READ | FI_REMOTE_WRITE);
        // SAFETY: the domain is open, the memory outlives the region, and that is read only if the call succeeds.
        let key = unsafe {
            let code = call!(
                (*domain).mr,
                reg(
                    domain.cast(),
                    start,
                    range.len(),
                    access,
                    0,
                    0,
                    0,
                    &mut mr,
                    null_mut()
                )
            );
            check("fi_mr_reg", code)?;
            (*mr).key
        };
        self.objects.push(mr.cast());
        let address = if self.has_virtual_addresses {
            start as u64
        } else {
            0
        };
        Ok(RemoteBuffer { address, key })
    }

    /// Returns false if there is no room for it yet. A receive takes a message from any peer.
    pub fn post(&mut self, op: &Op, peer: fi_addr_t, context: usize) -> Result<bool> {
        let (ep, context) = (self.ep, context as *mut c_void);
        let (any, desc) = (FI_ADDR_NOTAVAIL, null_mut());
        let at = |range: &Range<usize>| self.memory.pointer(range);
        let word = |offset: &usize| at(&(*offset..offset + 8));
        let piece = |range: &Range<usize>| iovec {
            iov_base: at(range),
            iov_len: range.len(),
        };
        // SAFETY: the endpoint is open. Each range is checked against the memory, which outlives the endpoint and is
        // never borrowed. libfabric has copied the lists of pieces by the time that a call returns.
        let (what, code) = unsafe {
            let (msg, tagged, rma, atomic) = ((*ep).msg, (*ep).tagged, (*ep).rma, (*ep).atomic);
            match op {
                Op::Send(from) => (
                    "fi_send",
                    call!(msg, send(ep, at(from), from.len(), desc, peer, context)),
                ),
                Op::Receive(to) => (
                    "fi_recv",
                    call!(msg, recv(ep, at(to), to.len(), desc, any, context)),
                ),
                Op::Inject(from) => (
                    "fi_inject",
                    call!(msg, inject(ep, at(from), from.len(), peer)),
                ),
                Op::SendTagged(from, tag) => (
                    "fi_tsend",
                    call!(
                        tagged,
                        send(ep, at(from), from.len(), desc, peer, *tag, context)
                    ),
                ),
                Op::ReceiveTagged(to, tag) => (
                    "fi_trecv",
                    call!(
                        tagged,
                        recv(ep, at(to), to.len(), desc, any, *tag, 0, context)
                    ),
                ),
                Op::SendScattered(from, tag) => {
                    let from = from.each_ref().map(piece);
                    let code = call!(
                        tagged,
                        sendv(ep, from.as_ptr(), null_mut(), 2, peer, *tag, context)
                    );
                    ("fi_tsendv", code)
                }
                Op::ReceiveScattered(to, tag) => {
                    let to = to.each_ref().map(piece);
                    let code = call!(
                        tagged,
                        recvv(ep, to.as_ptr(), null_mut(), 2, any, *tag, 0, context)
                    );
                    ("fi_trecvv", code)
                }
                Op::Write(from, to) => {
                    let to = fi_rma_iov {
                        addr: to.address,
                        len: from.len(),
                        key: to.key,
                    };
                    let from = piece(from);
                    let message = fi_msg_rma {
                        msg_iov: &from,
                        desc: null_mut(),
                        iov_count: 1,
                        addr: peer,
                        rma_iov: &to,
                        rma_iov_count: 1,
                        context,
                        data: 0,
                    };
                    let flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
                    ("fi_writemsg", call!(rma, writemsg(ep, &message, flags)))
                }
                Op::Read(to, RemoteBuffer { address, key }) => (
                    "fi_read",
                    call!(
                        rma,
                        read(ep, at(to), to.len(), desc, peer, *address, *key, context)
                    ),
                ),
                Op::FetchAdd {
                    operand,
                    result,
                    target,
                } => (
                    "fi_fetch_atomic",
                    call!(
                        atomic,
                        readwrite(
                            ep,
                            word(operand),
                            1,
                            desc,
                            word(result),
                            desc,
                            peer,
                            target.address,
                            target.key,
                            FI_UINT64,
                            FI_SUM,
                            context
                        )
                    ),
                ),
                Op::CompareSwap {
                    operand,
                    compare,
                    result,
                    target,
                } => (
                    "fi_compare_atomic",
                    call!(
                        atomic,
                        compwrite(
                            ep,
                            word(operand),
                            1,
                            desc,
                            word(compare),
                            desc,
                            word(result),
                            desc,
                            peer,
                            target.address,
                            target.key,
                            FI_UINT64,
                            FI_CSWAP,
                            context
                        )
                    ),
                ),
            }
        };
        if code == -libc::EAGAIN as isize {
            return Ok(false);
        }
        check(what, code).map(|_| true)
    }

    pub fn poll(&mut self) -> Result<Option<Completion>> {
        let mut entry = fi_cq_msg_entry::default();
        // SAFETY: the queue is open, and has this format.
        let count = unsafe { call!((*self.cq).ops, read(self.cq, (&raw mut entry).cast(), 1)) };
        if count == -FI_EAVAIL as isize {
            let mut error = fi_cq_err_entry::default();
            // SAFETY: this is the structure of the API version that was asked for.
            unsafe { call!((*self.cq).ops, readerr(self.cq, &mut error, 0)) };
            check("a transfer", -error.err.abs() as isize)?;
        }
        if count == -libc::EAGAIN as isize || check("fi_cq_read", count)? == 0 {
            return Ok(None);
        }
        Ok(Some(Completion {
            context: entry.op_context as usize,
            received: (entry.flags & FI_RECV != 0).then_some(entry.len),
        }))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        for object in self.objects.drain(..).rev() {
            // SAFETY: each object is open, and is closed once, before those that it was opened from.
            unsafe { (*(*object).ops).close.map(|close| close(object)) };
        }
    }
}
