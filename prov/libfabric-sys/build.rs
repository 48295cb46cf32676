use std::ffi::{c_char, c_void};
use std::path::PathBuf;

const HEADERS: [&str; 12] = [
    "fabric",
    "fi_errno",
    "fi_domain",
    "fi_endpoint",
    "fi_cm",
    "fi_tagged",
    "fi_rma",
    "fi_atomic",
    "fi_collective",
    "fi_trigger",
    "providers/fi_prov",
    "providers/fi_log",
];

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

include!("src/constants.rs");
include!("src/grown.rs");

fn main() {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    let includes: String = HEADERS
        .iter()
        .map(|header| format!("#include <rdma/{header}.h>\n"))
        .collect();
    bindgen::Builder::default()
        .header_contents("libfabric.h", &includes)
        .allowlist_type("fid?(_.*)?")
        .allowlist_var("FI_.*")
        .blocklist_item(
            CONSTANTS
                .iter()
                .map(|(name, _)| *name)
                .chain(SIZES.iter().map(|(name, _)| *name))
                .collect::<Vec<_>>()
                .join("|"),
        )
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .generate_comments(false)
        .generate()
        .expect("cannot read libfabric's headers; install libfabric-dev and libclang-dev")
        .write_to_file(out.join("types.rs"))
        .expect("cannot write to OUT_DIR");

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
    std::fs::write(out.join("check.c"), includes + &checks).expect("cannot write to OUT_DIR");
    cc::Build::new()
        .file(out.join("check.c"))
        .warnings(false)
        .cargo_metadata(false)
        .compile("check");
}
