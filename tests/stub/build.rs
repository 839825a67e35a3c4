//! Sets what the sentry's build script sets for the stub.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(usrun_stub)");
    println!("cargo::rustc-cfg=usrun_stub");
}
