//! Runs the checker on small workspaces.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

const LIST: &str = "tools/layers/layers.txt";

/// The exit status and output for a workspace whose root crate is `top`, with these files.
fn check(files: &[(&str, &str)]) -> (i32, String) {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    let name = format!("layers-{}-{number}", std::process::id());
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let top = manifest("top", "[workspace]");
    let defaults = [
        ("Cargo.toml", top.as_str()),
        ("src/lib.rs", "mod a; mod b;"),
        ("src/b.rs", ""),
        (LIST, "[crates]\ntop"),
    ];
    for (file, text) in defaults.iter().chain(files) {
        let file = root.join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
    let output = Command::new("timeout")
        .args(["60", env!("CARGO_BIN_EXE_weft-layers")])
        .current_dir(&root)
        .output()
        .unwrap();
    fs::remove_dir_all(root).unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), said)
}

fn manifest(name: &str, rest: &str) -> String {
    format!("[package]\nname = '{name}'\nedition = '2024'\n{rest}")
}

#[track_caller]
fn passes(files: &[(&str, &str)]) {
    assert_eq!(check(files), (0, String::new()));
}

/// There is one problem, and its report holds each of `phrases`.
#[track_caller]
fn fails(files: &[(&str, &str)], phrases: &[&str]) {
    let (status, said) = check(files);
    assert_eq!((status, said.split("\n\n").count()), (1, 1), "{said}");
    for phrase in phrases {
        assert!(said.contains(phrase), "no '{phrase}' in: {said}");
    }
}

#[test]
fn a_circle_is_found_however_the_import_is_written() {
    let b = "use crate::a::A; pub struct B; pub fn f() {} macro_rules! m { () => {} }";
    for import in [
        "use crate::b::B;",
        "use super::b::{self as c};",
        "use crate::{b::{B as C}};",
        "use crate::b::*;",
        "use crate::Exported;",
        "use crate::*; fn g(_: Exported) {}",
        "fn g() { use crate::b::B; }",
        "fn g() { super::b::f() }",
        "fn g(_: Vec<crate::b::B>) {}",
        "fn g() { assert!(0..crate::b::f()) }",
        "fn g() { m!() }",
        "fn g() { assert!(m!()) }",
        "macro_rules! n { () => { $crate::b::f() } }",
        "mod inner { use super::super::b::B; }",
        "#[cfg(not(test))] use crate::b::B;",
        "#[cfg(any(test, unix))] use crate::b::B;",
    ] {
        println!("{import}");
        fails(
            &[
                ("src/lib.rs", "mod a; mod b; pub use b::B as Exported;"),
                ("src/a.rs", &format!("pub struct A;\n{import}")),
                ("src/b.rs", b),
            ],
            &["circle", "src/a.rs:2 uses", "src/b.rs:1 uses crate::a::A"],
        );
    }
}

#[test]
fn tests_and_look_alikes_are_no_imports() {
    let b = "use crate::a::A; pub struct B; macro_rules! m { () => {} }";
    for text in [
        "#[cfg(test)] use crate::b::B;",
        "#[cfg(all(unix, test))] mod tests { use crate::b::B; }",
        "#[cfg(test)] mod in_a_file;",
        "#[test] fn t() { crate::b::B; }",
        "impl A { #[cfg(test)] fn t(_: crate::b::B) {} }",
        "struct C { #[cfg(test)] b: crate::b::B }",
        "/// [`crate::b::B`]\nconst C: &str = \"crate::b::B\";",
        "use other::b; fn g(_: b::B) {}",
        "use other::m; fn g() { m!() }",
        "macro_rules! m { () => {} } fn g() { m!() }",
        "pub(crate) fn g(b: u8) -> u8 { b }",
    ] {
        println!("{text}");
        let a = format!("pub struct A;\n{text}");
        passes(&[("src/a.rs", &a), ("src/b.rs", b)]);
    }
}

#[test]
fn a_long_circle_is_found_deep_in_a_program() {
    fails(
        &[
            ("src/lib.rs", ""),
            ("src/main.rs", "mod a;"),
            ("src/a.rs", "mod deep;"),
            (
                "src/a/deep/mod.rs",
                "mod x; mod y; #[path = \"w.rs\"] mod z;",
            ),
            ("src/a/deep/x.rs", "use super::y::Y; pub struct X;"),
            ("src/a/deep/y.rs", "use super::z::Z; pub struct Y;"),
            ("src/a/deep/w.rs", "use crate::a::deep::x::X; pub struct Z;"),
        ],
        &["deep/x.rs:1", "deep/y.rs:1", "deep/w.rs:1"],
    );
}

#[test]
fn a_folder_is_in_a_circle_although_none_of_its_files_is() {
    fails(
        &[
            ("src/a/mod.rs", "pub mod high; pub mod low;"),
            ("src/a/high.rs", "use crate::b::B;"),
            ("src/a/low.rs", "pub struct Low;"),
            ("src/b.rs", "use crate::a::low::Low; pub struct B;"),
        ],
        &["src/a/high.rs:1", "src/b.rs:1"],
    );
}

