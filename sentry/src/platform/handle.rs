//! How other threads reach the tracer: they queue a request, and wake it with SIGCHLD.

use std::sync::{Arc, Weak, mpsc};
use std::task::{Wake, Waker};
use std::time::Instant;

use nix::sys::pthread::{Pthread, pthread_kill, pthread_self};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::hooks::Thread;
use super::injection::{InjectedCall, Injection};
use super::listener::Notification;
use crate::host;
use crate::host::ptrace::Stopped;

/// Runs on the tracer's thread, with the task that asked and the stop of one that shares its memory.
pub type StoppedAction<T> = Box<dyn FnOnce(&T, &Stopped) + Send>;

pub(super) enum Request<T> {
    Inject(Arc<T>, Notification, Injection<T>),
    Wake(Pid),
    FetchAnswer(Pid),
    Interrupt(Vec<Pid>, mpsc::Sender<()>),
    InterruptAt(Vec<Pid>, Instant),
    Pause(Vec<Pid>, Instant),
    Hold(Vec<Pid>),
    Release(Vec<Pid>),
    WhileStopped(Pid, u64, StoppedAction<T>),
    ShutDown,
}

pub struct TracerHandle<T> {
    thread: Pthread,
    requests: Mutex<Vec<Request<T>>>,
}

/// The kernel sends it for a task's stop, and other threads for a request.
pub(super) fn wake_signal() -> SigSet {
    Signal::SIGCHLD.into()
}

impl<T: Thread> TracerHandle<T> {
    /// For the thread that will run the tracer, before it starts any other.
    pub fn for_this_thread() -> nix::Result<Self> {
        // An ignored SIGCHLD, which exec would have kept, is never sent.
        host::interrupt_calls_on(Signal::SIGCHLD)?;
        // The guest may close a pipe that the sentry writes to.
        host::interrupt_calls_on(Signal::SIGPIPE)?;
        wake_signal().thread_set_mask()?;
        Ok(Self { thread: pthread_self(), requests: Mutex::default() })
    }

    fn send(&self, request: Request<T>) {
        self.requests.lock().push(request);
        _ = pthread_kill(self.thread, Signal::SIGCHLD);
    }

    pub(super) fn take_requests(&self) -> Vec<Request<T>> {
        std::mem::take(&mut self.requests.lock())
    }

    /// Has the task stop for the answer that the listener keeps for it.
    pub(super) fn fetch_answer(&self, tid: Pid) {
        self.send(Request::FetchAnswer(tid));
    }

    /// Has the task sleep, open to signals, until its waker is woken or `until`.
    pub fn park(&self, task: &Arc<T>, call: Notification, until: Option<Instant>) {
        task.note_may_sleep(call.syscall.number);
        self.send(Request::Inject(task.clone(), call, Injection::Park { until }));
    }

    /// Has the task make `injected` in place of `call`.
    pub fn inject(&self, task: &Arc<T>, call: Notification, injected: InjectedCall<T>) {
        self.send(Request::Inject(task.clone(), call, Injection::Call(injected)));
    }

    /// Returns once none of these tasks can run on in user mode without stopping first.
    pub fn interrupt(&self, tids: Vec<Pid>) {
        let (done, wait) = mpsc::channel();
        self.send(Request::Interrupt(tids, done));
        _ = wait.recv();
    }

    /// Has those of these tasks stop once, at `time`, that are still traced. It does not wait.
    pub fn interrupt_at(&self, tids: Vec<Pid>, time: Instant) {
        self.send(Request::InterruptAt(tids, time));
    }

    /// Has these tasks stop, and stay stopped until `deadline`. All others run on.
    pub fn pause(&self, tids: Vec<Pid>, deadline: Instant) {
        self.send(Request::Pause(tids, deadline));
    }

    /// Has these tasks stop, and stay stopped until [`Self::release`].
    pub fn hold(&self, tids: Vec<Pid>) {
        self.send(Request::Hold(tids));
    }

    pub fn release(&self, tids: Vec<Pid>) {
        self.send(Request::Release(tids));
    }

    /// Has every thread of the task's `address_space` stop, and runs `action` if all soon have.
    pub fn while_stopped(&self, task: &T, address_space: u64, action: StoppedAction<T>) {
        self.send(Request::WhileStopped(task.tid(), address_space, action));
    }

    /// Has the tracer kill every task and return.
    pub fn shut_down(&self) {
        self.send(Request::ShutDown);
    }

    pub fn waker(&'static self, task: &Arc<T>) -> Waker {
        Arc::new(TaskWaker { tracer: self, task: Arc::downgrade(task) }).into()
    }
}

struct TaskWaker<T: 'static> {
    tracer: &'static TracerHandle<T>,
    task: Weak<T>,
}

impl<T: Thread> Wake for TaskWaker<T> {
    fn wake(self: Arc<Self>) {
        if let Some(task) = self.task.upgrade().filter(|task| task.mark_woken()) {
            self.tracer.send(Request::Wake(task.tid()));
        }
    }
}
