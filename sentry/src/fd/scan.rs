//! Reads the descriptor tables of the guest's processes, which may change meanwhile.

use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use rustc_hash::FxHashSet;
use vfs::{FileId, Stat};

use crate::abi::Fd;
use crate::host::{id_of, is_shortage};
use crate::task::{Task, Tasks};

/// How often the descriptors of a process that keeps changing them are read.
const MOST_READINGS: usize = 6;

/// The real files that any process holds, and how many descriptors there are.
pub fn open_files(tasks: &Tasks) -> Result<(FxHashSet<FileId>, usize)> {
    let mut open = FxHashSet::default();
    let count_held = |leader: &Arc<Task>| {
        read_until_steady(&mut open, || {
            let mut reading = Vec::new();
            scan_process(tasks, leader, |_, fd, real| reading.push((fd, real.map(id_of))))?;
            Ok(reading)
        })
    };
    let count = tasks.leaders().iter().map(count_held).sum::<Result<usize>>()?;
    Ok((open, count))
}

/// Visits every descriptor of every process. It fails if the sentry itself is out of something.
pub fn scan(tasks: &Tasks, mut visit: impl FnMut(&Arc<Task>, Fd, &Stat)) -> Result<()> {
    tasks.leaders().iter().try_for_each(|leader| {
        scan_process(tasks, leader, |task, fd, real| _ = real.inspect(|real| visit(task, fd, real)))
    })
}

/// `visit` gets no status for a descriptor that was listed and then closed.
fn scan_process(
    tasks: &Tasks,
    leader: &Arc<Task>,
    mut visit: impl FnMut(&Arc<Task>, Fd, Option<&Stat>),
) -> Result<()> {
    let mut scan_task = |task: &Arc<Task>| {
        let mut found = false;
        for fd in unless_gone(task.descriptors())?.unwrap_or_default() {
            let real = unless_gone(task.stat_descriptor(fd))?;
            found |= real.is_some();
            visit(task, fd, real.as_ref());
        }
        Ok::<_, Errno>(found)
    };
    // A first thread that has exited shows nothing, while the others go on.
    if !scan_task(leader)? {
        for thread in tasks.threads_of(leader.tid).iter().filter(|task| !task.is_leader()) {
            if scan_task(thread)? {
                break;
            }
        }
    }
    Ok(())
}

/// Adds to `open` the files that a process holds, and counts its descriptors. One that it moves
/// meanwhile can escape a reading, so this goes on until two are whole and agree.
fn read_until_steady(
    open: &mut FxHashSet<FileId>,
    mut read: impl FnMut() -> Result<Vec<(Fd, Option<FileId>)>>,
) -> Result<usize> {
    let mut last = None;
    for _ in 0..MOST_READINGS {
        let reading = read()?;
        open.extend(reading.iter().filter_map(|(_, id)| *id));
        if last.as_ref() == Some(&reading) && reading.iter().all(|(_, id)| id.is_some()) {
            break;
        }
        last = Some(reading);
    }
    Ok(last.map_or(0, |reading| reading.len()))
}

fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(errno) if is_shortage(errno) => Err(errno),
        other => Ok(other.ok()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The files found, and the number of readings made.
    fn found(readings: &[&[(i32, Option<u64>)]]) -> (Vec<u64>, usize) {
        let (mut open, mut made) = (FxHashSet::default(), 0);
        let read = || {
            let reading = readings[made.min(readings.len() - 1)].iter();
            made += 1;
            Ok(reading.map(|&(fd, ino)| (Fd(fd), ino.map(|ino| FileId { dev: 0, ino }))).collect())
        };
        read_until_steady(&mut open, read).unwrap();
        let mut files: Vec<u64> = open.iter().map(|id| id.ino).collect();
        files.sort_unstable();
        (files, made)
    }

    #[test]
    fn a_descriptor_that_moves_during_a_reading_is_found_by_another() {
        assert_eq!(found(&[&[(3, Some(1))]]), (vec![1], 2));
        assert_eq!(found(&[&[(3, None)], &[(3, None)], &[(4, Some(1))]]), (vec![1], 4));
        assert_eq!(found(&[&[(3, Some(2))], &[(4, Some(1))]]), (vec![1, 2], 3));
        assert_eq!(found(&[&[(3, None)]]), (vec![], MOST_READINGS));
    }
}
