//! What the host offers, what each lack costs, and how to mend it.

use std::fs;

use nix::sys::statvfs::{FsFlags, statvfs};
use usrun::text::display;
use usrun::{Command, Context, Result, Sandbox, State};

use super::claims::Scratch;
use super::{Finding, Status};

type Verdict = (Status, String);

pub(super) fn findings(scratch: &Scratch) -> Vec<Finding> {
    usrun::host::enter_user_scope();
    let started = start_sandbox(scratch);
    let mut verdicts = vec![
        ("kernel", kernel()),
        ("yama", yama()),
        ("memfd", memfd()),
        ("noexec", state_folder()),
        ("seccomp", outer_filter()),
        ("cgroups", cgroups()),
    ];
    let features = started.iter().flat_map(|_| usrun::host::kernel_features());
    verdicts.extend(features.map(|(name, is_usable)| (name, feature(name, is_usable))));
    verdicts.extend(started.iter().map(|&has_landlock| {
        ("landlock", landlock(usrun::host::landlock_abi().filter(|_| has_landlock)))
    }));
    verdicts.extend(started.iter().map(|_| ("answers", answers(scratch))));
    let started = started.map_or_else(
        |error| (Status::Failed, error.to_string()),
        |_| ok("one starts and runs a program"),
    );
    verdicts.push(("sandbox", started));
    verdicts
        .into_iter()
        .map(|(name, (status, detail))| Finding { section: "host", name, status, detail })
        .collect()
}

fn ok(detail: impl Into<String>) -> Verdict {
    (Status::Ok, detail.into())
}

fn sysctl(path: &str) -> Option<String> {
    fs::read_to_string(format!("/proc/sys/{path}")).ok().map(|value| value.trim().to_owned())
}

/// Runs a program in a sandbox, and returns whether that had Landlock.
fn start_sandbox(scratch: &Scratch) -> Result<bool> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.to("start the event loop")?.block_on(async {
        let command = [scratch.usrun.as_os_str(), "--version".as_ref()];
        let builder =
            Sandbox::builder().state(State::open(&scratch.state)?).working_folder(&scratch.project);
        let sandbox = builder.intended_for(command).start().await?;
        let exit = sandbox.spawn(Command::new(command))?.wait().await;
        let has_landlock = sandbox.has_landlock();
        sandbox.stop().await;
        match exit? {
            exit if exit.is_success() => Ok(has_landlock),
            exit => Err(usrun::Error::Sandbox(format!("a program in it ended with {exit:?}"))),
        }
    })
}

fn answers(scratch: &Scratch) -> Verdict {
    match scratch.probe("ask", &scratch.project.clone().into(), true).status() {
        Ok(status) if status.success() => {
            ok("on: programs answer most questions about files themselves")
        }
        _ => (
            Status::Missing,
            "off: every stat is a trip to the sentry; see USRUN_WITHOUT and ulimit -f".to_owned(),
        ),
    }
}

/// The version decides nothing, since distributions add features to old kernels.
fn kernel() -> Verdict {
    let release = sysctl("kernel/osrelease").unwrap_or_default();
    ok(format!("Linux {release} on {}", std::env::consts::ARCH))
}

fn feature(name: &str, is_usable: bool) -> Verdict {
    let (with, without) = match name {
        "killable_wait" => (
            "a signal waits until a served call is done",
            "opening and changing files is slower, and no less safe; Linux 5.19 has it",
        ),
        "sync_wake_up" => (
            "a call and its answer share a processor",
            "served calls are several times slower; Linux 6.6 has it",
        ),
        "pidfd_getfd" => (
            "the sentry can borrow a guest's socket",
            "accepting and receiving are slower; Docker's default profile refuses it",
        ),
        _ => (
            "the sentry can compare descriptors",
            "calls on open folders are slower; Docker's default profile refuses it",
        ),
    };
    if is_usable { ok(with) } else { (Status::Missing, without.into()) }
}

