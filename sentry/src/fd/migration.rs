//! Moves one process's descriptors and mappings of a host file to the file's copy in the overlay.
//!
//! Descriptors that shared an offset must go on sharing one. The kernel shows which do: the first
//! holder of an open file seeks it to a mark, and all that then show the mark get one substitute.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::{Arc, Weak};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{OFlag, readlink};
use nix::sys::statfs::{FUSE_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, fstatfs};
use nix::sys::uio::pread;
use nix::unistd::{Whence, lseek};
use parking_lot::Mutex;
use syscalls::Sysno;
use vfs::{FileId, Node, Opened};
use zerocopy::IntoBytes;

use super::descriptor::OpenFile;
use super::files::Files;
use super::limit::Lifted;
use super::table::Reservation;
use super::{scan, tags};
use crate::abi::Fd;
use crate::abi::numbers::{register, to_usize};
use crate::host::{self, id_of, open_host_file, rights, send_signal, stat_file};
use crate::task::{InjectedCall, Mapping, Outcome, PendingCall, Task, mappings};

/// How far past the file's end the marks start: where no reader is, and any filesystem can seek.
const MARKS_PAST_END: u64 = 0x5ead_0001;
/// Each takes two of the 65,530 mappings that a process may have.
const MAX_STRETCHES: usize = 32_765;

/// The host's file that a node was copied from.
pub struct HostFile {
    pub id: FileId,
    /// How `maps` names it. On btrfs and overlayfs, the numbers there are not those of `stat`.
    path: Option<Vec<u8>>,
    size: u64,
    pub may_be_open: bool,
    pub may_be_mapped: bool,
}

impl HostFile {
    pub fn of(files: &Files, node: &Node) -> Option<Self> {
        let id = node.host_file()?;
        let is_same = |probe: &OwnedFd| stat_file(probe).is_ok_and(|real| id_of(&real) == id);
        let probe = files.vfs.open_former_origin(node).ok().filter(is_same);
        let may_be_open = files.table.get(id).is_some();
        let mut old = Self { id, path: None, size: 0, may_be_open, may_be_mapped: true };
        let Some(probe) = probe else { return Some(old) };
        if files.may_lease && host::is_only_open_file(probe.as_fd()) {
            // These map another file than the one that was opened.
            let stacked = [OVERLAYFS_SUPER_MAGIC, FUSE_SUPER_MAGIC];
            old.may_be_open = false;
            old.may_be_mapped =
                fstatfs(&probe).is_ok_and(|fs| stacked.contains(&fs.filesystem_type()));
        }
        if old.may_be_mapped {
            let link = format!("/proc/self/fd/{}", probe.as_raw_fd());
            old.path = readlink(&*link).ok().map(OsStringExt::into_vec);
            old.size = stat_file(&probe).map_or(0, |real| real.size);
        }
        Some(old)
    }

    fn is(&self, mapping: &Mapping) -> bool {
        (mapping.device, mapping.inode) == (self.id.dev, self.id.ino)
            || self.path.as_deref() == Some(mapping.name)
    }

    pub fn is_mapped_by(&self, task: &Task) -> bool {
        task.read_proc("maps").is_ok_and(|maps| mappings(&maps).any(|mapping| self.is(&mapping)))
    }

    /// The `mmap` arguments, less the descriptor, for each mapping that is to show the copy.
    /// `unwritten` gives the stretches of a private one that have no page of its own.
    fn mappings_to_move(
        &self,
        smaps: &[u8],
        unwritten: impl Fn(Range<u64>) -> Result<Vec<Range<u64>>>,
    ) -> Result<Vec<[u64; 6]>> {
        let mut found: Vec<(Mapping, bool)> = Vec::new();
        let mut is_in_file = false;
        for line in smaps.split(|&byte| byte == b'\n') {
            if let Some(mapping) = Mapping::parse(line) {
                is_in_file = self.is(&mapping);
                found.extend(is_in_file.then_some((mapping, false)));
            } else if is_in_file
                && let Some((_, has_own_pages)) = found.last_mut()
                && (line.starts_with(b"Anonymous:") || line.starts_with(b"Swap:"))
            {
                *has_own_pages |= !line.ends_with(b" 0 kB");
            }
        }
        let mut arguments = Vec::new();
        for (mapping, has_own_pages) in found {
            let rights = [('r', libc::PROT_READ), ('w', libc::PROT_WRITE), ('x', libc::PROT_EXEC)];
            let granted = rights.iter().filter(|(letter, _)| mapping.rights.contains(*letter));
            let protection = register(granted.map(|(_, bit)| bit).sum());
            let is_shared = mapping.rights.ends_with('s');
            let sharing = if is_shared { libc::MAP_SHARED } else { libc::MAP_PRIVATE };
            let flags = register(sharing | libc::MAP_FIXED);
            let whole = mapping.start..mapping.end;
            let stretches = if has_own_pages { unwritten(whole)? } else { vec![whole] };
            arguments.extend(stretches.into_iter().map(|Range { start, end }| {
                [start, end - start, protection, flags, 0, mapping.offset + (start - mapping.start)]
            }));
        }
        Ok(arguments)
    }
}

