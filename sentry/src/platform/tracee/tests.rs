//! The tracer's decisions, against registers and a signal mask that belong to no process.

use std::cell::{Cell, RefCell};

use nix::Result;
use nix::errno::Errno;
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::*;
use crate::arch::{Rollback, VectorRegisters};
use crate::host::SignalInfo;

const SITE: u64 = 0x1000;
const OWN_MASK: u64 = 0b100;

#[derive(Default)]
struct Flags {
    is_injected: bool,
    is_woken: bool,
    may_sleep: Option<i32>,
    sent: Vec<i32>,
    refresh_site: Option<u64>,
    refresh_call: Option<InjectedCall<FakeThread>>,
}

#[derive(Default)]
struct FakeThread(Mutex<Flags>);

impl Thread for FakeThread {
    fn tid(&self) -> Pid {
        Pid::from_raw(7)
    }

    fn address_space(&self) -> u64 {
        1
    }

    fn catches(&self, signal: i32) -> bool {
        signal == libc::SIGTTIN
    }

    fn send_signal(&self, signal: i32) {
        self.0.lock().sent.push(signal);
    }

    fn set_injected(&self, is_injected: bool) {
        self.0.lock().is_injected = is_injected;
    }

    fn note_may_sleep(&self, number: i32) {
        let mut flags = self.0.lock();
        assert!(!flags.is_injected, "a real task would take this for the injected call");
        flags.may_sleep = Some(number);
    }

    fn note_stopped(&self) {}

    fn may_still_name_task(&self) -> bool {
        false
    }

    fn mark_woken(&self) -> bool {
        !std::mem::replace(&mut self.0.lock().is_woken, true)
    }

    fn is_woken(&self) -> bool {
        self.0.lock().is_woken
    }

    fn refresh_site(&self) -> Option<u64> {
        self.0.lock().refresh_site
    }

    fn take_refresh_call(&self) -> Option<InjectedCall<Self>> {
        let mut flags = self.0.lock();
        flags.refresh_site = flags.refresh_site.filter(|_| flags.refresh_call.is_some());
        flags.refresh_call.take()
    }
}

/// Plays both the kernel and the layers above the tracer.
struct Fake {
    registers: Cell<Registers>,
    mask: Cell<u64>,
    is_interrupted: Cell<bool>,
    resumed: Cell<Option<Resume>>,
    repair: Cell<Option<Repair<FakeThread>>>,
    delivered: RefCell<Vec<i32>>,
    is_watched: Cell<bool>,
    entry: Cell<Entry>,
    rollback: Cell<Option<Rollback>>,
    is_fault: Cell<bool>,
    info: Cell<SignalInfo>,
}

impl StoppedTask for &Fake {
    fn registers(&self) -> Result<Registers> {
        Ok(self.registers.get())
    }

    fn set_registers(&self, registers: &Registers) {
        self.registers.set(*registers);
    }

    fn set_vectors(&self, _: &VectorRegisters) {}

    fn is_fault(&self) -> bool {
        self.is_fault.get()
    }

    fn signal_info(&self) -> Result<SignalInfo> {
        Ok(self.info.get())
    }

    fn set_signal_info(&self, info: &SignalInfo) {
        self.info.set(*info);
    }

    fn blocked_signals(&self) -> Result<u64> {
        Ok(self.mask.get())
    }

    fn set_blocked_signals(&self, signals: u64) {
        self.mask.set(signals);
    }

    fn interrupt(&self) {
        self.is_interrupted.set(true);
    }

    fn resume(self, how: Resume) {
        self.resumed.set(Some(how));
    }
}

impl CallHooks<FakeThread> for Fake {
    fn repair(
        &self,
        _: &FakeThread,
        _: Syscall,
        _: i64,
        _: Option<i32>,
    ) -> Option<Repair<FakeThread>> {
        self.repair.take()
    }

    fn is_watched(&self, _: &FakeThread) -> bool {
        self.is_watched.get()
    }

    fn entering(&self, _: &FakeThread, _: Syscall) -> Entry {
        self.entry.get()
    }

    fn roll_back(&self, _: &FakeThread, _: Registers) -> Option<Rollback> {
        self.rollback.take()
    }

    fn signal_info(
        &self,
        _: &FakeThread,
        _: &dyn Fn() -> Option<SignalInfo>,
    ) -> Option<SignalInfo> {
        None
    }

    fn delivering(&self, _: &FakeThread, signal: i32) {
        self.delivered.borrow_mut().push(signal);
    }
}

fn own_call() -> Syscall {
    Syscall::new(Sysno::accept4, [3, 4, 5, 6])
}

