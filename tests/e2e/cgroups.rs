//! Limits that a delegated cgroup enforces.
//!
//! These make cgroups below the root one, so they belong in the virtual machine:
//! `scripts/test-vm 6.1 --ignored cgroups::`.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use crate::harness::{Execute, Host, Running, eventually};

scenarios!(
    #[ignore = "needs the virtual machine"]
    the_guest_and_its_sentry_run_in_a_cgroup_with_its_limits,
    #[ignore = "needs the virtual machine"]
    the_kernel_kills_at_the_memory_limit,
    #[ignore = "needs the virtual machine"]
    the_next_run_removes_the_cgroup_of_a_killed_one,
    #[ignore = "needs the virtual machine"]
    a_limit_on_usrun_itself_is_never_escaped,
    #[ignore = "needs the virtual machine"]
    only_the_guests_own_cgroups_are_visible,
    #[ignore = "needs the virtual machine"]
    a_systemd_user_session_gives_a_cgroup,
);

const MOUNT: &str = "/sys/fs/cgroup";
/// The cgroup that usrun starts in.
const SCOPE: &str = "scope";

/// A cgroup that is the user's own, as systemd delegates one.
struct Delegated<'a> {
    host: &'a Host,
    folder: PathBuf,
}

impl Delegated<'_> {
    fn to(host: &Host) -> Delegated<'_> {
        let folder = Path::new(MOUNT).join(host.root.file_name().unwrap());
        fs::create_dir_all(folder.join(SCOPE)).expect("this test needs root and cgroup v2");
        fs::write(folder.join("cgroup.subtree_control"), "+memory +cpu +pids").unwrap();
        let user = host.root.metadata().unwrap().uid();
        for name in ["", "cgroup.procs"] {
            chown(folder.join(name), Some(user), None).unwrap();
        }
        host.write("policy.toml", "require.cgroups = true");
        Delegated { host, folder }
    }

    fn sandboxed(&self, limits: &[&str], script: &str) -> Command {
        let options = [&["--policy=policy.toml", "--quiet", "--discard"], limits].concat();
        self.started_in(SCOPE, &self.host.sandboxed_command(&options, script))
    }

    /// Root moves a shell into the cgroup, and the shell becomes the user's command.
    fn started_in(&self, cgroup: &str, command: &Command) -> Command {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-ec", r#"echo $$ >"$0"/cgroup.procs; exec "$@""#]);
        shell.arg(self.folder.join(cgroup)).arg(command.get_program()).args(command.get_args());
        shell.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell.current_dir(&self.host.project);
        shell.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        shell
    }

    /// A sandbox that runs until its input ends, and its command's process id.
    fn start(&self, limits: &[&str]) -> (Running, String) {
        let running = self.sandboxed(limits, "echo $$; cat").stdin(Stdio::piped()).start();
        let pid = running.wait_for("\n").trim().to_owned();
        (running, pid)
    }

    /// The cgroups that usrun has made here.
    fn made(&self) -> Vec<PathBuf> {
        let paths = fs::read_dir(&self.folder).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.is_dir() && !path.ends_with(SCOPE)).collect()
    }
}

impl Drop for Delegated<'_> {
    fn drop(&mut self) {
        let all = self.made().into_iter().chain([self.folder.join(SCOPE), self.folder.clone()]);
        all.for_each(|folder| _ = fs::remove_dir(folder));
    }
}

fn cgroup_of(pid: impl std::fmt::Display) -> PathBuf {
    let membership = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    Path::new(MOUNT).join(membership.trim().strip_prefix("0::/").unwrap())
}

fn read(cgroup: &Path, file: &str) -> String {
    fs::read_to_string(cgroup.join(file)).unwrap().trim().to_owned()
}

fn the_guest_and_its_sentry_run_in_a_cgroup_with_its_limits(host: &Host) {
    let delegated = Delegated::to(host);
    let (mut running, guest) = delegated.start(&["--memory=100M", "--cpus=0.5", "--pids=20"]);
    let cgroup = cgroup_of(guest);
    assert_eq!(delegated.made(), [cgroup.as_path()]);
    let limits = ["memory.max", "memory.swap.max", "cpu.max", "pids.max"];
    assert_eq!(limits.map(|file| read(&cgroup, file)), ["104857600", "0", "50000 100000", "2068"]);
    assert_eq!(cgroup_of(running.sentry()), cgroup);
    assert_eq!(cgroup_of(running.pid()), delegated.folder.join(SCOPE));
    drop(running.take_stdin());
    running.finish().ok();
    assert!(!cgroup.exists());
}

