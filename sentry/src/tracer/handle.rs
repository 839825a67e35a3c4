//! How other threads reach the tracer: a queue of orders, and SIGCHLD as its doorbell.

use std::sync::{Arc, Weak, mpsc};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use nix::sys::pthread::{Pthread, pthread_kill, pthread_self};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::detour::Detour;
use crate::call::Diversion;
use crate::host::{self, Notification};
use crate::tasks::Task;

pub(super) enum Order {
    Detour(Arc<Task>, Notification, Detour),
    Wake(Pid),
    Interrupt(Vec<Pid>, Duration, mpsc::Sender<()>),
    ShutDown,
}

pub struct TracerHandle {
    thread: Pthread,
    orders: Mutex<Vec<Order>>,
}

pub(super) fn doorbell() -> SigSet {
    Signal::SIGCHLD.into()
}

impl TracerHandle {
    /// For the thread that will run the tracer, before it starts any other.
    pub fn for_this_thread() -> nix::Result<Self> {
        // An ignored SIGCHLD, which exec would have kept, is never sent.
        host::interrupt_calls_on(Signal::SIGCHLD)?;
        doorbell().thread_set_mask()?;
        Ok(Self { thread: pthread_self(), orders: Mutex::default() })
    }

    fn send(&self, order: Order) {
        self.orders.lock().push(order);
        _ = pthread_kill(self.thread, Signal::SIGCHLD);
    }

    pub(super) fn take_orders(&self) -> Vec<Order> {
        std::mem::take(&mut self.orders.lock())
    }

    pub fn park(&self, task: &Arc<Task>, call: Notification, until: Option<Instant>) {
        task.note_may_sleep(call.syscall);
        self.send(Order::Detour(task.clone(), call, Detour::Park { until }));
    }

    pub fn divert(&self, task: &Arc<Task>, call: Notification, diversion: Diversion) {
        self.send(Order::Detour(task.clone(), call, Detour::Divert(diversion)));
    }

    /// Returns once none of these tasks can run on in user mode without stopping first.
    pub fn interrupt(&self, tids: Vec<Pid>) {
        self.pause(tids, Duration::ZERO);
    }

    /// Keeps these tasks stopped for a time, and with them any that needs the tracer meanwhile.
    pub fn pause(&self, tids: Vec<Pid>, time: Duration) {
        let (done, wait) = mpsc::channel();
        self.send(Order::Interrupt(tids, time, done));
        _ = wait.recv();
    }

    pub fn shut_down(&self) {
        self.send(Order::ShutDown);
    }

    pub fn waker(&'static self, task: &Arc<Task>) -> Waker {
        Arc::new(TaskWaker { tracer: self, task: Arc::downgrade(task) }).into()
    }
}

struct TaskWaker {
    tracer: &'static TracerHandle,
    task: Weak<Task>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        let Some(task) = self.task.upgrade() else { return };
        if !std::mem::replace(&mut task.flow().woken, true) {
            self.tracer.send(Order::Wake(task.tid));
        }
    }
}