impl Fake {
    /// A task on its way out of its own call.
    fn leaving_with(result: i64) -> Self {
        Self {
            registers: Registers::zeroed().calling(own_call(), SITE).returned(result).into(),
            mask: OWN_MASK.into(),
            is_interrupted: false.into(),
            resumed: None.into(),
            repair: None.into(),
            delivered: RefCell::default(),
            is_watched: false.into(),
            entry: Entry::Run.into(),
            rollback: None.into(),
            is_fault: false.into(),
            info: Cell::default(),
        }
    }

    fn tracee(&self) -> Tracee<'_, FakeThread> {
        Tracee::new(Arc::default(), self)
    }

    fn started(&self, injection: Injection<FakeThread>) -> Tracee<'_, FakeThread> {
        let mut tracee = self.tracee();
        tracee.request(injection);
        tracee.at_interrupt(self);
        tracee
    }

    /// The call that the registers are set up to make, and where.
    fn next_call(&self) -> (Syscall, u64) {
        let after = self.registers.get().returned(0);
        (after.syscall().unwrap(), after.call_site())
    }

    /// Takes the injected call through its two stops.
    fn run_injected(&self, tracee: &mut Tracee<FakeThread>, result: i64) {
        assert_eq!(self.resumed.take(), Some(Resume::RunToSyscall(0)));
        tracee.at_syscall(self);
        assert_eq!(self.resumed.take(), Some(Resume::RunToSyscall(0)));
        self.registers.set(self.registers.get().returned(result));
        tracee.at_syscall(self);
    }

    #[track_caller]
    fn assert_own_call_has(&self, tracee: &Tracee<FakeThread>, result: i64) {
        let now = self.registers.get();
        assert_eq!((now.syscall(), now.call_site()), (Some(own_call()), SITE));
        assert_eq!((now.result(), self.mask.get()), (result, OWN_MASK));
        assert!(tracee.is_free() && !tracee.task.0.lock().is_injected);
    }
}

#[test]
fn an_injected_call_runs_with_signals_blocked_and_gives_its_result() {
    let fake = Fake::leaving_with(-ERESTARTNOINTR);
    let mut tracee = fake.started(Injection::Call(InjectedCall::new(Sysno::dup, [9])));
    assert_eq!(fake.next_call(), (Syscall::new(Sysno::dup, [9]), SITE));
    assert!(fake.mask.get() == u64::MAX && tracee.task.0.lock().is_injected);
    fake.run_injected(&mut tracee, 10);
    fake.assert_own_call_has(&tracee, 10);
    assert!(fake.resumed.get() == Some(Resume::Run(0)) && !fake.is_interrupted.get());
}

#[test]
fn a_chain_keeps_signals_blocked_to_its_end() {
    let fake = Fake::leaving_with(-ERESTARTNOINTR);
    let close = |_: &_, _| {
        Outcome::Inject(InjectedCall::close_then_return(crate::abi::Fd(9), Err(Errno::EMFILE)))
    };
    let mut tracee = fake.started(Injection::Call(InjectedCall::new(Sysno::dup, [9]).then(close)));
    fake.run_injected(&mut tracee, 10);
    assert_eq!((fake.next_call().0, fake.mask.get()), (Syscall::new(Sysno::close, [9]), u64::MAX));
    fake.run_injected(&mut tracee, 0);
    fake.assert_own_call_has(&tracee, encode(Err(Errno::EMFILE)));
}

#[test]
fn a_call_with_signals_blocked_outlasts_a_stop() {
    let fake = Fake::leaving_with(-ERESTARTNOINTR);
    let mut tracee = fake.started(Injection::Call(InjectedCall::new(Sysno::dup, [9])));
    fake.run_injected(&mut tracee, -ERESTARTSYS);
    tracee.at_signal(&fake, libc::SIGSTOP);
    assert_eq!(fake.resumed.get(), Some(Resume::RunToSyscall(libc::SIGSTOP)));
    tracee.at_group_stop(&fake);
    assert!(fake.resumed.get() == Some(Resume::Listen) && tracee.is_job_stopped);
    tracee.at_interrupt(&fake);
    assert_eq!(fake.next_call().0, Syscall::new(Sysno::dup, [9]));
    fake.run_injected(&mut tracee, 10);
    fake.assert_own_call_has(&tracee, 10);
}

#[test]
fn a_signal_interrupts_the_own_call_in_place_of_a_blocking_one() {
    let fake = Fake::leaving_with(-ERESTARTNOINTR);
    let read = InjectedCall::blocking(Sysno::read, [3]).then(|_, _| unreachable!());
    let mut tracee = fake.started(Injection::Call(read));
    assert_eq!(fake.mask.get(), OWN_MASK);
    fake.run_injected(&mut tracee, -ERESTARTSYS);
    fake.assert_own_call_has(&tracee, -ERESTARTSYS);
    assert_eq!(tracee.task.0.lock().may_sleep, Some(own_call().number));
    assert!(fake.is_interrupted.get());
}

