//! The memory that the command's transfers use. It is only ever copied to and from, since a device may be writing other
//! parts of it.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ops::Range;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use weft_cuda::OwnedMemory;
use weft_transport::{Buffers, Host, Span};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    #[default]
    Host,
    Device,
}

impl Place {
    /// For the flag `--device`.
    pub fn of_flag(is_given: bool) -> Place {
        if is_given { Place::Device } else { Place::Host }
    }
}

pub struct Buffer {
    bytes: Buffers,
    owner: Owner,
}

enum Owner {
    Host(#[expect(dead_code, reason = "it is only dropped")] Box<[UnsafeCell<u8>]>),
    Device(#[expect(dead_code, reason = "it is only dropped")] OwnedMemory),
}

impl Buffer {
    /// Of zeros.
    pub fn allocate(len: usize, place: Place) -> Result<Buffer> {
        let zeros = vec![0u8; len].into_boxed_slice();
        if place == Place::Host {
            let zeros = Box::into_raw(zeros);
            // SAFETY: a cell has the layout of its content, and the span is kept with its memory.
            let (span, cells) =
                unsafe { (Span::new(zeros.cast(), len), Box::from_raw(zeros as *mut _)) };
            return Ok(Buffer {
                bytes: span.into(),
                owner: Owner::Host(cells),
            });
        }
        let refusal = |cause| anyhow!("cannot allocate GPU memory: {cause}; leave out --device");
        let memory = OwnedMemory::allocate(len).map_err(refusal)?;
        // SAFETY: the span is kept with its memory.
        let bytes = unsafe { memory.span() }.clone().into();
        let mut buffer = Buffer {
            bytes,
            owner: Owner::Device(memory),
        };
        buffer.fill(0, &zeros);
        Ok(buffer)
    }

    pub fn place(&self) -> Place {
        match self.owner {
            Owner::Host(_) => Place::Host,
            Owner::Device(_) => Place::Device,
        }
    }

    /// Panics unless the range is within the buffer.
    pub fn pointer(&self, range: &Range<usize>) -> *mut c_void {
        assert!(range.start <= range.end && range.end <= self.bytes.len());
        (self.bytes.addr() + range.start as u64) as _
    }

    fn copy(&self, at: usize, host: Host) {
        assert!(at + host.len() <= self.bytes.len());
        match (self.bytes.device(), host) {
            (None, Host::Source(from)) => self.bytes.scatter(at, from),
            (None, Host::Sink(to)) => self.bytes.gather(at, to),
            (Some(device), _) if device.copy(at, host).is_ok() => {}
            (Some(_), _) => {
                eprintln!("weft: CUDA has failed a plain copy; check the GPU with nvidia-smi");
                std::process::exit(2)
            }
        }
    }

    pub fn fill(&mut self, at: usize, bytes: &[u8]) {
        self.copy(at, Host::Source(bytes.into()))
    }

    pub fn read(&self, at: usize, bytes: &mut [u8]) {
        self.copy(at, Host::Sink(bytes.into()))
    }

    pub fn word(&self, at: usize) -> u64 {
        let mut bytes = [0; 8];
        self.read(at, &mut bytes);
        u64::from_ne_bytes(bytes)
    }
}
