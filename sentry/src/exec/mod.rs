//! Starting programs. The kernel only ever executes the stub, which then maps the real program.
//!
//! 1. `execve` arrives, and [`prepare`] finds every error that Linux would report.
//! 2. The call is diverted into `execveat` of the stub.
//! 3. At the exec event the tracer checks that the stub is what started.
//! 4. The stub asks for its plan and descriptors, maps the program, and jumps.

#[path = "../../stub/abi.rs"]
pub mod abi;
mod commands;
mod elf;
mod launch_block;
mod program;
mod script;
mod stub;

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use vfs::{Node, WriteDenial};
use zerocopy::IntoBytes;

pub use commands::Commands;
pub use program::{Program, prepare};
pub use stub::Stub;

use crate::abi::numbers::register;
use crate::call::{Address, Call, Fd, Reply};
use crate::tasks::Task;

/// What a process is running. A fork shares its parent's.
#[derive(Default)]
pub struct Image {
    /// What `/proc/PID/exe` names, kept from being written.
    pub program: Option<(Node, Arc<WriteDenial>)>,
    /// The address of a `syscall` instruction in the stub.
    pub call_site: Option<u64>,
    /// Where the kernel put the argument count, with the auxiliary vector beyond.
    pub stack: u64,
}

/// An exec between its checks and the stub's question.
pub struct PendingExec {
    /// The descriptor of the stub, until the kernel has executed it.
    stub: Option<Fd>,
    /// `None` for init.
    program: Option<Box<Program>>,
}

impl PendingExec {
    pub fn new(stub: Fd, program: Box<Program>) -> Self {
        Self { stub: Some(stub), program: Some(program) }
    }

    pub fn of_init(stub: &Stub) -> Self {
        Self { stub: Some(Fd(stub.as_fd().as_raw_fd())), program: None }
    }

    pub fn awaits(&self, stub: Fd) -> bool {
        self.stub == Some(stub)
    }

    /// The stub has started in `task`.
    pub fn started(self, task: &Task, call_site: u64, stack: u64) {
        let program = self.program.as_ref().map(|program| program.file.clone());
        task.process.set_image(Arc::new(Image { program, call_site: Some(call_site), stack }));
        task.set_identity(task.identity().after_exec());
        let mut flow = task.flow();
        flow.stale = !task.process.replacements.lock().is_empty();
        flow.exec = Some(Self { stub: None, ..self });
    }
}

/// Answers one of the stub's questions. From any other asker it is an unknown `prctl`.
pub fn answer_stub(call: &Call, question: u64, argument: u64) -> Result<Reply> {
    match question {
        abi::LOAD => load(call, Address(argument)),
        _ => call.sandbox.commands.answer_init(call, question, argument),
    }
}

fn load(call: &Call, answer: Address) -> Result<Reply> {
    let pending = call.task.flow().exec.take_if(|pending| pending.stub.is_none());
    let lend = |file| call.add_descriptor(file, true);
    let (plan, text) = match pending.ok_or(Errno::EINVAL)?.program {
        None => (abi::Plan { action: abi::BE_INIT, ..Default::default() }, Vec::new()),
        Some(mut program) if !program.script_words.is_empty() => {
            let (words, stub) =
                (std::mem::take(&mut program.script_words), lend(call.sandbox.stub.as_fd())?);
            call.task.flow().exec = Some(PendingExec::new(stub, program));
            let (action, word_count) = (abi::RUN_SCRIPT, words.len() as u64);
            let stub_descriptor = register(stub.0);
            (
                abi::Plan { action, word_count, stub_descriptor, ..Default::default() },
                words.join(&0),
            )
        }
        Some(program) => {
            let Program { mut plan, content, interpreter, path, file, .. } = *program;
            crate::audit::executed(call, &file.0);
            crate::tether::for_open(call);
            plan.program.descriptor = register(call.add_descriptor(content, true)?.0);
            if let Some(interpreter) = interpreter {
                plan.interpreter.descriptor = register(call.add_descriptor(interpreter, true)?.0);
            }
            let (user, group) = (call.identity.user, call.identity.group);
            plan.ids = [user.real, user.effective, group.real, group.effective].map(u64::from);
            (plan, path)
        }
    };
    if text.len() >= abi::TEXT_SPACE {
        return Err(Errno::E2BIG);
    }
    call.memory().write_bytes(answer, &[plan.as_bytes(), &text, &[0]].concat())?;
    Ok(Reply::OK)
}
