//! A cgroup v2 of the sandbox's own, where the host has delegated one to the user.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use nix::unistd::{AccessFlags, access};

use crate::error::{Context, Result};

/// How a user gets a delegated cgroup, as a sentence.
pub const REMEDY: &str = "Start usrun in a systemd user session, or in a cgroup v2 of your own";

const MOUNT: &str = "/sys/fs/cgroup";
const PREFIX: &str = "usrun-";
const CPU_PERIOD_MICROS: f64 = 100_000.0;
/// Room for the sentry's threads, init and the session leaders, which the user's number leaves out.
const OWN_TASKS: u64 = 2048;
/// How long systemd gets to make a scope.
const SCOPE_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) enum Controller {
    Memory(u64),
    Cpu(f64),
    Pids(u32),
}

/// Removed when dropped, which works once its processes are gone.
#[derive(Debug)]
pub(crate) struct Cgroup(PathBuf);

fn read(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join(file)).unwrap_or_default()
}

fn own_cgroup() -> Option<PathBuf> {
    let without = std::env::var("USRUN_WITHOUT").unwrap_or_default();
    if without.split(',').any(|feature| feature == "cgroups") {
        return None;
    }
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    Some(Path::new(MOUNT).join(membership.lines().find_map(|line| line.strip_prefix("0::/"))?))
}

fn is_unlimited(cgroup: &Path) -> bool {
    let is_free = |file| matches!(read(cgroup, file).split_whitespace().next(), None | Some("max"));
    ["memory.max", "memory.high", "cpu.max"].into_iter().all(is_free)
}

/// Where no cgroup is delegated, as in a login over ssh, asks the user's systemd to move this
/// process into a scope of its own, beside which one can be made. It leaves no limit behind.
pub fn enter_user_scope() {
    let Some(own) = own_cgroup().filter(|_| delegated().is_none()) else { return };
    let Some(runtime) = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from) else { return };
    // The user's own slice, and all above it, also holds the new scope.
    let slice = format!("user-{}.slice", nix::unistd::getuid());
    let mut left =
        own.ancestors().take_while(|above| above.starts_with(MOUNT) && !above.ends_with(&slice));
    if !runtime.join("systemd").is_dir() || !left.all(is_unlimited) {
        return;
    }
    let pid = std::process::id().to_string();
    let asked = Command::new("/usr/bin/busctl")
        .args(["--user", &format!("--timeout={}", SCOPE_TIMEOUT.as_secs()), "call"])
        .args(["org.freedesktop.systemd1", "/org/freedesktop/systemd1"])
        .args(["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"])
        .args([&format!("run-usrun-{pid}.scope"), "fail", "3", "PIDs", "au", "1", &pid])
        .args(["Delegate", "b", "true", "CollectMode", "s", "inactive-or-failed", "0"])
        .stdin(Stdio::null())
        .output();
    tracing::debug!(?asked, "asked systemd for a scope");
    // The answer comes before the move.
    let deadline = Instant::now() + SCOPE_TIMEOUT;
    let is_accepted = asked.is_ok_and(|output| output.status.success());
    while is_accepted && own_cgroup().as_ref() == Some(&own) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Where a cgroup can be made, and the controllers that it would have.
///
/// A cgroup with processes in it can have no controlled children, so that is usually beside usrun's
/// own. If usrun's own cgroup limits memory or processor time, a sibling is not used, since it
/// would escape that limit.
pub fn delegated() -> Option<(PathBuf, String)> {
    let own = own_cgroup()?;
    let beside = own.parent().filter(|_| is_unlimited(&own));
    [Some(&*own), beside].into_iter().flatten().find_map(|folder| {
        let is_writable = |path: &Path| access(path, AccessFlags::W_OK).is_ok();
        let controllers = read(folder, "cgroup.subtree_control").trim().to_owned();
        let is_usable = controllers.contains("memory")
            && is_writable(folder)
            && is_writable(&folder.join("cgroup.procs"));
        is_usable.then(|| (folder.to_owned(), controllers))
    })
}

impl Cgroup {
    pub(crate) fn create() -> Option<Cgroup> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let (parent, _) = delegated()?;
        remove_abandoned(&parent);
        let path = parent.join(format!(
            "{PREFIX}{}-{}",
            std::process::id(),
            MADE.fetch_add(1, Ordering::Relaxed)
        ));
        fs::create_dir(&path).ok().map(|()| Cgroup(path))
    }

    /// Whether the kernel took the limit.
    pub(crate) fn limit(&self, controller: Controller) -> bool {
        let set = |file, value: String| fs::write(self.0.join(file), value).is_ok();
        match controller {
            Controller::Memory(bytes) => {
                // Absent on a host without swap.
                set("memory.swap.max", "0".into());
                set("memory.max", bytes.to_string())
            }
            Controller::Cpu(count) => {
                set("cpu.max", format!("{:.0} {CPU_PERIOD_MICROS}", count * CPU_PERIOD_MICROS))
            }
            Controller::Pids(count) => set("pids.max", (u64::from(count) + OWN_TASKS).to_string()),
        }
    }

    /// Moves in the sandbox's first process, before it has started any other, and the sentry, whose
    /// work is the guest's doing. At the memory limit the kernel is to kill a guest, not the sentry.
    pub(crate) fn admit(&self, sentry: u32, init: i32) -> Result<()> {
        let score = PathBuf::from(format!("/proc/{init}/oom_score_adj"));
        let before: i32 =
            fs::read_to_string(&score).at("read", &score)?.trim().parse().unwrap_or(0);
        fs::write(&score, (before + 500).min(1000).to_string()).at("write", &score)?;
        let admit = |pid: String| fs::write(self.0.join("cgroup.procs"), pid);
        admit(init.to_string()).and(admit(sentry.to_string())).at("move the sandbox into", &self.0)
    }

    pub(crate) fn kills(&self) -> u64 {
        let events = read(&self.0, "memory.events");
        events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

/// Removes the cgroups that a killed usrun left. The kernel refuses while one still has a process.
fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let owner = name
            .to_str()
            .and_then(|name| name.strip_prefix(PREFIX)?.split_once('-')?.0.parse::<u32>().ok());
        if owner.is_some_and(|pid| !Path::new(&format!("/proc/{pid}")).exists()) {
            let _ = fs::remove_dir(entry.path());
        }
    }
}
