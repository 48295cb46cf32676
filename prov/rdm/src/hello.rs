//! The handshake that opens a connection, and the job key that signs it.

use siphasher::sip::SipHasher24;
use siphasher::sip128::SipHasher24 as WideHasher;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::name::{NAME_LEN, Name};
use crate::wire::VERSION;

pub const HELLO_LEN: usize = size_of::<Hello>();
pub const ANSWER_LEN: usize = HELLO_LEN + NAME_LEN;

/// A request, as links carry it.
pub type Greeting = [u8; HELLO_LEN];
/// A hello followed by its sender's name, as links carry it.
pub type Answer = [u8; ANSWER_LEN];

/// The secret that the endpoints of one job share. Only signatures made with it are sent.
#[derive(Clone, Copy)]
pub struct JobKey(SipHasher24);

impl JobKey {
    pub fn new(secret: &[u8]) -> JobKey {
        JobKey(SipHasher24::new_with_key(
            &WideHasher::new().hash(secret).as_bytes(),
        ))
    }

    pub fn sign(&self, bytes: &[u8]) -> u64 {
        self.0.hash(bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Verb {
    /// Request: open a connection for our stream.
    Connect = 1,
    /// Request: as `Connect`, but datagrams work, so refuse unless the traffic has earned it.
    Upgrade,
    /// Request: only say who you are.
    Probe,
    Accept,
    /// The answer to `Probe`.
    Here,
    /// Try again later, with a number and an epoch no lower than these.
    Busy,
    /// This is not the endpoint that you mean, or it is closing.
    Gone,
    /// Wrong key or protocol version.
    Denied,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Hello {
    version: u8,
    verb: u8,
    /// Counts the resets of the stream.
    pub epoch: U16,
    /// Counts the stream's connections, so that a late request cannot replace a newer one.
    pub number: U32,
    pub from: U64,
    /// 0 when probing a bare name.
    pub to: U64,
    signature: U64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stranger {
    #[error("it does not speak weft's wire protocol version {VERSION}")]
    Version,
    #[error("it has another job key; set the same FI_WEFT_JOB_KEY or auth_key on all ranks")]
    Key,
}

impl Hello {
    pub fn new(verb: Verb, from: u64, to: u64, epoch: u16, number: u32) -> Hello {
        let (epoch, number, from, to) = (epoch.into(), number.into(), from.into(), to.into());
        Hello {
            version: VERSION,
            verb: verb as u8,
            epoch,
            number,
            from,
            to,
            signature: 0.into(),
        }
    }

    pub fn is(&self, verb: Verb) -> bool {
        self.verb == verb as u8
    }

    fn signature_under(mut self, key: &JobKey) -> u64 {
        self.signature = 0.into();
        key.sign(self.as_bytes())
    }

    pub fn seal(mut self, key: &JobKey) -> Greeting {
        self.signature = self.signature_under(key).into();
        zerocopy::transmute!(self)
    }

    pub fn answer(self, key: &JobKey, name: &Name) -> Answer {
        let mut answer = [0; ANSWER_LEN];
        answer[..HELLO_LEN].copy_from_slice(&self.seal(key));
        if !self.is(Verb::Denied) {
            answer[HELLO_LEN..].copy_from_slice(name.bytes());
        }
        answer
    }

    /// Checks the hello at the start of `bytes`.
    pub fn open(bytes: &[u8], key: &JobKey) -> Result<Hello, Stranger> {
        let (hello, _) = Hello::read_from_prefix(bytes).map_err(|_| Stranger::Version)?;
        if hello.version != VERSION || hello.from == 0 {
            Err(Stranger::Version)
        } else if hello.signature != hello.signature_under(key) {
            Err(Stranger::Key)
        } else {
            Ok(hello)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_changed_bit_and_every_other_key_is_refused() {
        let key = JobKey::new(b"job");
        let sealed = Hello::new(Verb::Connect, 1, 2, 3, 4).seal(&key);
        assert_eq!(Hello::open(&sealed, &key).unwrap().number, 4);
        assert_eq!(
            Hello::open(&sealed, &JobKey::new(b"")).unwrap_err(),
            Stranger::Key
        );
        for bit in 0..8 * HELLO_LEN {
            let mut changed = sealed;
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(Hello::open(&changed, &key).is_err(), "bit {bit}");
        }
    }
}
