fn main() {
    println!("cargo:rerun-if-changed=src/reduce/long_double.c");
    cc::Build::new()
        .file("src/reduce/long_double.c")
        .warnings_into_errors(true)
        .compile("long_double");
}
