//! Any bytes are refused as an address, or make one that can be used and reads back the same.
#![no_main]

use weft_transport::{MAX_PORTS, MAX_RAILS, Name};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(mut name) = Name::parse(bytes) else {
        return;
    };
    assert_eq!(name.bytes(), bytes);
    assert_eq!(name.places().next(), Some(name.place()));
    assert!(name.to_string().starts_with("weft://"));
    let mut ports: Vec<_> = name.ports().collect();
    assert!(
        ports.len() <= MAX_PORTS && ports.iter().all(|port| usize::from(port.rail) < MAX_RAILS)
    );
    if let Some(&first) = ports.first()
        && name.add_port(&first)
    {
        ports.push(first);
    }
    assert_eq!(
        Name::parse(name.bytes())
            .unwrap()
            .ports()
            .collect::<Vec<_>>(),
        ports
    );
});
