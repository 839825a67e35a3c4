//! Linux is the oracle: each script in `tests/cases` must print in a sandbox what it prints natively.
//!
//! A case has a comment that says what must hold, and two shell functions. `before`, which is
//! optional, runs natively and makes the host's files; `run` prints what it observes. Cases named
//! `root-*` need uid 0. `USRUN_CASE=NAME` runs one.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

use crate::harness::{Execute, Host, Output, User};

/// What Linux 5.10 in a default container lacks, and the answers inside the guest.
const OLD_HOST: &str =
    "answers,landlock,sync_wake_up,pidfd_getfd,kcmp,leases,cgroups,reliable_answers,killable_wait";
/// Few cases make enough calls to be patched otherwise.
const PATCH_AT_ONCE: Option<&str> = Some("lazy_patching");

macro_rules! subjects {
    ($($subject:ident),*) => {
        $(mod $subject {
            use super::*;

            #[test]
            fn invoking_user() {
                compare_all(stringify!($subject), User::Invoking, &[], PATCH_AT_ONCE);
            }

            #[test]
            fn locked_down() {
                compare_all(stringify!($subject), User::LockedDown, &[], None);
            }

            #[test]
            fn without_optional_features() {
                compare_all(stringify!($subject), User::LockedDown, &[], Some(OLD_HOST));
            }
        })*

        #[test]
        fn every_case_has_a_subject() {
            let listed = [$(stringify!($subject),)* "root"].map(|subject| cases(subject).len());
            assert_eq!(listed.iter().sum::<usize>(), cases("").len());
        }
    };
}

subjects!(exec, fs, ipc, lock, net, proc, signal, task, tty, unix);

#[test]
fn isolated() {
    for subject in ["exec", "fs", "lock"] {
        compare_all(subject, User::LockedDown, &["--isolate"], PATCH_AT_ONCE);
    }
}

/// Between Linux 5.19 and 6.18, and before 5.19 with patched sites.
#[test]
fn signals_on_other_kernels() {
    for without in ["reliable_answers", "killable_wait,lazy_patching"] {
        compare_all("signal", User::LockedDown, &[], Some(without));
    }
}

/// Names and scripts.
fn cases(subject: &str) -> Vec<(String, String)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("cases");
    let mut cases: Vec<_> = std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .map(|path| (path.file_stem().unwrap().to_str().unwrap().to_owned(), path))
        .filter(|(name, _)| name.starts_with(subject))
        .map(|(name, path)| (name, std::fs::read_to_string(path).unwrap()))
        .collect();
    assert!(!cases.is_empty(), "no case is named {subject}-*");
    cases.sort();
    cases
}

fn chosen(subject: &str) -> impl Iterator<Item = (String, String)> {
    let only = std::env::var("USRUN_CASE").ok();
    cases(subject)
        .into_iter()
        .filter(move |(name, _)| only.as_ref().is_none_or(|only| only == name))
}

/// Calls one of the case's functions with `shell`, which ends in `sh`.
fn call(mut shell: Command, function: &str) -> Output {
    let script = format!("umask 022; before() {{ :; }}; . ./case.sh; {function}");
    shell.args(["-ec", &script]).env("LC_ALL", "C").env("SHELL", "/bin/sh").run()
}

fn prepared(user: User, script: &str) -> Host {
    let host = Host::new(user);
    host.write("case.sh", script);
    call(host.command("sh"), "before").ok();
    host
}

/// What the case prints natively. Linux is asked once for each user.
fn on_linux(user: User, script: &str) -> String {
    type Answers = BTreeMap<(User, String), Arc<OnceLock<String>>>;
    static ANSWERS: Mutex<Answers> = Mutex::new(BTreeMap::new());
    let answer = ANSWERS.lock().unwrap().entry((user, script.into())).or_default().clone();
    answer.get_or_init(|| call(prepared(user, script).command("sh"), "run").ok()).clone()
}

/// Runs the case in a sandbox, which must leave the host as it was.
fn sandboxed(user: User, script: &str, options: &[&str], without: Option<&str>) -> Output {
    let host = prepared(user, script);
    let before = host.snapshot();
    let mut usrun = host.usrun_command(options);
    usrun
        .args(["--quiet", "--discard", "--", "sh"])
        .envs(without.map(|list| ("USRUN_WITHOUT", list)));
    let output = call(usrun, "run");
    host.snapshot().assert_equals(&before);
    output
}

fn difference(name: &str, expected: &str, got: &Output) -> Option<String> {
    assert!(!expected.is_empty(), "{name} observes nothing");
    let Output { code, stdout, stderr } = got;
    (*code != 0 || stdout != expected).then(|| {
        format!("{name}: exit {code}\n--- Linux\n{expected}--- usrun\n{stdout}--- stderr\n{stderr}")
    })
}

fn compare_all(subject: &str, user: User, options: &[&str], without: Option<&str>) {
    let failures: Vec<_> = chosen(subject)
        .filter_map(|(name, script)| {
            let expected = on_linux(user, &script);
            difference(&name, &expected, &sandboxed(user, &script, options, without))
        })
        .collect();
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

scenarios!(root);

/// Only root can ask Linux, so these cases carry its answer in a function `expected`. When root
/// runs the tests, that answer is checked too.
fn root(host: &Host) {
    for (name, script) in chosen("root") {
        let native = prepared(host.user, &script);
        let expected = call(native.command("sh"), "expected").ok();
        if host.is_root() {
            assert_eq!(call(native.command("sh"), "run").ok(), expected, "{name} natively");
        }
        if let Some(failure) =
            difference(&name, &expected, &sandboxed(host.user, &script, &["--root"], None))
        {
            panic!("{failure}");
        }
    }
}