#[test]
fn a_child_may_use_what_its_parent_re_exports_but_not_what_it_defines() {
    let with = |a| {
        let parent = "mod a; mod b; pub use a::*; pub use b::*; struct Own; \
                      flags! { struct Flags: u8 {} }";
        let b = "pub struct B;";
        [("src/lib.rs", parent), ("src/a.rs", a), ("src/b.rs", b)]
    };
    passes(&with("use crate::B;"));
    passes(&with("use super::*; struct A(B, Vec<u8>);"));
    for a in [
        "use crate::Own;",
        "use crate::Generated;",
        "use super::*; struct A(Flags);",
    ] {
        fails(&with(a), &["src/lib.rs:1", "src/a.rs:1"]);
    }
}

#[test]
fn impl_blocks_that_call_each_other_are_a_circle() {
    let with = |a| {
        let b = "use crate::a::A; impl A { fn up(&self) { self.down() } }";
        [("src/a.rs", a), ("src/b.rs", b)]
    };
    passes(&with(
        "struct A; struct C; impl C { fn f(&self) { self.up() } }",
    ));
    for a in [
        "struct A; impl A { fn down(&self) { self.up() } }",
        "struct A; impl A { fn down(&self) { Self::up(self) } }",
        "struct A; impl A { fn down(&self) { assert!(self.up()) } }",
    ] {
        fails(&with(a), &["src/a.rs:1 uses A::up of src/b.rs"]);
    }
}

#[test]
fn a_module_imports_only_from_earlier_lines() {
    let with = |list| {
        let (a, b) = ("use crate::b::B;", "pub struct B;");
        [(LIST, list), ("src/a.rs", a), ("src/b.rs", b)]
    };
    passes(&with("[crates]\ntop\n[modules of top]\nb # lowest\na"));
    for list in [
        "[crates]\ntop\n[modules of top]\na\nb",
        "[crates]\ntop\n[modules of top]\na b",
    ] {
        fails(&with(list), &["src/a.rs:1", "b is not below a", "Move"]);
    }
    fails(
        &[
            (LIST, "[crates]\ntop\n[modules of top]\na"),
            ("src/lib.rs", "mod a; struct Own;"),
            ("src/a.rs", "use crate::Own;"),
        ],
        &["the crate's root is not below a"],
    );
    fails(
        &[
            (LIST, "[crates]\ntop\n[modules of top]\na\nb"),
            ("src/a.rs", "use crate::b::Vec;"),
            ("src/b.rs", "pub use std::vec::Vec;"),
        ],
        &["b is not below a"],
    );
}

#[test]
fn a_crate_depends_only_on_earlier_lines() {
    let low = manifest("low", "");
    let top = |table| manifest("top", &format!("[workspace]\n[{table}]\nlow.path = 'low'"));
    let (normal, for_tests) = (top("dependencies"), top("dev-dependencies"));
    let with = |list, top| {
        [
            (LIST, list),
            ("Cargo.toml", top),
            ("src/lib.rs", ""),
            ("low/Cargo.toml", low.as_str()),
            ("low/src/lib.rs", ""),
        ]
    };
    passes(&with("[crates]\nlow\ntop", &normal));
    passes(&with("[crates]\ntop\nlow", &for_tests));
    for list in ["[crates]\ntop\nlow", "[crates]\nlow top"] {
        fails(&with(list, &normal), &["Cargo.toml: top depends on low"]);
    }
    fails(
        &with("[crates]\ntop", &normal),
        &["low/Cargo.toml", "no layer"],
    );
}

#[test]
fn the_list_names_exactly_what_exists() {
    for (section, phrase) in [
        ("[modules of top]\na", "src/b.rs: the module b has no layer"),
        ("[modules of top]\na b c", "top has no module c"),
        ("gone", "the crate gone"),
        ("[raw pointers in gone]", "the crate gone"),
    ] {
        let list = format!("[crates]\ntop\n{section}");
        fails(&[(LIST, &list), ("src/a.rs", "")], &[phrase, LIST]);
    }
}

#[test]
fn raw_pointers_stay_where_the_list_allows_them() {
    let with = |a| {
        [
            (LIST, "[crates]\ntop\n[raw pointers in top]\nb"),
            ("src/a.rs", a),
            ("src/b.rs", "mod inner;"),
            ("src/b/inner.rs", "fn f(_: *mut u8) {}"),
        ]
    };
    passes(&with("fn f(x: &mut u8) { *x *= 2; }"));
    passes(&with("#[cfg(test)] fn f(_: *mut u8) {}"));
    for a in [
        "struct A(Option<*const u8>);",
        "fn f(x: usize) { x as *mut u8; }",
        "m! { fn f(_: *mut u8) {} }",
    ] {
        fails(&with(a), &["src/a.rs:1: a raw pointer type outside b"]);
    }
}

#[test]
fn unreadable_input_is_named() {
    for (file, text, phrase) in [
        (LIST, "[crates]\ntop\ntop", "txt:3: top is named twice"),
        (LIST, "[layers]", "txt:1: expected [crates]"),
        (LIST, "top", "txt:1: expected [crates]"),
        ("src/lib.rs", "mod absent;", "cannot read src/absent.rs"),
        ("src/lib.rs", "\nfn fn", "src/lib.rs:2"),
        ("Cargo.toml", "[", "cargo metadata"),
    ] {
        let (status, said) = check(&[(file, text)]);
        assert!(status == 2 && said.contains(phrase), "{status}: {said}");
    }
}
