//! Marks the tests as ignored that the installed git is too old for, and links the command.

use std::process::Command;

fn main() {
    println!("cargo::rustc-check-cfg=cfg(git_has_reftable)");
    println!("cargo::rerun-if-changed=build.rs");
    // The tests start it thousands of times, and relocating it is a sixth of an unoptimised run.
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "gnu") {
        println!("cargo::rustc-link-arg-bin=usrun-under-test=-no-pie");
    }
    let mut git = Command::new("git");
    let usage = git.env("PATH", "/usr/local/bin:/usr/bin:/bin").args(["init", "-h"]).output();
    if usage.is_ok_and(|usage| String::from_utf8_lossy(&usage.stdout).contains("--ref-format")) {
        println!("cargo::rustc-cfg=git_has_reftable");
    }
}
