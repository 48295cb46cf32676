//! A hello and an answer are accepted only with their own signatures, and then read back the same.
#![no_main]

use weft_rdm::wire::{Answer, Hello, JobKey};
use weft_transport::{NAME_LEN, Name, REQUEST_LEN, ReplyData};

/// Where a hello says which request or reply it is.
const KIND_AT: usize = 1;
/// The signature ends a hello, and covers it with those bytes zero.
const SIGNATURE_AT: usize = REQUEST_LEN - 6;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let key = JobKey::new(b"fuzz");
    let Some(mut signed) = bytes.first_chunk::<REQUEST_LEN>().copied() else {
        return assert!(Hello::open(bytes, &key).is_err());
    };
    signed[SIGNATURE_AT..].fill(0);
    let signature = key.sign(&signed).to_le_bytes();
    signed[SIGNATURE_AT..].copy_from_slice(&signature[..6]);
    let Ok(hello) = Hello::open(&signed, &key) else {
        return;
    };
    assert_eq!(hello.seal(signed[KIND_AT], &key).data(), signed);
    assert!(Hello::open(&signed, &JobKey::new(b"other")).is_err());

    let Some(mut forged): Option<ReplyData> = bytes.first_chunk().copied() else {
        return;
    };
    forged[..REQUEST_LEN].copy_from_slice(&signed);
    assert!(Answer::open(&forged, 1, &key).is_err());
    let name = Name::parse(&forged[REQUEST_LEN..][..NAME_LEN]).ok();
    let answer = Answer::new(hello, name.as_ref(), 0, 1, &key).data();
    let expected = name.filter(|name| name.incarnation == hello.from);
    assert_eq!(Answer::open(&answer, 1, &key).unwrap().name(), expected);
    assert!(Answer::open(&answer, 2, &key).is_err());
});
