//! A host that cannot confine a command says why, and does not run it.

use crate::harness::{Execute, Host, Output, User};

fn run_on(host: &Host, lack: &str) -> Output {
    let mut usrun = host.locked_down_command(&[lack], host.usrun_binary());
    usrun.args(["--quiet", "--discard", "--", "sh", "-c", "echo ran; touch ran"]).run()
}

fn assert_refused(lack: &str, reason: &str) {
    let host = Host::new(User::LockedDown);
    let before = host.snapshot();
    assert_eq!(run_on(&host, lack).exits(125).says(reason).stdout, "");
    host.snapshot().assert_equals(&before);
    assert_eq!(host.state.join("overlays").read_dir().unwrap().count(), 0);
}

#[test]
fn a_kernel_without_user_notify() {
    assert_refused("--no-notify", "5.10");
}

#[test]
fn a_childs_memory_is_out_of_reach() {
    assert_refused("--no-process-vm", "process_vm_readv");
}

#[test]
fn without_the_killable_wait_it_runs_and_the_doctor_says_so() {
    let host = Host::new(User::LockedDown);
    assert_eq!(run_on(&host, "--no-killable-wait").ok(), "ran\n");
    let mut usrun = host.locked_down_command(&["--no-killable-wait"], host.usrun_binary());
    let findings = usrun.arg("doctor").run().ok();
    assert!(findings.contains("missing   killable_wait"), "{findings}");
}

#[test]
fn ptrace_is_forbidden() {
    assert_refused("--no-ptrace", "ptrace");
}

#[test]
fn another_seccomp_listener() {
    assert_refused("--listener", "networkingMode=NAT");
}

#[test]
fn too_few_descriptors_are_named_as_the_cause() {
    let host = Host::new(User::LockedDown);
    let usrun = host.usrun_binary().display();
    let errors = (12..48).map(|most| {
        host.native(&format!("ulimit -n {most}; '{usrun}' --quiet --discard -- true")).stderr
    });
    let errors: Vec<String> = errors.filter(|error| !error.is_empty()).collect();
    assert!(!errors.is_empty());
    for error in errors {
        assert!(!error.contains("not found") && !error.contains("5.10"), "{error}");
    }
}

#[test]
fn without_landlock_it_runs_and_says_so_even_when_quiet() {
    let host = Host::new(User::LockedDown);
    assert_eq!(run_on(&host, "--no-landlock").says("no Landlock").ok(), "ran\n");
    assert_eq!(host.read("ran"), None);
}