fn the_kernel_kills_at_the_memory_limit(host: &Host) {
    let delegated = Delegated::to(host);
    let fill = |size| format!("dd if=/dev/zero of=/dev/null count=1 bs={size} status=none");
    delegated.sandboxed(&["--memory=50M"], &fill("10M")).run().ok();
    let output = delegated.sandboxed(&["--memory=50M"], &fill("200M")).run();
    output.exits(137).says("memory limit of 50.0 MiB (--memory)");
    // The count includes cgroups below this one that are gone.
    let events = read(&delegated.folder, "memory.events");
    assert!(events.lines().any(|line| line.starts_with("oom_kill ") && line != "oom_kill 0"));
}

fn the_next_run_removes_the_cgroup_of_a_killed_one(host: &Host) {
    let delegated = Delegated::to(host);
    let (mut running, guest) = delegated.start(&["--memory=100M"]);
    let (_input, cgroup) = (running.take_stdin(), cgroup_of(guest));
    running.signal(Signal::SIGKILL);
    running.finish().exits(-9);
    eventually("the guest is gone", || read(&cgroup, "cgroup.events").contains("populated 0"));
    delegated.sandboxed(&["--memory=100M"], "true").run().ok();
    assert_eq!(delegated.made(), [] as [PathBuf; 0]);
}

/// A cgroup beside usrun's own would be free of that one's limit.
fn a_limit_on_usrun_itself_is_never_escaped(host: &Host) {
    let delegated = Delegated::to(host);
    fs::write(delegated.folder.join(SCOPE).join("memory.max"), "1G").unwrap();
    delegated.sandboxed(&["--memory=2G"], "true").run().exits(125).says("none is delegated here");
}

fn only_the_guests_own_cgroups_are_visible(host: &Host) {
    let delegated = Delegated::to(host);
    let script = format!(
        "cd {MOUNT}; own=$(cut -d: -f3 /proc/self/cgroup); cat .$own/memory.max
        test $(find . -mindepth 1 -type d | sort | tail -1) = .$own; find . -type d | wc -l
        test ! -e {}/{SCOPE}",
        delegated.folder.display()
    );
    assert_eq!(delegated.sandboxed(&["--memory=100M"], &script).run().ok(), "104857600\n3\n");
}

/// As over ssh: usrun starts in a cgroup of root's, and the user's systemd runs in another.
fn a_systemd_user_session_gives_a_cgroup(host: &Host) {
    let delegated = Delegated::to(host);
    let user = host.root.metadata().unwrap().uid();
    let manager = delegated.folder.join("manager");
    fs::create_dir(&manager).unwrap();
    for name in ["", "cgroup.procs", "cgroup.subtree_control"] {
        chown(manager.join(name), Some(user), None).unwrap();
    }
    // No cgroup can be made beside usrun's own. With no system manager here, systemd itself still
    // needs the right to move a process across.
    chown(&delegated.folder, Some(0), None).unwrap();
    fs::create_dir_all("/run/systemd/system").unwrap();
    let runtime = host.write(host.root.join("run/empty"), "").with_file_name("");
    let mut systemd = host.command("/lib/systemd/systemd");
    systemd.arg("--user").env("XDG_RUNTIME_DIR", &runtime);
    let systemd = delegated.started_in("manager", &systemd).start();
    eventually("the session's bus is there", || runtime.join("bus").exists());

    let mut usrun = delegated.sandboxed(&["--memory=100M"], "cat /proc/self/cgroup");
    let cgroup = usrun.env("XDG_RUNTIME_DIR", &runtime).run().ok();
    assert!(user == 0 || cgroup.contains("/manager/app.slice/usrun-"), "{cgroup}");
    systemd.signal(Signal::SIGTERM);
    systemd.finish();
}
