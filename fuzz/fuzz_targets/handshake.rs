//! A hello is accepted only with its own signature, and then reads back the same.
#![no_main]

use weft_rdm::hello::{HELLO_LEN, Hello, JobKey};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let key = JobKey::new(b"fuzz");
    if let Ok(hello) = Hello::open(bytes, &key) {
        assert_eq!(hello.seal(&key), bytes[..HELLO_LEN]);
    }
    // The signature is the last word, and covers the hello with that word zero.
    let Some(mut signed) = bytes.first_chunk::<HELLO_LEN>().copied() else {
        return;
    };
    signed[HELLO_LEN - 8..].fill(0);
    let signature = key.sign(&signed);
    signed[HELLO_LEN - 8..].copy_from_slice(&signature.to_le_bytes());
    if let Ok(hello) = Hello::open(&signed, &key) {
        assert_eq!(hello.seal(&key), signed);
        assert!(Hello::open(&signed, &JobKey::new(b"other")).is_err());
    }
});
