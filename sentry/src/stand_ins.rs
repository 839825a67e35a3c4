//! Gives a receiver a stand-in while one call holds it up, so that other tasks are still served.
//!
//! A handler asks for one before work that it knows to be slow. For the rest, such as a slow disk,
//! a thread looks at every receiver each [`PATIENCE`], and sleeps while no calls come.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;

use crate::sandbox::Sandbox;

const PATIENCE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct StandIns {
    desks: Mutex<Vec<Arc<Desk>>>,
    watcher: OnceLock<Thread>,
    is_asleep: AtomicBool,
}

/// What one receiver is doing.
#[derive(Default)]
pub struct Desk(Mutex<State>);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Idle,
    Serving,
    /// It was serving the same call at the last look.
    StillServing,
    Replaced,
    /// It has finished a call since the last look.
    Done,
}

impl StandIns {
    pub fn new_desk(&self) -> Arc<Desk> {
        let desk = Arc::default();
        self.desks.lock().push(Arc::clone(&desk));
        desk
    }

    pub fn begin_call(&self, desk: &Desk) {
        *desk.0.lock() = State::Serving;
        if self.is_asleep.load(SeqCst) && self.is_asleep.swap(false, SeqCst) {
            self.watcher.get().inspect(|watcher| watcher.unpark());
        }
    }
}

impl Desk {
    /// Whether the receiver got a stand-in during the call.
    pub fn end_call(&self) -> bool {
        std::mem::replace(&mut *self.0.lock(), State::Done) == State::Replaced
    }

    pub fn step_aside(&self, sandbox: &'static Sandbox) {
        let mut state = self.0.lock();
        if *state != State::Replaced && sandbox.receivers.summon(sandbox) {
            *state = State::Replaced;
        }
    }

    fn look(&self, sandbox: &'static Sandbox) {
        let mut state = self.0.lock();
        *state = match *state {
            State::Serving => State::StillServing,
            State::StillServing if sandbox.receivers.summon(sandbox) => State::Replaced,
            State::Done => State::Idle,
            unchanged => unchanged,
        };
    }

    fn needs_a_look(&self) -> bool {
        !matches!(*self.0.lock(), State::Idle | State::Replaced)
    }
}

pub fn watch(sandbox: &'static Sandbox) {
    let stand_ins = &sandbox.stand_ins;
    let desks = || stand_ins.desks.lock().clone();
    stand_ins.watcher.get_or_init(thread::current);
    loop {
        // Said first, so that a call which begins after the check wakes this thread.
        stand_ins.is_asleep.store(true, SeqCst);
        if !desks().iter().any(|desk| desk.needs_a_look()) {
            thread::park();
        }
        stand_ins.is_asleep.store(false, SeqCst);
        desks().iter().for_each(|desk| desk.look(sandbox));
        thread::park_timeout(PATIENCE);
    }
}
