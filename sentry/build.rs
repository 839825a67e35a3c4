//! Builds the stub, the one program that the kernel executes for a guest.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=stub");
    println!("cargo::rerun-if-changed=src/arch");
    println!("cargo::rustc-check-cfg=cfg(usrun_stub)");
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["stub/main.rs", "--edition=2024", "--cfg=usrun_stub", "--target"]);
    rustc.arg(variable("TARGET")).arg("-o").arg(PathBuf::from(variable("OUT_DIR")).join("stub"));
    // A static PIE, so that the kernel maps it away from the fixed addresses of other programs.
    for option in [
        "opt-level=s",
        "lto=fat",
        "panic=abort",
        // The sentry finds the shortcut's parts by their symbols.
        "strip=debuginfo",
        "relocation-model=pie",
        // With it, rustc makes no PIE for arm64.
        "target-feature=-crt-static",
        "relro-level=off",
        "link-args=-nostdlib -nostartfiles -Wl,--no-dynamic-linker",
    ] {
        rustc.args(["-C", option]);
    }
    if let Some(linker) = env::var_os("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={}", linker.display()));
    }
    assert!(rustc.status().expect("rustc runs").success(), "the stub did not compile");
}
