//! The input is an admitted peer's datagrams, each after a byte that gives its length past the header.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut rest = bytes;
    weft_fuzz::survive(std::iter::from_fn(|| {
        let len = weft_fuzz::HEAD_LEN + usize::from(*rest.split_off_first()?);
        Some(rest.split_off(..len.min(rest.len()))?.to_vec())
    }));
});
