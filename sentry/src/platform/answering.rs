//! The listener and the tracer together, since an answer may take both.

use nix::unistd::Pid;

use super::handle::TracerHandle;
use super::hooks::Thread;
use super::listener::{Delivery, Listener, Notification};

/// What any thread may use to receive, answer and steer the calls of tasks of type `T`.
pub struct Platform<T> {
    pub listener: Listener,
    pub tracer: TracerHandle<T>,
}

impl<T: Thread> Platform<T> {
    /// Ends the call with this value in its result register.
    pub fn answer(&self, call: Notification, value: i64) {
        self.deliver(call.tid, self.listener.answer(call, value));
    }

    /// The same for a call that has changed nothing, which a signal may thus have the task repeat.
    pub fn answer_repeatable(&self, call: Notification, value: i64) {
        self.deliver(call.tid, self.listener.send(call, Some(value)));
    }

    /// Lets the kernel run the call, on whatever the guest's memory and descriptors then hold.
    pub fn let_run(&self, call: Notification) {
        self.deliver(call.tid, self.listener.send(call, None));
    }

    fn deliver(&self, tid: Pid, delivery: Delivery) {
        if delivery == Delivery::AtStop {
            self.tracer.fetch_answer(tid);
        }
    }
}
