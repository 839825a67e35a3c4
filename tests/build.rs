//! Marks the tests as ignored that the installed git is too old for.

use std::process::Command;

fn main() {
    println!("cargo::rustc-check-cfg=cfg(git_has_reftable)");
    println!("cargo::rerun-if-changed=build.rs");
    let mut git = Command::new("git");
    let usage = git.env("PATH", "/usr/local/bin:/usr/bin:/bin").args(["init", "-h"]).output();
    if usage.is_ok_and(|usage| String::from_utf8_lossy(&usage.stdout).contains("--ref-format")) {
        println!("cargo::rustc-cfg=git_has_reftable");
    }
}
