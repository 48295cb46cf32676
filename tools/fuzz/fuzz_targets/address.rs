//! Any bytes are refused as an address, or make one that can be used and reads back the same.
#![no_main]

use weft_transport::{MAX_RAILS, Name};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(mut name) = Name::parse(bytes) else {
        return;
    };
    assert_eq!(name.bytes(), bytes);
    assert_eq!(name.places().next(), Some(name.place()));
    assert!(name.rails().count() <= MAX_RAILS && name.to_string().starts_with("weft://"));
    let rails = name.rails().count();
    assert_eq!(Name::parse(name.bytes()), Ok(name));
    if name.add_rail(name.place().ip()) {
        assert!(name.rails().count() <= rails + 1);
    }
});