#[test]
fn a_signal_before_a_blocking_call_leaves_what_was_done_so_far() {
    for (partial_result, expected) in [(None, -ERESTARTNOINTR), (Some(100), 100)] {
        let fake = Fake::leaving_with(-ERESTARTNOINTR);
        let write = InjectedCall { partial_result, ..InjectedCall::blocking(Sysno::write, [3]) };
        let mut tracee = fake.started(Injection::Call(write));
        tracee.at_signal(&fake, libc::SIGINT);
        fake.assert_own_call_has(&tracee, expected);
        assert_eq!(fake.resumed.get(), Some(Resume::Run(libc::SIGINT)));
    }
}

#[test]
fn a_parked_task_gets_its_call_back_at_a_wake_up_or_a_signal() {
    for signal in [None, Some(libc::SIGALRM)] {
        let fake = Fake::leaving_with(-ERESTARTNOINTR);
        let mut tracee = fake.started(Injection::Park { until: None });
        assert!(tracee.is_parked() && fake.next_call().0 == Syscall::new(Sysno::ppoll, []));
        match signal {
            Some(signal) => tracee.at_signal(&fake, signal),
            None => tracee.at_interrupt(&fake),
        }
        fake.assert_own_call_has(&tracee, -ERESTARTSYS);
        assert_eq!(*fake.delivered.borrow(), Vec::from_iter(signal));
    }
}

#[test]
fn a_task_that_was_woken_first_is_not_parked() {
    let fake = Fake::leaving_with(-ERESTARTNOINTR);
    let mut tracee = fake.tracee();
    tracee.request(Injection::Park { until: None });
    tracee.task.mark_woken();
    tracee.at_interrupt(&fake);
    fake.assert_own_call_has(&tracee, -ERESTARTSYS);
}

#[test]
fn a_request_waits_out_a_syscall_stop_and_is_dropped_at_a_signal() {
    let fake = Fake::leaving_with(-ERESTARTNOINTR);
    let mut tracee = fake.tracee();
    tracee.request(Injection::Park { until: None });
    tracee.at_syscall(&fake);
    assert!(fake.is_interrupted.get() && !tracee.is_free());
    tracee.at_signal(&fake, libc::SIGINT);
    fake.assert_own_call_has(&tracee, -ERESTARTNOINTR);
}

#[test]
fn a_repair_that_finishes_the_call_swallows_the_signal() {
    let fake = Fake::leaving_with(5);
    let mut tracee = fake.tracee();
    fake.repair.set(Some(Repair::Finish(InjectedCall::blocking(Sysno::write, [3]))));
    tracee.at_signal(&fake, libc::SIGCHLD);
    fake.run_injected(&mut tracee, 8);
    fake.assert_own_call_has(&tracee, 8);
    assert!(fake.delivered.borrow().is_empty());

    fake.repair.set(Some(Repair::Result(-ERESTARTNOINTR)));
    tracee.at_signal(&fake, libc::SIGINT);
    fake.assert_own_call_has(&tracee, -ERESTARTNOINTR);
    assert_eq!(*fake.delivered.borrow(), [libc::SIGINT]);
}

#[test]
fn a_repair_that_the_tracer_cuts_short_is_repaired_again() {
    for is_interrupted in [false, true] {
        let fake = Fake::leaving_with(5);
        let mut tracee = fake.tracee();
        let rest = InjectedCall::blocking(Sysno::write, [3]);
        fake.repair.set(Some(Repair::Finish(InjectedCall { partial_result: Some(5), ..rest })));
        tracee.at_signal(&fake, libc::SIGCHLD);
        if is_interrupted {
            tracee.note_interrupt();
        }
        fake.run_injected(&mut tracee, -ERESTARTSYS);
        fake.assert_own_call_has(&tracee, 5);
        assert_eq!(fake.is_interrupted.get(), is_interrupted);
    }
}

#[test]
fn a_refresh_makes_one_call_elsewhere_and_changes_no_register() {
    let fake = Fake::leaving_with(42);
    let mut tracee = fake.tracee();
    tracee.task.0.lock().refresh_site = Some(0x9000);
    tracee.resume(&fake, 0);
    assert!(fake.is_interrupted.take());
    tracee.at_interrupt(&fake);
    assert_eq!(fake.next_call(), (Syscall::new(Sysno::getuid, [3]), 0x9000));
    fake.run_injected(&mut tracee, 1000);
    fake.assert_own_call_has(&tracee, 42);
    assert_eq!(tracee.task.refresh_site(), None);
}

