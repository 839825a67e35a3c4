//! What the tracer does to a stopped task, as a trait, so that its decisions need no process.

use nix::Result;

use crate::arch::{Registers, VectorRegisters};
use crate::host::SignalInfo;
use crate::host::ptrace::{self, Stopped};

/// A task in a ptrace stop. Tests supply one that is no process.
pub trait StoppedTask {
    fn registers(&self) -> Result<Registers>;
    fn set_registers(&self, registers: &Registers);
    fn set_vectors(&self, vectors: &VectorRegisters);
    /// Whether the signal that it has stopped for is a fault of its own.
    fn is_fault(&self) -> bool;
    fn signal_info(&self) -> Result<SignalInfo>;
    fn set_signal_info(&self, info: &SignalInfo);
    fn blocked_signals(&self) -> Result<u64>;
    fn set_blocked_signals(&self, signals: u64);
    /// Makes it stop again before it runs in user mode.
    fn interrupt(&self);
    fn resume(self, how: Resume);
}

/// How a stop ends. The number is a signal to deliver, or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resume {
    Run(i32),
    RunToSyscall(i32),
    /// It stays in its group stop until SIGCONT.
    Listen,
}

impl StoppedTask for Stopped {
    fn registers(&self) -> Result<Registers> {
        Registers::read(self)
    }

    fn set_registers(&self, registers: &Registers) {
        registers.write(self);
    }

    fn set_vectors(&self, vectors: &VectorRegisters) {
        vectors.write(self);
    }

    fn is_fault(&self) -> bool {
        Stopped::is_fault(self)
    }

    fn signal_info(&self) -> Result<SignalInfo> {
        Stopped::signal_info(self)
    }

    fn set_signal_info(&self, info: &SignalInfo) {
        Stopped::set_signal_info(self, info);
    }

    fn blocked_signals(&self) -> Result<u64> {
        Stopped::blocked_signals(self)
    }

    fn set_blocked_signals(&self, signals: u64) {
        Stopped::set_blocked_signals(self, signals);
    }

    fn interrupt(&self) {
        ptrace::interrupt(self.tid());
    }

    fn resume(self, how: Resume) {
        match how {
            Resume::Run(signal) => self.run(signal),
            Resume::RunToSyscall(signal) => self.run_to_syscall(signal),
            Resume::Listen => self.listen(),
        }
    }
}
