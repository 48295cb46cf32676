//! The input is the start of an admitted peer's stream.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    weft_fuzz::survive([[&[0; weft_fuzz::HEAD_LEN], bytes].concat()]);
});
