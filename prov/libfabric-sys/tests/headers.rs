//! Has the C compiler hold what is not generated against the installed headers of libfabric.

use std::path::Path;
use std::process::Command;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), { let value: $type = $value; value as u64 })),*];
    };
}

macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {
        $(#[allow(non_camel_case_types, dead_code)] #[repr(C)] struct $name { $($field: $type),* })*
        const SIZES: &[(&str, usize)] = &[$((stringify!($name), size_of::<$name>())),*];
        const OFFSETS: &[(&str, &str, usize)] =
            &[$($((stringify!($name), stringify!($field), std::mem::offset_of!($name, $field)),)*)*];
    };
}

include!("../src/constants.rs");
include!("../src/grown.rs");

#[test]
fn constants_and_grown_structures_agree_with_the_headers() {
    let values = CONSTANTS
        .iter()
        .map(|(name, value)| format!("(unsigned long long)({name}) == {value}ull"));
    let sizes = SIZES
        .iter()
        .map(|(name, size)| format!("sizeof(struct {name}) >= {size}"));
    let offsets = OFFSETS
        .iter()
        .map(|(name, field, offset)| format!("offsetof(struct {name}, {field}) == {offset}"));
    let checks: String = values
        .chain(sizes)
        .chain(offsets)
        .map(|check| format!("_Static_assert({check}, \"{check}\");\n"))
        .collect();
    let source = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libfabric-headers.c");
    std::fs::write(&source, [include_str!("../headers.h"), &checks].concat()).unwrap();

    let compiler = Command::new("timeout")
        .args(["120", "cc", "-fsyntax-only"])
        .arg(source)
        .output()
        .unwrap();
    let complaints = String::from_utf8_lossy(&compiler.stderr);
    assert!(compiler.status.success(), "{complaints}");
}
