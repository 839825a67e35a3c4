//! The layout that `docs/architecture.md` describes: what each crate and module may depend on.

mod imports;
mod rules;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use imports::Crate;

/// From the top. A module imports only from later rows, and so never from its own.
const SENTRY_LAYERS: &[&[&str]] = &[
    &["boot"],
    &["control"],
    &["dispatch"],
    &["table"],
    &["syscalls"],
    &["procfs", "devfs", "exec", "ipc", "limits", "audit"],
    &["fd"],
    &["answers"],
    &["task"],
    &["platform"],
    &["arch", "protocol"],
    &["host"],
    &["abi"],
];

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn sentry() -> Crate {
    Crate::read(&workspace().join("sentry/src/lib.rs"))
}

#[track_caller]
fn assert_none(problems: &[String]) {
    assert!(problems.is_empty(), "\n{}\n", problems.join("\n"));
}

#[test]
fn the_sentry_imports_only_from_lower_layers() {
    assert_none(&rules::against_layers(&sentry(), SENTRY_LAYERS));
}

#[test]
fn the_sentry_has_no_cycle_between_modules() {
    assert_none(&rules::cycles(&sentry()));
}

#[test]
fn interception_knows_no_file_or_socket() {
    assert_none(&rules::uses_of(&sentry(), "platform", &["vfs", "netstack"]));
}

/// The names that `cargo tree` shows with these arguments.
fn dependencies(arguments: &[&str]) -> BTreeSet<String> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(workspace()).args(["tree", "--locked", "--prefix=none"]).args(arguments);
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    tree.lines().filter_map(|line| line.split(' ').next()).map(String::from).collect()
}

#[test]
fn the_sentry_links_nothing_that_commits_parses_rules_or_dials() {
    let found = dependencies(&["--package", "usrun-sentry"]);
    assert!(found.contains("smoltcp"), "{found:?}");
    for name in ["diffy", "idna", "psl", "simple-dns", "serde_json", "similar", "tokio"] {
        assert!(!found.contains(name), "see `cargo tree --package usrun-sentry --invert {name}`");
    }
}

#[test]
fn the_library_alone_links_no_command_line_or_server() {
    let found = dependencies(&["--package", "usrun", "--no-default-features"]);
    assert!(found.contains("usrun-sentry"), "{found:?}");
    for name in ["clap", "ratatui", "axum"] {
        assert!(!found.contains(name), "the library needs {name} without its default features");
    }
}

/// What the rules say of a crate with the layers `high`, then `left` and `right`, then `low`.
fn problems_in(files: &[(&str, &str)]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let defaults = [
        ("lib.rs", "mod high; mod left; mod right; mod low; pub use high::Top;"),
        ("high.rs", "use crate::{left, low::{self, A}}; pub struct Top;"),
        ("left.rs", "fn f(_: crate::low::A) {}"),
        ("right.rs", ""),
        ("low/mod.rs", "mod a; mod b; pub use a::A; pub use self::b::*;"),
        ("low/a.rs", "use super::B; pub struct A; #[cfg(test)] mod tests { use super::*; }"),
        ("low/b.rs", "pub struct B; // crate::high::Top"),
    ];
    fs::create_dir(folder.path().join("low")).unwrap();
    for (path, text) in defaults.iter().chain(files) {
        fs::write(folder.path().join(path), text).unwrap();
    }
    let sample = Crate::read(&folder.path().join("lib.rs"));
    let layers: &[&[&str]] = &[&["high"], &["left", "right"], &["low"]];
    let foreign = rules::uses_of(&sample, "low", &["vfs"]);
    [rules::against_layers(&sample, layers), rules::cycles(&sample), foreign].concat()
}

#[test]
fn an_import_up_the_layers_is_found_however_it_is_written() {
    assert_none(&problems_in(&[]));
    for text in [
        "use crate::high::Top;",
        "use crate::{low::A, high::{Top as Other}};",
        "use super::high::*;",
        "use crate::Top;",
        "pub use crate::high::Top;",
        "use crate as root; fn f(_: root::high::Top) {}",
        "use super::*; fn f(_: Top) {}",
        "fn f() -> Vec<crate::high::Top> { Vec::new() }",
        "fn f() { println!(\"{:?}\", [crate::high::Top]); }",
        "mod inner { use super::super::high; }",
    ] {
        let expected = ["right imports high, which is not in a lower layer"];
        assert_eq!(problems_in(&[("right.rs", text)]), expected, "{text}");
    }
}

#[test]
fn an_import_within_a_layer_and_a_module_without_one_are_found() {
    let found = problems_in(&[("right.rs", "use crate::left;")]);
    assert_eq!(found, ["right imports left, which is not in a lower layer"]);
    let found = problems_in(&[("lib.rs", "mod high; mod left; mod low; mod new;"), ("new.rs", "")]);
    assert_eq!(found, ["new has no layer"]);
}

#[test]
fn a_cycle_is_found_through_reexports_and_parents() {
    let found = problems_in(&[("low/b.rs", "pub struct B(super::A);")]);
    assert_eq!(found, ["cycle: low::a -> low::b -> low::a"]);
    let found = problems_in(&[
        ("low/mod.rs", "mod a; mod b; pub struct A(b::B);"),
        ("low/b.rs", "use super::A; pub struct B;"),
    ]);
    assert_eq!(found, ["cycle: low -> low::b -> low"]);
}

#[test]
fn a_forbidden_crate_is_found() {
    assert_eq!(problems_in(&[("low/b.rs", "pub struct B(vfs::Node);")]), ["low::b uses vfs"]);
}
