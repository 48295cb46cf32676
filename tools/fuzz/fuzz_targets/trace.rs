//! Any bytes are refused as a trace, or give messages between endpoints that are numbered with no gaps.
#![no_main]

use weft_cli::trace::Trace;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(trace) = Trace::read(bytes) else {
        return;
    };
    let mut used = vec![false; trace.process_of.len()];
    for message in &trace.messages {
        (used[message.from as usize], used[message.to as usize]) = (true, true);
    }
    assert!(
        trace
            .links
            .keys()
            .all(|[low, high]| low <= high && (*high as usize) < used.len())
    );
    assert!(
        !used.contains(&false)
            && trace
                .process_of
                .iter()
                .all(|process| (*process as usize) < used.len())
    );
});
