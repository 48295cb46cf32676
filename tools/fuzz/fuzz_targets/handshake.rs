//! A hello is accepted only with its own signature, and then reads back the same.
#![no_main]

use weft_rdm::wire::{Hello, JobKey};
use weft_transport::REQUEST_LEN;

/// Where a hello says which request or reply it is.
const KIND_AT: usize = 1;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let key = JobKey::new(b"fuzz");
    if let Ok(hello) = Hello::open(bytes, &key) {
        assert_eq!(hello.seal(bytes[KIND_AT], &key), bytes[..REQUEST_LEN]);
    }
    // The signature is the last word, and covers the hello with that word zero.
    let Some(mut signed) = bytes.first_chunk::<REQUEST_LEN>().copied() else {
        return;
    };
    signed[REQUEST_LEN - 8..].fill(0);
    let signature = key.sign(&signed);
    signed[REQUEST_LEN - 8..].copy_from_slice(&signature.to_le_bytes());
    if let Ok(hello) = Hello::open(&signed, &key) {
        assert_eq!(hello.seal(signed[KIND_AT], &key), signed);
        assert!(Hello::open(&signed, &JobKey::new(b"other")).is_err());
    }
});