#[test]
fn a_task_runs_nothing_of_its_own_between_the_steps_of_a_refresh() {
    let fake = Fake::leaving_with(42);
    let mut tracee = fake.tracee();
    let seek = InjectedCall::new(Sysno::lseek, [3]).then(|_, _| Outcome::Again);
    *tracee.task.0.lock() =
        Flags { refresh_site: Some(0x9000), refresh_call: Some(seek), ..Flags::default() };
    tracee.at_interrupt(&fake);
    fake.run_injected(&mut tracee, 1000);
    assert_eq!(fake.next_call(), (Syscall::new(Sysno::lseek, [3]), 0x9000));
    fake.run_injected(&mut tracee, 7);
    fake.assert_own_call_has(&tracee, 42);
    assert!(fake.is_interrupted.take());
    tracee.at_interrupt(&fake);
    assert_eq!(fake.next_call(), (Syscall::new(Sysno::getuid, [3]), 0x9000));
}

#[test]
fn a_signal_that_ends_a_served_wait_comes_after_the_answer_and_before_any_other() {
    let fake = Fake::leaving_with(-ERESTARTSYS);
    let mut tracee = fake.tracee();
    fake.info.set([7; 16]);
    tracee.keep_waiting(&fake, Stop::Signal(libc::SIGALRM));
    assert_eq!((fake.resumed.get(), fake.mask.get()), (Some(Resume::Run(0)), u64::MAX));

    tracee.answer(&&fake, own_call(), SITE, 9);
    tracee.at_interrupt(&fake);
    let carrier = tracee.task.0.lock().sent.pop().unwrap();
    assert_eq!(!fake.mask.get(), 1 << (carrier - 1));
    fake.info.take();
    tracee.at_signal(&fake, carrier);
    fake.assert_own_call_has(&tracee, 9);
    assert_eq!((fake.resumed.get(), fake.info.get()), (Some(Resume::Run(libc::SIGALRM)), [7; 16]));
}

#[test]
fn a_refresh_before_a_signal_that_was_put_off_leaves_the_mask_as_it_was() {
    let fake = Fake::leaving_with(-ERESTARTSYS);
    let mut tracee = fake.tracee();
    tracee.keep_waiting(&fake, Stop::Signal(libc::SIGALRM));
    tracee.answer(&&fake, own_call(), SITE, 9);
    tracee.at_interrupt(&fake);
    tracee.task.0.lock().refresh_site = Some(0x9000);
    tracee.at_interrupt(&fake);
    tracee.answer(&&fake, fake.next_call().0, 0x9000, 1000);
    assert_eq!(fake.mask.get(), u64::MAX);
    tracee.at_interrupt(&fake);
    let carrier = tracee.task.0.lock().sent.pop().unwrap();
    tracee.at_signal(&fake, carrier);
    fake.assert_own_call_has(&tracee, 9);
}

#[test]
fn a_signal_that_only_stops_is_not_put_off() {
    for (signal, delivered) in
        [(libc::SIGSTOP, true), (libc::SIGTSTP, true), (libc::SIGTTIN, false)]
    {
        let fake = Fake::leaving_with(-ERESTARTSYS);
        fake.tracee().keep_waiting(&fake, Stop::Signal(signal));
        assert_eq!(fake.resumed.get(), Some(Resume::Run(if delivered { signal } else { 0 })));
    }
}

#[test]
fn a_held_or_paused_task_stops_again_after_a_fork() {
    for (is_held, paused_until, stops) in
        [(true, None, true), (false, Some(Instant::now()), true), (false, None, false)]
    {
        let fake = Fake::leaving_with(0);
        Tracee { is_held, paused_until, ..fake.tracee() }.resume(&fake, 0);
        assert_eq!(fake.is_interrupted.get(), stops);
    }
}

#[test]
fn an_exec_puts_the_signal_mask_back() {
    let fake = Fake::leaving_with(-ERESTARTNOINTR);
    let mut tracee = fake.started(Injection::Call(InjectedCall::new(Sysno::execveat, [])));
    tracee.at_exec(&&fake);
    assert!(fake.mask.get() == OWN_MASK && tracee.is_free() && !tracee.task.0.lock().is_injected);
}

#[test]
fn a_watched_call_is_interrupted_at_its_end_and_at_its_start_only_if_it_must_not_sleep() {
    let entering = encode(Err(Errno::ENOSYS));
    for (result, entry, is_interrupted) in [
        (entering, Entry::Run, false),
        (entering, Entry::RunWithoutSleeping, true),
        (0, Entry::Run, true),
    ] {
        let fake = Fake::leaving_with(result);
        fake.is_watched.set(true);
        fake.entry.set(entry);
        fake.tracee().at_syscall(&fake);
        assert_eq!(fake.is_interrupted.get(), is_interrupted);
        assert_eq!(fake.resumed.get(), Some(Resume::RunToSyscall(0)));
    }
}
