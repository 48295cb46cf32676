fn main() {
    // libfabric unloads its plugins, and a thread of ours may still be running then.
    println!("cargo:rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
