//! The limit on resident memory. Reserved address space is free, so Go and the JVM start, and so
//! are mapped files, which the kernel can drop.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::fd::{self, Files};
use crate::host::send_signal;
use crate::task::{Fields, Task, Tasks};

/// Where to read a process's memory, and the fields for its private and its shared part.
struct Source(&'static str, &'static [&'static str], &'static str);

/// Quick, but counts in full for each process what a fork left shared.
const ROUGH: Source = Source("status", &["RssAnon", "VmSwap", "VmPTE"], "RssShmem");
const EXACT: Source = Source("smaps_rollup", &["Pss_Anon", "SwapPss"], "Pss_Shmem");

struct Usage {
    task: Arc<Task>,
    private: u64,
    shared: u64,
}

/// One for each address space, which threads and a vfork share.
fn measure(tasks: &Tasks, Source(file, private, shared): &Source) -> Vec<Usage> {
    let mut measured = FxHashSet::default();
    let read = |task: Arc<Task>| {
        let space = Some(task.process.address_space()).filter(|space| !measured.contains(space))?;
        let fields = Fields(task.read_proc(file).ok()?);
        let bytes =
            |name| Some(fields.all(name).next()?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10);
        // A thread that has exited has no figures, and another may.
        let usage = Usage {
            shared: bytes(shared)?,
            private: private.iter().filter_map(|name| bytes(name)).sum(),
            task,
        };
        measured.insert(space);
        Some(usage)
    };
    tasks
        .all()
        .into_iter()
        .filter(|task| !task.process.role.is_internal())
        .filter_map(read)
        .collect()
}

/// The process to kill, if the sandbox is over its limit: the largest, as Linux would choose.
pub fn victim(tasks: &Tasks, files: &Files, in_segments: u64, limit: u64) -> Option<Arc<Task>> {
    let mut memory_files = FxHashMap::default();
    _ = fd::scan(tasks, |task, _, real| {
        if files.is_memory_file(real) {
            memory_files.insert(real.ino, (task.process.pid, real.blocks * 512));
        }
    });
    let in_files = memory_files.values().map(|(_, bytes)| bytes).sum::<u64>() + in_segments;
    // A memory file that is mapped shows in both figures.
    let is_over = |all: &[Usage]| {
        let (private, shared) =
            all.iter().fold((0, 0), |sum, one| (sum.0 + one.private, sum.1 + one.shared));
        private + in_files.max(shared) > limit
    };
    let rough = Some(measure(tasks, &ROUGH)).filter(|all| is_over(all))?;
    let weight = |usage: &Usage| {
        let held = memory_files.values().filter(|(pid, _)| *pid == usage.task.process.pid);
        usage.private + usage.shared + held.map(|(_, bytes)| bytes).sum::<u64>()
    };
    let largest = rough.iter().max_by_key(|usage| weight(usage))?;
    // Measuring exactly takes time in which a runaway process grows.
    (largest.private > limit || is_over(&measure(tasks, &EXACT))).then(|| largest.task.clone())
}

/// Its memory is free once it is gone, and no second process should die for it before.
pub fn kill_and_await(task: &Task) {
    while task.while_alive(|tid| send_signal(tid, libc::SIGKILL)).is_ok() {
        std::thread::sleep(Duration::from_millis(1));
    }
}