fn yama() -> Verdict {
    match sysctl("kernel/yama/ptrace_scope").as_deref() {
        None => ok("not in this kernel"),
        Some(scope @ ("0" | "1")) => ok(format!("ptrace_scope is {scope}")),
        Some(scope) => (
            Status::Failed,
            format!(
                "ptrace_scope is {scope}, which forbids ptrace; set kernel.yama.ptrace_scope to 1"
            ),
        ),
    }
}

fn memfd() -> Verdict {
    match sysctl("vm/memfd_noexec").as_deref() {
        Some("2") => {
            (Status::Failed, "memory files cannot be executed; set vm.memfd_noexec to 1".into())
        }
        _ => ok("memory files can be executed"),
    }
}

fn state_folder() -> Verdict {
    let state = match State::from_env() {
        Ok(state) => state,
        Err(error) => return (Status::Failed, error.to_string()),
    };
    let folder = display(state.path());
    match statvfs(state.path()).is_ok_and(|found| found.flags().contains(FsFlags::ST_NOEXEC)) {
        true => (
            Status::Missing,
            format!(
                "{folder} is on a noexec mount, so programs that the guest builds cannot run; set USRUN_HOME to another"
            ),
        ),
        false => ok(format!("programs in {folder} can run")),
    }
}

/// An outer filter with a listener cannot be detected here. It makes the `sandbox` check fail.
fn outer_filter() -> Verdict {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    match status.lines().any(|line| line == "Seccomp:\t2") {
        true => ok(
            "under an outer filter, as in a container; one with a listener fails the sandbox line",
        ),
        false => ok("no outer filter or listener"),
    }
}

fn cgroups() -> Verdict {
    match usrun::host::delegated_cgroup() {
        Some((folder, controllers)) => {
            ok(format!("{} is delegated ({controllers})", display(folder)))
        }
        None => (
            Status::Missing,
            format!(
                "none is delegated, so --memory and --cpus are sampled and can overshoot. {}",
                usrun::host::CGROUP_REMEDY
            ),
        ),
    }
}

fn landlock(abi: Option<u32>) -> Verdict {
    /// What it restricts beside opening and making files: the ABI and the Linux that first did.
    const ADDED: [(u32, &str, &str); 4] = [
        (3, "6.2", "truncating files"),
        (4, "6.7", "TCP ports"),
        (5, "6.10", "requests to devices"),
        (6, "6.12", "signals and abstract sockets"),
    ];
    let Some(abi) = abi else {
        let detail = "the syscall filter is the only layer: a guest that took over the sentry could read and \
             change all your files. It needs Linux 5.13, with landlock in the lsm= parameter";
        return (Status::Missing, detail.into());
    };
    let lacking = ADDED.iter().filter(|(since, ..)| abi < *since);
    let lacking: Vec<_> =
        lacking.map(|(_, linux, what)| format!("{what} (Linux {linux})")).collect();
    if lacking.is_empty() {
        return ok(format!(
            "ABI {abi} keeps the sentry and the guest from other files, TCP ports, signals and abstract sockets"
        ));
    }
    (
        Status::Missing,
        format!(
            "ABI {abi} keeps the sentry and the guest from opening other files, but does not cover {}",
            lacking.join(", ")
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn landlock_is_credited_only_with_what_its_version_does() {
        let lacks = |abi, what| {
            landlock(Some(abi))
                .1
                .split_once("does not cover")
                .is_some_and(|(_, rest)| rest.contains(what))
        };
        assert!(lacks(2, "truncating") && lacks(2, "TCP") && lacks(2, "signals"));
        assert!(!lacks(4, "TCP") && lacks(4, "signals") && !lacks(6, "signals"));
        assert!(
            matches!(landlock(Some(5)).0, Status::Missing)
                && matches!(landlock(Some(6)).0, Status::Ok)
        );
    }
}