/// The stretches of `range` in which the task has written no page.
fn unwritten(task: &Task, range: Range<u64>) -> Result<Vec<Range<u64>>> {
    let size = host::page_size();
    let [present, swapped, of_file] = [63, 62, 61].map(|bit| 1 << bit);
    let open = |tid| open_host_file(&*format!("/proc/{tid}/pagemap"), OFlag::O_RDONLY);
    let pagemap = task.while_alive(open)?;
    let (mut stretches, mut entries) = (Vec::<Range<u64>>::new(), [0u64; 512]);
    for first in range.clone().step_by(entries.len() * to_usize(size)) {
        pread(&pagemap, entries.as_mut_bytes(), (first / size * 8).cast_signed())?;
        for (page, entry) in (first..range.end).step_by(to_usize(size)).zip(entries) {
            let is_full = stretches.len() == MAX_STRETCHES;
            match stretches.last_mut() {
                _ if entry & (present | swapped) != 0 && entry & of_file == 0 => {}
                Some(last) if last.end == page => last.end += size,
                _ if is_full => return Err(Errno::ENOMEM),
                _ => stretches.push(page..page + size),
            }
        }
    }
    Ok(stretches)
}

/// Gives the task a descriptor, beyond its own limit if need be.
fn beyond_limit<T>(task: &Arc<Task>, add: impl Fn() -> Result<T>) -> Result<T> {
    add().or_else(|_| Lifted::new(task).and_then(|_lifted| add()))
}

pub struct Migration {
    node: Node,
    old: HostFile,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The new open files. Each one's mark is its place here.
    substitutes: Vec<(OwnedFd, Reservation)>,
    /// The task that is setting the last one's mark, and through which descriptor.
    marker: Option<(Weak<Task>, Fd)>,
}

pub enum Step {
    /// The task runs this, and then takes another step.
    Run(InjectedCall),
    /// Another process is setting a mark.
    Wait,
    Done,
}

impl Migration {
    pub fn new(node: Node, old: HostFile) -> Self {
        Self { node, old, state: Mutex::default() }
    }

    /// No process takes a step until the result is dropped.
    pub fn hold_back(&self) -> impl Sized {
        self.state.lock()
    }

    /// Whether anything may still have the host's file open.
    pub fn is_needed(&self, files: &Files) -> bool {
        HostFile::of(files, &self.node).is_some_and(|old| old.may_be_open)
    }

    pub fn step(&self, files: &Files, call: &PendingCall) -> Result<Step> {
        (call.worker.before_slow_work)();
        let mut state = self.state.lock();
        let is_caller = |marker: &Weak<Task>| marker.as_ptr() == Arc::as_ptr(call.task);
        let marked = state.marker.take_if(|(marker, _)| is_caller(marker)).map(|(_, fd)| fd);
        let first_mark = self.old.size + MARKS_PAST_END;
        let table = scan::read_table(call.task)?;
        for &(fd, _) in table.iter().filter(|(_, real)| id_of(real) == self.old.id) {
            let Ok(info) = call.task.descriptor_info(fd) else { continue };
            let (flags, position) = (info.open_flags(), info.number("pos", 10).unwrap_or(0));
            // One that can write is the user's own redirection, and stays the host's.
            if rights(flags).1 {
                continue;
            }
            let by_mark = usize::try_from(position.wrapping_sub(first_mark)).ok();
            let known = by_mark.and_then(|index| state.substitutes.get(index));
            if let Some((file, _)) =
                known.or(state.substitutes.last().filter(|_| marked == Some(fd)))
            {
                let set =
                    || call.set_descriptor(fd, file.as_fd(), flags.contains(OFlag::O_CLOEXEC));
                beyond_limit(call.task, set)?;
                continue;
            }
            let marker = state.marker.as_ref().and_then(|(marker, _)| marker.upgrade());
            if marker.is_some_and(|marker| marker.is_alive()) {
                return Ok(Step::Wait);
            }
            let (file, reserved) = self.open_copy(files, flags)?;
            lseek(&file, position.cast_signed(), Whence::SeekSet)?;
            let mark = first_mark + state.substitutes.len() as u64;
            state.substitutes.push((file, reserved));
            state.marker = Some((Arc::downgrade(call.task), fd));
            let args = [register(fd.0), mark, register(libc::SEEK_SET)];
            return Ok(Step::Run(
                InjectedCall::new(Sysno::lseek, args).then(|_, _| Outcome::Again),
            ));
        }
        drop(state);
        self.move_mappings(files, call)
    }

