//! An exec between its checks and the stub's request for its plan. That spans several calls.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use parking_lot::{Mutex, MutexGuard};
use vfs::Node;
use zerocopy::IntoBytes;

use super::abi;
use super::program::Program;
use super::stub::Stub;
use crate::abi::numbers::register;
use crate::abi::{Address, Fd};
use crate::fd::copy_up;
use crate::host::page_size;
use crate::task::{Image, NextStep, PendingCall, Reply, Task};

pub struct PendingExec {
    /// The descriptor of the stub, until the kernel has executed it.
    stub: Option<Fd>,
    /// `None` for init.
    program: Option<Box<Program>>,
}

fn pending_of(task: &Task) -> MutexGuard<'_, Option<PendingExec>> {
    task.locals.get::<Mutex<Option<PendingExec>>>().lock()
}

impl PendingExec {
    pub fn new(stub: Fd, program: Box<Program>) -> Self {
        Self { stub: Some(stub), program: Some(program) }
    }

    pub fn of_init(stub: &Stub) -> Self {
        Self { stub: Some(Fd(stub.as_fd().as_raw_fd())), program: None }
    }

    pub fn attach_to(self, task: &Task) {
        let earlier = pending_of(task).replace(self);
        drop(earlier);
    }

    pub fn take_from(task: &Task) -> Option<Self> {
        pending_of(task).take()
    }

    /// Whether the task is expected to execute `stub`.
    pub fn awaits(task: &Task, stub: Fd) -> bool {
        pending_of(task).as_ref().is_some_and(|pending| pending.stub == Some(stub))
    }

    /// The stub has started in `task`.
    pub fn started(self, task: &Task, call_site: u64, stack: u64) {
        let program = self.program.as_ref().map(|program| program.file.clone());
        let low_page = self.program.as_ref().and_then(|it| it.plan.program.low_page(page_size()));
        let image = Image { program, call_site: Some(call_site), stack, low_page };
        task.process.set_image(Arc::new(image));
        task.set_identity(task.identity().after_exec());
        copy_up::update_stale(task);
        Self { stub: None, ..self }.attach_to(task);
    }
}

/// Answers [`abi::LOAD`]. `starting` is told of a program that is about to be mapped.
pub fn load(
    call: &PendingCall,
    stub: &Stub,
    answer: Address,
    starting: impl FnOnce(&Node),
) -> Result<Reply> {
    let pending = pending_of(call.task).take_if(|pending| pending.stub.is_none());
    let (plan, text) = match pending.ok_or(Errno::EINVAL)?.program {
        None => (abi::Plan { action: abi::BE_INIT, ..Default::default() }, Vec::new()),
        Some(mut program) if !program.script_words.is_empty() => {
            let words = std::mem::take(&mut program.script_words);
            let stub = call.add_descriptor(stub, true)?;
            PendingExec::new(stub, program).attach_to(call.task);
            let plan = abi::Plan {
                action: abi::RUN_SCRIPT,
                word_count: words.len() as u64,
                stub_descriptor: register(stub.0),
                ..Default::default()
            };
            (plan, words.join(&0))
        }
        Some(program) => {
            let Program { mut plan, content, interpreter, path, file, .. } = *program;
            starting(&file.0.node);
            call.prepare_for(NextStep::AddDescriptor);
            plan.program.descriptor = register(call.add_descriptor(content, true)?.0);
            if let Some(interpreter) = interpreter {
                plan.interpreter.descriptor = register(call.add_descriptor(interpreter, true)?.0);
            }
            plan.page_size = page_size();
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
