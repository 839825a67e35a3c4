//! Tells from a run's events which commands have ended, and so when a checkpoint is due.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::audit::record::{Event, Record, Topic};
use crate::text::command_text;

/// A checkpoint waits until no process has ended for this long, but no longer than the second.
const QUIET: Duration = Duration::from_millis(60);
const LONGEST_DELAY: Duration = Duration::from_secs(3);
/// In the long run checkpoints are this far apart, though a few may come at once.
const INTERVAL: Duration = Duration::from_secs(2);
const BURST: u32 = 5;
/// The most ended commands that are remembered.
const MOST_ENDED: usize = 64;

pub(crate) struct Commands {
    roots: Vec<PathBuf>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Each process's parent, and the first command that it became.
    living: HashMap<i32, (Option<i32>, Option<String>)>,
    /// Those that have ended since the last checkpoint, less those that one of them ran.
    ended: Vec<(Option<i32>, String)>,
    /// When the first and the last process ended that no checkpoint has followed.
    exits: Option<(Instant, Instant)>,
    has_changed_project: bool,
    /// When the checkpoints so far would be done, if they had kept their interval.
    paid_until: Option<Instant>,
    is_over: bool,
}

impl Commands {
    pub(crate) fn new(roots: Vec<PathBuf>) -> Commands {
        Commands { roots, state: Mutex::default(), changed: Condvar::new() }
    }

    pub(crate) fn follow(&self, records: &[Record]) {
        let mut state = self.state.lock();
        let was_idle = state.exits.is_none();
        for Record { pid, event, .. } in records {
            let Some(pid) = *pid else { continue };
            match event {
                Event::Fork { parent } => _ = state.living.insert(pid, (*parent, None)),
                Event::Exec { args, .. } => {
                    state
                        .living
                        .entry(pid)
                        .or_default()
                        .1
                        .get_or_insert_with(|| command_text(args));
                }
                Event::Exit { .. } => state.end(pid),
                _ if !state.has_changed_project && event.topic() == Some(Topic::Changes) => {
                    let is_inside =
                        |path: &Path| self.roots.iter().any(|root| path.starts_with(root));
                    state.has_changed_project = event.paths().into_iter().any(is_inside);
                }
                _ => {}
            }
        }
        if was_idle && state.exits.is_some() {
            self.changed.notify_one();
        }
    }

    /// Waits until a checkpoint is due, or else the run is over. Returns whether the log has a
    /// change to the project, which it does not for a file that it has named before.
    pub(crate) fn await_end(&self) -> Option<bool> {
        let mut state = self.state.lock();
        while !state.is_over {
            let Some((first, last)) = state.exits else {
                self.changed.wait(&mut state);
                continue;
            };
            let allowed =
                state.paid_until.and_then(|until| until.checked_sub(INTERVAL * (BURST - 1)));
            let due = (last + QUIET).max(allowed.unwrap_or(first)).min(first + LONGEST_DELAY);
            if due <= Instant::now() {
                state.exits = None;
                return Some(std::mem::take(&mut state.has_changed_project));
            }
            self.changed.wait_until(&mut state, due);
        }
        None
    }

    pub(crate) fn note_checkpoint(&self) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let until = state.paid_until.map_or(now, |until| until.max(now)) + INTERVAL;
        state.paid_until = Some(until.min(now + INTERVAL * BURST));
    }

    pub(crate) fn take_ended(&self) -> Vec<String> {
        self.state.lock().ended.drain(..).map(|(_, text)| text).collect()
    }

    pub(crate) fn close(&self) {
        self.state.lock().is_over = true;
        self.changed.notify_one();
    }
}

impl State {
    fn end(&mut self, pid: i32) {
        let now = Instant::now();
        self.exits = Some((self.exits.map_or(now, |(first, _)| first), now));
        let (parent, text) = self.living.remove(&pid).unwrap_or_default();
        let is_child = |(by, _): &(Option<i32>, String)| *by == Some(pid);
        // What an agent ran says more than its own name.
        match text.filter(|_| parent.is_some() || !self.ended.iter().any(is_child)) {
            Some(text) => {
                // A loop that polls must not push out what came before it.
                self.ended.retain(|command| !is_child(command) && command.1 != text);
                self.ended.push((parent, text));
            }
            None => self.ended.iter_mut().filter(|it| is_child(it)).for_each(|it| it.0 = parent),
        }
        self.ended.drain(..self.ended.len().saturating_sub(MOST_ENDED));
    }
}