    fn move_mappings(&self, files: &Files, call: &PendingCall) -> Result<Step> {
        if !self.old.is_mapped_by(call.task) {
            return Ok(Step::Done);
        }
        let unwritten = |range| unwritten(call.task, range);
        let mappings = self.old.mappings_to_move(&call.task.read_proc("smaps")?, unwritten)?;
        if mappings.is_empty() {
            return Ok(Step::Done);
        }
        let (file, _reserved) = self.open_copy(files, OFlag::O_RDONLY)?;
        let add = || call.add_descriptor(&file, true);
        Ok(Step::Run(map_again(beyond_limit(call.task, add)?, mappings)))
    }

    fn open_copy(&self, files: &Files, flags: OFlag) -> Result<(OwnedFd, Reservation)> {
        let Opened::File { fd: file, id, .. } = files.vfs.open_content(&self.node, flags)? else {
            return Err(Errno::EBADF);
        };
        _ = tags::mark(&file, flags);
        Ok((file, files.register(id, OpenFile::File(self.node.clone()))))
    }
}

/// Kills a process that would go on with data that is no longer the file's.
pub fn give_up(task: &Task, errno: Errno) {
    tracing::warn!(%errno, pid = %task.tid, "killed a process that could not follow a file into the overlay");
    _ = task.while_alive(|tid| send_signal(tid, libc::SIGKILL));
}

/// Maps `fd` over each of the mappings, and closes it.
fn map_again(fd: Fd, mut mappings: Vec<[u64; 6]>) -> InjectedCall {
    let Some(mut args) = mappings.pop() else {
        return InjectedCall::new(Sysno::close, [register(fd.0)]).then(|_, _| Outcome::Again);
    };
    args[4] = register(fd.0);
    InjectedCall::new(Sysno::mmap, args).then(move |task, mapped| {
        if let Err(errno) = mapped {
            give_up(task, errno);
        }
        Outcome::Inject(map_again(fd, mappings))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moved(mappings: &[(&str, u32)]) -> Vec<u64> {
        let id = FileId { dev: libc::makedev(8, 1), ino: 7 };
        let old = HostFile { id, path: None, size: 0, may_be_open: true, may_be_mapped: true };
        let entry = |(start, (rights, own)): (u64, &(&str, u32))| {
            format!("{start:x}000-ff000 {rights} 00000000 08:01 7    /f\nAnonymous:   {own} kB\n")
        };
        let other = "f0000-f1000 rw-p 00000000 08:01 8    /g\nAnonymous:   4 kB\n";
        let smaps: String = (1..).zip(mappings).map(entry).chain([other.into()]).collect();
        let last_page = |whole: Range<u64>| Ok(Vec::from_iter(Some(whole.end - 4096..whole.end)));
        let moved = old.mappings_to_move(smaps.as_bytes(), last_page).unwrap();
        moved.iter().map(|args| args[0] >> 12).collect()
    }

    #[test]
    fn a_private_mapping_moves_where_it_is_unwritten() {
        assert_eq!(moved(&[("r--s", 0), ("rw-p", 40), ("r--p", 0)]), [1, 0xfe, 3]);
        assert_eq!(moved(&[("r--p", 0), ("r-xp", 0), ("r--s", 0)]), [1, 2, 3]);
    }
}
