//! Patches a process's hot syscall sites, once it has made enough trips to pay for that.
//!
//! Only private mappings of files are patched, and only while all their threads are stopped. The
//! sites of each file are remembered, so that one stop patches all that the process is likely to use.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use syscalls::Sysno::{self, *};

use super::publisher::Publisher;
use super::shortcut::StubSymbols;
use super::table::Opening;
use super::users::Answers;
use crate::abi::numbers::{low_i32, to_usize};
use crate::abi::{Address, Syscall};
use crate::arch::{self, BYTES_AFTER_SITE, BYTES_BEFORE_SITE, Patch, TRAMPOLINE_SIZE};
use crate::host::ptrace::Stopped;
use crate::task::{Mapping, Platform, Process, Task, mappings};

/// The calls that the shortcut may answer, but for opens.
const QUESTIONS: &[Sysno] =
    &[arch::FSTATAT, fstat, statx, readlinkat, faccessat, faccessat2, getdents64];
/// Patching costs about as much as so many trips.
const TRIPS_BEFORE_PATCHING: u32 = 24;
/// The most sites of one process, or of one file, that are kept in mind.
const MAX_SITES: usize = 64;
const MAX_FILES: usize = 1024;

pub struct Patcher {
    answers: &'static Answers,
    platform: &'static Platform,
    stub: StubSymbols,
    trips_before_patching: u32,
    files: Mutex<KnownFiles>,
}

/// The offsets of the sites in each file, by device and inode. They are one user's word, and are
/// forgotten when the table closes.
#[derive(Default)]
struct KnownFiles {
    opening: Option<Opening>,
    sites: FxHashMap<(u64, u64), Vec<u64>>,
}

/// A process's sites.
#[derive(Clone, Default)]
struct Sites {
    /// Those that have been patched, or cannot be.
    tried: Vec<u64>,
    /// The others that have made trips, and how many in all.
    hot: Vec<u64>,
    trips: u32,
    /// Attempts in a row that came to nothing. Each doubles the wait.
    failures: u32,
    /// How many trampolines each area holds.
    trampolines: [usize; 2],
    /// Its memory is another process's, as after `vfork`.
    is_borrowed: bool,
}

fn sites_of(process: &Process) -> MutexGuard<'_, Sites> {
    process.locals.get::<Mutex<Sites>>().lock()
}

/// A site, and the addresses of the mapping that holds it.
type Candidate = (u64, Range<u64>);

impl Patcher {
    pub fn new(
        answers: &'static Answers,
        platform: &'static Platform,
        stub: StubSymbols,
        is_lazy: bool,
    ) -> Self {
        let trips_before_patching = if is_lazy { TRIPS_BEFORE_PATCHING } else { 1 };
        Self { answers, platform, stub, trips_before_patching, files: Mutex::default() }
    }

    /// Leave to publish, if the task's process looks in the table.
    pub fn publisher_for(&self, task: &Task) -> Option<Publisher> {
        let is_patched = sites_of(&task.process).trampolines != [0; 2];
        is_patched.then(|| self.answers.open())?
    }

    /// A new process has its parent's patches.
    pub fn inherit(&self, parent: &Process, child: &Process) {
        let Sites { tried, trampolines, .. } = sites_of(parent).clone();
        let is_borrowed = parent.address_space() == child.address_space();
        *sites_of(child) = Sites { tried, trampolines, is_borrowed, ..Sites::default() };
    }

    pub fn executed(&self, process: &Process) {
        *sites_of(process) = Sites::default();
    }

    /// The task has made a trip for `call`, from `site`. `is_missing` says that it gets ENOENT.
    pub fn note_trip(&'static self, task: &Arc<Task>, call: Syscall, site: u64, is_missing: bool) {
        let is_question = call.is_among(QUESTIONS)
            || call.is_among(arch::LEGACY_QUESTIONS)
            || call.is(fcntl) && low_i32(call.args[1]) == libc::F_GETFL;
        if !(is_question || is_missing && call.is_among(arch::OPENS)) || !self.answers.is_possible()
        {
            return;
        }
        let mut sites = sites_of(&task.process);
        if sites.is_borrowed || sites.tried.len() >= MAX_SITES || sites.tried.contains(&site) {
            return;
        } else if sites.hot.len() < MAX_SITES && !sites.hot.contains(&site) {
            sites.hot.push(site);
        }
        sites.trips += 1;
        if sites.trips < self.trips_before_patching << sites.failures.min(20) {
            return;
        }
        (sites.trips, sites.failures) = (0, sites.failures + 1);
        let hot = sites.hot.clone();
        drop(sites);
        self.patch(task, hot);
    }

