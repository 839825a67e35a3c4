//! A task as the tracer sees it.

use nix::unistd::Pid;

use super::inspect::Fields;
use super::thread::Task;
use crate::host::signal_thread;
use crate::platform::{InjectedCall, Thread};

impl Thread for Task {
    fn tid(&self) -> Pid {
        self.tid
    }

    fn address_space(&self) -> u64 {
        self.process.address_space()
    }

    fn catches(&self, signal: i32) -> bool {
        let caught = self.read_proc("status").ok().and_then(|it| Fields(it).number("SigCgt", 16));
        caught.is_some_and(|set| set >> (signal - 1) & 1 != 0)
    }

    fn send_signal(&self, signal: i32) {
        _ = self.while_alive(|tid| signal_thread(self.process.pid, tid, signal));
    }

    fn set_injected(&self, is_injected: bool) {
        self.call.lock().state.set_injected(is_injected);
    }

    fn note_may_sleep(&self, number: i32) {
        self.change_call(|state| state.note_may_sleep(number));
    }

    fn note_stopped(&self) {
        self.change_call(|state| match state.is_forking() {
            true => state.set_forking(None),
            false => state.set_naming_task(false),
        });
    }

    fn may_still_name_task(&self) -> bool {
        let is_naming = self.call.lock().state.is_naming_task();
        is_naming && self.stat().is_ok_and(|stat| b"RD".contains(&stat.state()))
    }

    fn mark_woken(&self) -> bool {
        !std::mem::replace(&mut self.call.lock().is_woken, true)
    }

    fn is_woken(&self) -> bool {
        self.call.lock().is_woken
    }

    fn refresh_site(&self) -> Option<u64> {
        let is_stale = self.call.lock().is_stale;
        is_stale.then(|| self.process.image().call_site).flatten()
    }

    fn take_refresh_call(&self) -> Option<InjectedCall<Self>> {
        self.call.lock().refresh_call.take()
    }
}
