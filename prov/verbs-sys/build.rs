fn main() {
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    bindgen::Builder::default()
        .header_contents(
            "verbs.h",
            "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n",
        )
        .allowlist_type("(ibv|rdma)_.*")
        .allowlist_var("(IBV|RDMA)_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .generate_comments(false)
        .generate()
        .expect(
            "cannot read the verbs headers; install libibverbs-dev, librdmacm-dev and libclang-dev",
        )
        .write_to_file(out.join("types.rs"))
        .expect("cannot write to OUT_DIR");
}