    fn patch(&'static self, task: &Arc<Task>, hot: Vec<u64>) -> Option<()> {
        let opening = self.answers.open()?.opening;
        let (address_space, image) = (task.process.address_space(), task.process.image());
        let (shortcut, mut areas) = self.stub.locate(&image)?;
        let maps = task.read_proc("maps").ok()?;
        let code: Vec<_> = mappings(&maps).filter(|mapping| mapping.rights == "r-xp").collect();
        if !code.iter().any(|it| it.inode == 0 && (it.start..it.end) == areas[1]) {
            areas[1] = 0..0;
        }
        let candidates = self.candidates(opening, &code, &hot);
        let patch = move |task: &Task, stopped: &Stopped| {
            let mut sites = sites_of(&task.process);
            for candidate in candidates {
                if !sites.tried.contains(&candidate.0) {
                    sites.tried.push(candidate.0);
                    apply(
                        task,
                        stopped,
                        &candidate,
                        shortcut.enter,
                        &areas,
                        &mut sites.trampolines,
                    );
                }
            }
            let Sites { tried, hot: waiting, failures, .. } = &mut *sites;
            let elsewhere: Vec<_> = hot.into_iter().filter(|site| !tried.contains(site)).collect();
            tried.extend(elsewhere);
            waiting.retain(|site| !tried.contains(site));
            *failures = 0;
        };
        self.platform.tracer.while_stopped(task, address_space, Box::new(patch));
        Some(())
    }

    /// Remembers the `hot` sites that lie in files, and returns all that the mapped files have.
    fn candidates(&self, opening: Opening, code: &[Mapping], hot: &[u64]) -> Vec<Candidate> {
        let mut files = self.files.lock();
        if files.opening.replace(opening) != Some(opening) || files.sites.len() >= MAX_FILES {
            files.sites.clear();
        }
        let mut candidates = Vec::new();
        // A memory file is the stub, or a compiler's that may move its code.
        for mapping in code.iter().filter(|it| it.inode != 0 && !it.name.starts_with(b"/memfd:")) {
            let (range, file) = (mapping.start..mapping.end, (mapping.device, mapping.inode));
            let bias = mapping.start.wrapping_sub(mapping.offset);
            for offset in hot.iter().filter(|it| range.contains(it)).map(|it| it.wrapping_sub(bias))
            {
                let known = files.sites.entry(file).or_default();
                known.retain(|&other| other != offset);
                known.insert(0, offset);
                known.truncate(MAX_SITES);
            }
            let known = files.sites.get(&file).into_iter().flatten();
            let sites = known.map(|offset| offset.wrapping_add(bias));
            candidates.extend(sites.filter(|it| range.contains(it)).map(|it| (it, range.clone())));
        }
        candidates
    }
}

/// Goes by the code that is there now, whatever was known of the site.
fn apply(
    task: &Task,
    stopped: &Stopped,
    (site, mapping): &Candidate,
    enter: u64,
    areas: &[Range<u64>; 2],
    used: &mut [usize; 2],
) -> Option<()> {
    let start = site.saturating_sub(BYTES_BEFORE_SITE).max(mapping.start);
    let length = to_usize((site + BYTES_AFTER_SITE).min(mapping.end) - start);
    let code = task.memory().read_bytes(Address(start), length).ok()?;
    let (Patch(writes), used) = areas.iter().zip(used).find_map(|(area, used)| {
        let trampoline = Some(area.start + (*used * TRAMPOLINE_SIZE) as u64);
        let trampoline = trampoline.filter(|it| area.contains(it))?;
        Some((Patch::plan(&code, start, *site, trampoline, enter)?, used))
    })?;
    *used += 1;
    writes.iter().try_for_each(|(address, bytes)| stopped.write_code(*address, bytes)).ok()
}
