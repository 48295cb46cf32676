//! The handshake that opens a connection, and the job key that signs it.

use siphasher::sip::SipHasher24;
use siphasher::sip128::SipHasher24 as WideHasher;
use weft_transport::{NAME_LEN, Name, REPLY_LEN, ReplyData, RequestData, WIRE_VERSION};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The secret that the endpoints of one job share. Only signatures made with it are sent.
#[derive(Clone, Copy)]
pub struct JobKey(SipHasher24);

impl JobKey {
    pub fn new(secret: &[u8]) -> JobKey {
        JobKey(SipHasher24::new_with_key(
            &WideHasher::new().hash(secret).as_bytes(),
        ))
    }

    #[inline]
    pub fn sign(&self, bytes: &[u8]) -> u64 {
        self.0.hash(bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Open a connection for our stream.
    Connect = 1,
    /// As `Connect`, but datagrams work, so reject it unless the traffic has earned it.
    Upgrade,
    /// Only say who you are.
    Probe,
}

/// All but `Accept` come with a reject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Accept = 4,
    /// The reply to `Probe`.
    Here,
    /// Try again later, with a serial and an epoch no lower than these.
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
    /// A [`Request`] or a [`Reply`].
    kind: u8,
    /// Counts the resets of the stream.
    pub epoch: U16,
    /// Counts the stream's connections, so that a late request cannot replace a newer one.
    pub serial: U32,
    pub from: U64,
    /// 0 when probing an unresolved address.
    pub to: U64,
    /// What the sender can do beyond this version's core. No bit has a meaning yet, and unknown ones are ignored.
    features: U16,
    signature: [u8; 6],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stranger {
    #[error(
        "it does not speak weft's wire protocol version {WIRE_VERSION}; use one release of weft on all ranks"
    )]
    Version,
    #[error("it has another job key; set the same FI_WEFT_JOB_KEY or auth_key on all ranks")]
    Key,
    #[error(
        "it has only a socket address, and FI_WEFT_PRIVATE admits only peers that hold this endpoint's name"
    )]
    Nameless,
}

/// The answer to a request.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Answer {
    pub hello: Hello,
    /// Zeros for a stranger.
    name: [u8; NAME_LEN],
    /// New for each connection, so that a replayed request cannot go on to open one.
    challenge: U64,
    /// Signs all of the above and the request, so that it answers no other.
    signature: U64,
}

impl Answer {
    /// `request` is the [`digest`](Hello::digest) of what it answers.
    pub fn new(
        hello: Hello,
        name: Option<&Name>,
        challenge: u64,
        request: u64,
        key: &JobKey,
    ) -> Answer {
        let mut answer = Answer {
            hello,
            name: name.map_or([0; NAME_LEN], |name| zerocopy::transmute!(*name)),
            challenge: challenge.into(),
            signature: 0.into(),
        };
        answer.signature = answer.signature_under(request, key).into();
        answer
    }

    fn signature_under(mut self, request: u64, key: &JobKey) -> u64 {
        self.signature = request.into();
        key.sign(self.as_bytes())
    }

    pub fn open(data: &ReplyData, request: u64, key: &JobKey) -> Result<Answer, Stranger> {
        Hello::open(data, key)?;
        let answer: Answer = zerocopy::transmute!(*data);
        let is_signed = answer.signature == answer.signature_under(request, key);
        is_signed.then_some(answer).ok_or(Stranger::Key)
    }

    pub fn data(self) -> [u8; REPLY_LEN] {
        zerocopy::transmute!(self)
    }

    pub fn name(&self) -> Option<Name> {
        Name::parse(&self.name)
            .ok()
            .filter(|name| name.incarnation == self.hello.from)
    }

    /// What both ends put in their `Open`. Only a holder of the key can derive it from the answer.
    pub fn proof(&self, key: &JobKey) -> u64 {
        key.sign(self.signature.as_bytes())
    }
}

impl Hello {
    pub fn new(from: u64, to: u64, epoch: u16, serial: u32) -> Hello {
        Hello {
            version: WIRE_VERSION,
            kind: 0,
            epoch: epoch.into(),
            serial: serial.into(),
            from: from.into(),
            to: to.into(),
            features: 0.into(),
            signature: [0; 6],
        }
    }

    pub fn asks(&self, request: Request) -> bool {
        self.kind == request as u8
    }

    pub fn says(&self, reply: Reply) -> bool {
        self.kind == reply as u8
    }

    fn signature_under(mut self, key: &JobKey) -> [u8; 6] {
        self.signature = [0; 6];
        let [signature @ .., _, _] = key.sign(self.as_bytes()).to_le_bytes();
        signature
    }

    /// `kind` is a [`Request`] or a [`Reply`].
    pub fn seal(mut self, kind: u8, key: &JobKey) -> Hello {
        self.kind = kind;
        self.signature = self.signature_under(key);
        self
    }

    pub fn data(self) -> RequestData {
        zerocopy::transmute!(self)
    }

    /// Stands for a sealed request in the signature of its answer.
    pub fn digest(&self, key: &JobKey) -> u64 {
        key.sign(self.as_bytes())
    }

    /// Checks the hello at the start of `bytes`.
    pub fn open(bytes: &[u8], key: &JobKey) -> Result<Hello, Stranger> {
        let (hello, _) = Hello::read_from_prefix(bytes).map_err(|_| Stranger::Version)?;
        if hello.version != WIRE_VERSION || hello.from == 0 {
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
        let sealed = Hello::new(1, 2, 3, 4)
            .seal(Request::Connect as u8, &key)
            .data();
        assert_eq!(Hello::open(&sealed, &key).unwrap().serial, 4);
        assert_eq!(
            Hello::open(&sealed, &JobKey::new(b"")).unwrap_err(),
            Stranger::Key
        );
        for bit in 0..8 * sealed.len() {
            let mut changed = sealed;
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(Hello::open(&changed, &key).is_err(), "bit {bit}");
        }
    }

    #[test]
    fn an_answer_fits_one_request_and_its_proof_one_challenge() {
        let (key, name) = (JobKey::new(b"job"), Name::new(2, [10, 0, 0, 1].into(), 9));
        let hello = Hello::new(2, 1, 3, 4).seal(Reply::Accept as u8, &key);
        let [first, second] =
            [7, 8].map(|challenge| Answer::new(hello, Some(&name), challenge, 99, &key));
        assert_ne!(first.proof(&key), second.proof(&key));
        assert_eq!(
            Answer::open(&first.data(), 99, &key).unwrap().name(),
            Some(name)
        );
        assert!(Answer::open(&first.data(), 98, &key).is_err());
        for bit in 0..8 * REPLY_LEN {
            let mut changed = first.data();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(Answer::open(&changed, 99, &key).is_err(), "bit {bit}");
        }
    }
}
