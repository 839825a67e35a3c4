//! The thread that pauses the guest for a checkpoint, and changes its files for a rewind.
//!
//! It is not the control thread, since a call that it waits for may need the runner's answer.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use parking_lot::RwLockWriteGuard;
use vfs::Written;

use crate::fd::may_have_writers;
use crate::protocol::{Event, Pause, Request, Runner, StepFailure};
use crate::syscalls::Services;

/// How long new calls wait behind a slow one, before they are let through for as long.
const TURN: Duration = Duration::from_millis(10);

pub fn run(requests: &Receiver<Request>, runner: &Runner, services: &Services) {
    let Services { vfs, files, audit, .. } = services;
    // What keeps the guest paused. Tasks come first, since they must be let go first.
    let mut paused = None;
    for request in requests {
        let done = match request {
            Request::AskWritten(roots) => {
                let mut written = gather(services, paused.is_some());
                let is_written = vfs.has_written_in(&written, &roots);
                if !is_written {
                    vfs.drop_closed(&mut written, |file| may_have_writers(file));
                }
                vfs.return_written(written);
                runner.report(&Event::Written(is_written));
                continue;
            }
            Request::Pause(Pause { epoch, roots, lasts }) => {
                // Most were closed long ago, which is found out while the guest runs.
                let mut written = gather(services, paused.is_some());
                vfs.drop_closed(&mut written, |file| may_have_writers(file));
                _ = vfs.flush();

                let started = Instant::now();
                let (mut tasks, calls) =
                    paused.take().unwrap_or_else(|| (None, stop_calls(services)));
                vfs.gather_written(&mut written);
                vfs.drop_closed(&mut written, |file| may_have_writers(file));
                if lasts || vfs.has_written_in(&written, &roots) {
                    tasks.get_or_insert_with(|| files.hold_tasks());
                }
                let end = vfs.begin_epoch(epoch, &written, &roots);
                vfs.return_written(written);
                paused = lasts.then_some((tasks, calls));
                tracing::debug!(
                    microseconds = started.elapsed().as_micros(),
                    "paused for a checkpoint"
                );
                audit.flush();
                end.map(Some).map_err(|errno| failure(b"/", errno))
            }
            Request::Steps(steps) => {
                let take = |(path, step): &(Vec<u8>, _)| {
                    vfs.take_step(path, step).map_err(|errno| failure(path, errno))
                };
                let taken = steps.iter().try_for_each(take);
                taken.and(vfs.flush().map_err(|errno| failure(b"/", errno))).map(|()| None)
            }
            _ => {
                paused = None;
                continue;
            }
        };
        runner.report(&Event::Done(done));
    }
}

fn failure(path: &[u8], errno: Errno) -> StepFailure {
    StepFailure { path: path.to_vec(), errno: errno as i32 }
}

/// Only between calls does the kernel know of every writer.
fn gather(services: &Services, is_paused: bool) -> Written {
    let (mut written, _between_calls) =
        (Written::default(), (!is_paused).then(|| stop_calls(services)));
    services.vfs.gather_written(&mut written);
    written
}

fn stop_calls(services: &Services) -> RwLockWriteGuard<'_, ()> {
    loop {
        match services.serving.try_write_for(TURN) {
            Some(stopped) => return stopped,
            None => std::thread::sleep(TURN),
        }
    }
}
