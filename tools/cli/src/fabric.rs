//! An endpoint, opened as any application opens one: through the system's libfabric and the plugin.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, bail};
use libfabric_sys::*;
use weft_transport::Name;

use crate::libfabric::Libfabric;

/// The longest message, and how many can be under way in each direction.
pub const LONGEST: usize = 1 << 20;
pub const WINDOW: usize = 4;

/// libfabric's codes below 256 are those of errno.
fn check(call: &str, code: isize) -> Result<isize> {
    if code < 0 {
        bail!(
            "{call} failed: {}",
            std::io::Error::from_raw_os_error(-code as i32)
        );
    }
    Ok(code)
}

/// Calls a slot of one of an object's tables, as the inline functions in libfabric's headers do.
macro_rules! call {
    ($table:expr, $slot:ident($($argument:expr),*)) => {
        (*$table).$slot.context(concat!("the provider lacks ", stringify!($slot)))?($($argument),*) as isize
    };
}

/// It has one peer, and keeps [`WINDOW`] receives posted.
pub struct Endpoint {
    /// In the order of opening.
    objects: Vec<*mut fid>,
    ep: *mut fid_ep,
    av: *mut fid_av,
    cq: *mut fid_cq,
    peer: fi_addr_t,
    /// What long messages are sent from, and then a slot for each receive. Drop closes the objects first.
    memory: Vec<u8>,
}

impl Endpoint {
    /// Every byte of a long message.
    pub const FILL: u8 = 0x5a;

    pub fn open(libfabric: &Libfabric) -> Result<Endpoint> {
        let mut memory = vec![0; (1 + WINDOW) * LONGEST];
        memory[..LONGEST].fill(Endpoint::FILL);
        let mut this = Endpoint {
            objects: Vec::new(),
            ep: null_mut(),
            av: null_mut(),
            cq: null_mut(),
            peer: 0,
            memory,
        };
        // SAFETY: libfabric allocates the hints with all their attributes and frees the name with them. A list
        // that fi_getinfo has returned is valid until it is freed here.
        unsafe {
            let hints = (libfabric.core.dupinfo)(null())
                .as_mut()
                .context("out of memory")?;
            hints.caps = FI_MSG;
            (*hints.ep_attr).type_ = FI_EP_RDM;
            (*hints.fabric_attr).prov_name = libc::strdup(c"weft".as_ptr());
            let mut info = null_mut();
            let code = (libfabric.getinfo)(version(1, 9), null(), null(), 0, hints, &mut info);
            (libfabric.core.freeinfo)(hints);
            check("fi_getinfo", code as isize).context("libfabric does not offer weft")?;
            let opened = this.open_objects(libfabric, info);
            (libfabric.core.freeinfo)(info);
            opened?;
        }
        for slot in 1..=WINDOW {
            this.post(slot)?;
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

    pub fn name(&self) -> Result<Vec<u8>> {
        let (mut name, mut len) = (
            vec![0u8; weft_transport::NAME_LEN],
            weft_transport::NAME_LEN,
        );
        // SAFETY: the endpoint is open, and the buffer has the length that is passed.
        check("fi_getname", unsafe {
            call!(
                (*self.ep).cm,
                getname(self.ep.cast(), name.as_mut_ptr().cast(), &mut len)
            )
        })?;
        Ok(name)
    }

    pub fn set_peer(&mut self, name: &Name) -> Result<()> {
        let name = name.bytes().as_ptr().cast();
        // SAFETY: the vector is open, and a name is one whole address.
        let count = unsafe {
            call!(
                (*self.av).ops,
                insert(self.av, name, 1, &mut self.peer, 0, null_mut())
            )
        };
        anyhow::ensure!(
            check("fi_av_insert", count)? == 1,
            "the peer's address is refused"
        );
        Ok(())
    }

    fn post(&mut self, slot: usize) -> Result<()> {
        // SAFETY: the slot is within the memory, which outlives the endpoint and is not read until this completes.
        let code = unsafe {
            let buffer = self.memory.as_mut_ptr().add(slot * LONGEST).cast();
            call!(
                (*self.ep).msg,
                recv(
                    self.ep,
                    buffer,
                    LONGEST,
                    null_mut(),
                    FI_ADDR_NOTAVAIL,
                    slot as *mut c_void
                )
            )
        };
        check("fi_recv", code).map(drop)
    }

    pub fn send_word(&mut self, word: u64) -> Result<()> {
        let bytes = word.to_le_bytes();
        // SAFETY: the endpoint is open, and an injected buffer is free on return.
        check("fi_inject", unsafe {
            call!(
                (*self.ep).msg,
                inject(self.ep, bytes.as_ptr().cast(), 8, self.peer)
            )
        })
        .map(drop)
    }

    pub fn send_longest(&mut self) -> Result<()> {
        let buffer = self.memory.as_ptr().cast();
        // SAFETY: the first slot is never written again, and outlives the endpoint.
        check("fi_send", unsafe {
            call!(
                (*self.ep).msg,
                send(self.ep, buffer, LONGEST, null_mut(), self.peer, null_mut())
            )
        })
        .map(drop)
    }

    /// The last eight bytes of a message that has arrived, if one has.
    pub fn poll(&mut self) -> Result<Option<u64>> {
        let mut entry = fi_cq_msg_entry::default();
        // SAFETY: the queue is open, and has this format.
        let count = unsafe { call!((*self.cq).ops, read(self.cq, (&raw mut entry).cast(), 1)) };
        if count == -FI_EAVAIL as isize {
            let mut error = fi_cq_err_entry::default();
            // SAFETY: this is the structure of the API version that was asked for.
            unsafe { call!((*self.cq).ops, readerr(self.cq, &mut error, 0)) };
            check("a transfer", -error.err as isize)?;
        }
        if count == -libc::EAGAIN as isize
            || check("fi_cq_read", count)? == 0
            || entry.flags & FI_RECV == 0
        {
            return Ok(None);
        }
        let slot = entry.op_context as usize;
        anyhow::ensure!(
            (1..=WINDOW).contains(&slot) && (8..=LONGEST).contains(&entry.len),
            "a message has a wrong length"
        );
        // SAFETY: the bytes lie in a slot whose receive has completed.
        let word = unsafe {
            self.memory
                .as_ptr()
                .add(slot * LONGEST + entry.len - 8)
                .cast::<[u8; 8]>()
                .read()
        };
        self.post(slot)?;
        Ok(Some(u64::from_le_bytes(word)))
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
