//! Reads the descriptor tables of the guest's processes.
//!
//! A thread that runs can move a descriptor past a reading. So a reading counts only if the kernel
//! says that no thread of the process has run meanwhile, and those that have are held for the next.
//! Threads that sleep are never disturbed.

use std::sync::Arc;
use std::time::Duration;

use nix::Result;
use nix::unistd::Pid;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::{FxHashMap, FxHashSet};
use vfs::Stat;

use crate::abi::Fd;
use crate::host::is_shortage;
use crate::task::{Fields, Platform, Task, Tasks};

/// How long a thread gets to stop before it is looked at again.
const STOP_DELAY: Duration = Duration::from_micros(50);

pub type Threads = Vec<Arc<Task>>;

pub struct Scanner {
    tasks: &'static Tasks,
    platform: &'static Platform,
    one_at_a_time: Mutex<()>,
}

/// A finished scan. The threads that it held stay stopped until it is dropped.
pub struct Scan<'a> {
    scanner: &'a Scanner,
    seen: FxHashSet<Pid>,
    held: FxHashSet<Pid>,
    _turn: MutexGuard<'a, ()>,
}

impl Scanner {
    pub fn new(tasks: &'static Tasks, platform: &'static Platform) -> Self {
        Self { tasks, platform, one_at_a_time: Mutex::new(()) }
    }

    /// Visits each process with its descriptors. It misses no file that the guest had open before
    /// and still has, unless that is in a socket. It fails if the sentry is out of something.
    pub fn scan(&self, mut visit: impl FnMut(&Threads, &[(Fd, Stat)])) -> Result<Scan<'_>> {
        let _turn = self.one_at_a_time.lock();
        let (seen, held) = Default::default();
        let mut scan = Scan { scanner: self, seen, held, _turn };
        // A process may have forked, and closed what its child now has, before it was read.
        while let Some(processes) = scan.newcomers() {
            for threads in processes {
                let (threads, descriptors) = scan.read_at_rest(threads)?;
                visit(&threads, &descriptors);
            }
        }
        Ok(scan)
    }
}

impl Scanner {
    /// Returns once no thread runs. None does until the result is dropped.
    pub fn hold_all(&self) -> Scan<'_> {
        let _turn = self.one_at_a_time.lock();
        let (seen, held) = Default::default();
        let mut scan = Scan { scanner: self, seen, held, _turn };
        loop {
            let mut tasks = self.tasks.all();
            tasks.retain(|task| scan.held.insert(task.tid));
            if tasks.is_empty() {
                return scan;
            }
            self.platform.tracer.hold(tasks.iter().map(|task| task.tid).collect());
            // The tracer takes requests in order.
            self.platform.tracer.interrupt(Vec::new());
            tasks.iter().for_each(|task| scan.await_rest(task));
        }
    }
}

impl Scan<'_> {
    /// The processes that this scan has not met yet, if there are any.
    pub fn newcomers(&mut self) -> Option<Vec<Threads>> {
        let mut new = by_process(self.scanner.tasks);
        new.retain(|pid, _| self.seen.insert(*pid));
        (!new.is_empty()).then(|| new.into_values().collect())
    }

    fn read_at_rest(&mut self, mut threads: Threads) -> Result<(Threads, Vec<(Fd, Stat)>)> {
        let Some(pid) = threads.first().map(|task| task.process.pid) else {
            return Ok(Default::default());
        };
        let all_switches = |threads: &Threads| threads.iter().map(|task| switches(task)).collect();
        loop {
            let before: Result<Vec<_>> = all_switches(&threads);
            let before = before?;
            // A thread that was made since the list was taken shows only in a new one.
            let listed = self.scanner.tasks.threads_of(pid);
            let is_whole = listed.iter().map(Arc::as_ptr).collect::<FxHashSet<_>>()
                == threads.iter().map(Arc::as_ptr).collect();
            let mut after = before.clone();
            if is_whole && before.iter().all(Option::is_some) {
                let descriptors = descriptors_of(&threads)?;
                after = all_switches(&threads)?;
                if after == before {
                    return Ok((threads, descriptors));
                }
            }
            let has_run =
                |index: &usize| after[*index].is_none() || after[*index] != before[*index];
            let running: Vec<_> =
                (0..threads.len()).filter(has_run).map(|index| threads[index].tid).collect();
            self.held.extend(&running);
            self.scanner.platform.tracer.hold(running);
            std::thread::sleep(STOP_DELAY);
            threads = self.scanner.tasks.threads_of(pid);
        }
    }

    /// Returns once a thread that was interrupted has ended the call that it was making.
    pub fn await_rest(&self, task: &Task) {
        while switches(task) == Ok(None) {
            std::thread::sleep(STOP_DELAY);
        }
    }
}

impl Drop for Scan<'_> {
    fn drop(&mut self) {
        if !self.held.is_empty() {
            self.scanner.platform.tracer.release(self.held.drain().collect());
        }
    }
}

/// How often a thread has left the processor. `None` while it runs, or is making a task.
fn switches(task: &Task) -> Result<Option<u64>> {
    const GONE: u64 = u64::MAX;
    let Some(status) = unless_gone(task.read_proc("status"))?.map(Fields) else {
        return Ok(Some(GONE));
    };
    let count = |name| status.number(name, 10).unwrap_or(0);
    Ok(match status.all("State").next().and_then(|state| state.chars().next()) {
        Some('Z' | 'X') | None => Some(GONE),
        Some('R') => None,
        _ if task.is_forking() => None,
        _ => Some(count("voluntary_ctxt_switches") + count("nonvoluntary_ctxt_switches")),
    })
}

fn by_process(tasks: &Tasks) -> FxHashMap<Pid, Threads> {
    let mut processes = FxHashMap::<Pid, Threads>::default();
    for task in tasks.all() {
        processes.entry(task.process.pid).or_default().push(task);
    }
    processes
}

/// The descriptors of one task, with the kernel's status of each.
pub fn read_table(task: &Task) -> Result<Vec<(Fd, Stat)>> {
    let mut found = Vec::new();
    for fd in unless_gone(task.descriptors())?.unwrap_or_default() {
        found.extend(unless_gone(task.stat_descriptor(fd))?.map(|real| (fd, real)));
    }
    Ok(found)
}

/// Reads each of the threads' tables once. A thread that has exited shows nothing of its table.
fn for_each_table(
    threads: &Threads,
    mut visit: impl FnMut(&Arc<Task>, Vec<(Fd, Stat)>),
) -> Result<()> {
    let mut read = FxHashSet::default();
    for task in threads {
        if !read.contains(&task.descriptor_table) {
            let table = read_table(task)?;
            read.extend((!table.is_empty()).then_some(task.descriptor_table));
            visit(task, table);
        }
    }
    Ok(())
}

fn descriptors_of(threads: &Threads) -> Result<Vec<(Fd, Stat)>> {
    let mut all = Vec::new();
    for_each_table(threads, |_, table| all.extend(table)).map(|()| all)
}

/// Visits every descriptor without holding any thread, and so may miss one that moves.
pub fn survey(tasks: &Tasks, mut visit: impl FnMut(&Arc<Task>, Fd, &Stat)) -> Result<()> {
    by_process(tasks).values().try_for_each(|threads| {
        for_each_table(threads, |task, table| {
            table.iter().for_each(|(fd, real)| visit(task, *fd, real))
        })
    })
}

fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(errno) if is_shortage(errno) => Err(errno),
        other => Ok(other.ok()),
    }
}
