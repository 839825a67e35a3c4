//! One instance's events on their way to the guest: a pipe of packets, which the guest can poll, and
//! a backlog for when that is full.
//!
//! It keeps no copy of the guest's end, which would then stay in an epoll set after its close.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::inotify::AddWatchFlags as Mask;
use nix::unistd::{pipe2, read, write};
use rustc_hash::FxHashMap;

use crate::{Result, host};

/// Linux's default for `max_queued_events`.
const MAX_QUEUED: usize = 16 * 1024;
/// The size of `struct inotify_event`, to a multiple of which its name is padded.
const EVENT_SIZE: usize = 16;
const LONGEST_EVENT: usize = EVENT_SIZE + host::NAME_MAX + 1;

pub struct Queue {
    pub pipe: Arc<OwnedFd>,
    /// Those that wait for the next event, by thread.
    pub readers: FxHashMap<i32, Waker>,
    backlog: VecDeque<Vec<u8>>,
    /// The event that was queued last.
    newest: Vec<u8>,
}

impl Queue {
    /// Returns the guest's end too.
    pub fn new(nonblocking: bool) -> Result<(Queue, OwnedFd)> {
        let (_reader, pipe) = pipe2(OFlag::O_CLOEXEC | OFlag::O_DIRECT | OFlag::O_NONBLOCK)?;
        let flags = if nonblocking { OFlag::O_NONBLOCK } else { OFlag::empty() };
        let guests = host::reopen(&pipe, OFlag::O_RDONLY | flags)?;
        let (readers, backlog, newest) = Default::default();
        Ok((Queue { pipe: Arc::new(pipe), readers, backlog, newest }, guests))
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// The size of all unread events.
    pub fn size(&self) -> Result<usize> {
        Ok(host::unread(&self.pipe)? + self.backlog.iter().map(Vec::len).sum::<usize>())
    }

    pub fn push(&mut self, wd: i32, mask: Mask, cookie: u32, name: &[u8]) {
        let event = match self.backlog.len() {
            ..MAX_QUEUED => encode(wd, mask, cookie, name),
            _ => encode(-1, Mask::IN_Q_OVERFLOW, 0, b""),
        };
        // Linux too merges an event into an equal one that is still unread.
        let is_merged = event == self.newest && (self.has_backlog() || self.size() != Ok(0));
        if !is_merged && self.backlog.len() <= MAX_QUEUED {
            self.newest.clone_from(&event);
            self.backlog.push_back(event);
            if self.backlog.len() == 1 {
                self.send();
            }
            self.readers.drain().for_each(|(_, reader)| reader.wake());
        }
    }

    /// Moves as much of the backlog to the pipe as fits.
    pub fn send(&mut self) {
        while let Some(event) = self.backlog.front() {
            match write(&self.pipe, event) {
                Ok(_) => drop(self.backlog.pop_front()),
                Err(Errno::EAGAIN | Errno::ENOMEM) => return,
                Err(_) => self.backlog.clear(),
            }
        }
    }

    /// Takes the oldest events that fit in `room` bytes. EINVAL if there are some and none fits.
    pub fn take(&mut self, room: usize) -> Result<Vec<u8>> {
        self.take_back()?;
        let mut taken = Vec::new();
        while self.backlog.front().is_some_and(|event| taken.len() + event.len() <= room) {
            taken.extend(self.backlog.pop_front().unwrap_or_default());
        }
        let none_fits = taken.is_empty() && self.has_backlog();
        self.send();
        if none_fits { Err(Errno::EINVAL) } else { Ok(taken) }
    }

    /// Moves what is in the pipe to the front of the backlog.
    fn take_back(&mut self) -> Result<()> {
        let reader = host::reopen(&self.pipe, OFlag::O_RDONLY | OFlag::O_NONBLOCK)?;
        let mut event = [0; LONGEST_EVENT];
        let next =
            || read(&reader, &mut event).ok().filter(|&it| it > 0).map(|it| event[..it].to_vec());
        let events: Vec<_> = std::iter::from_fn(next).collect();
        events.into_iter().rev().for_each(|event| self.backlog.push_front(event));
        Ok(())
    }
}

fn encode(wd: i32, mask: Mask, cookie: u32, name: &[u8]) -> Vec<u8> {
    let padded = if name.is_empty() { 0 } else { (name.len() + 1).next_multiple_of(EVENT_SIZE) };
    let length = u32::try_from(padded).unwrap_or(u32::MAX);
    let fields = [wd.cast_unsigned(), mask.bits(), cookie, length];
    let mut event = [fields.map(u32::to_ne_bytes).as_flattened(), name].concat();
    event.resize(EVENT_SIZE + padded, 0);
    event
}
