//! From the file that a guest executes to the program that will run, through any `#!` lines.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use nix::sys::uio::pread;
use nix::unistd::AccessFlags;
use vfs::{Dentry, Kind, WriteDenial};

use super::abi::{self, Plan};
use super::elf::{self, Elf};
use super::script;
use crate::abi::numbers::to_usize;
use crate::abi::{AtFlags, Fd};
use crate::fd::{self, Files};
use crate::task::PendingCall;

/// A script's interpreter may be a script, to this depth, as on Linux.
const MAX_SCRIPTS: usize = 5;
/// Holds the headers of nearly every program, so that one read is enough.
const HEAD: usize = 1024;

/// A checked program, ready for the stub.
pub struct Program {
    pub plan: Plan,
    pub file: (Dentry, Arc<WriteDenial>),
    pub content: OwnedFd,
    pub interpreter: Option<OwnedFd>,
    /// The path that the guest executed.
    pub path: Vec<u8>,
    /// For a script, what replaces the first argument.
    pub script_words: Vec<Vec<u8>>,
}

struct Executable {
    dentry: Dentry,
    content: OwnedFd,
    head: Vec<u8>,
    size: u64,
}

impl Executable {
    fn open(files: &'static Files, call: &PendingCall, dentry: Dentry) -> Result<Self> {
        let node = &dentry.node;
        match node.kind() {
            Kind::File => files.vfs().access(&call.caller(), node, AccessFlags::X_OK)?,
            Kind::Symlink => return Err(Errno::ELOOP),
            _ => return Err(Errno::EACCES),
        }
        let content = fd::open_to_execute(files, call, node)?;
        let mut head = vec![0; HEAD];
        let length = pread(&content, &mut head, 0)?;
        head.truncate(length);
        let size = nix::sys::stat::fstat(&content)?.st_size.cast_unsigned();
        Ok(Self { dentry, content, head, size })
    }

    fn at(files: &'static Files, call: &PendingCall, path: &[u8]) -> Result<Self> {
        Self::open(files, call, files.lookup_program(call, Fd::CWD, path.into(), AtFlags::empty())?)
    }

    fn elf(&self) -> Result<Elf> {
        let read = |offset: u64, length: usize| {
            if let Some(bytes) =
                self.head.get(to_usize(offset)..).and_then(|rest| rest.get(..length))
            {
                return Ok(bytes.to_vec());
            }
            let mut bytes = vec![0; length];
            let whole = pread(&self.content, &mut bytes, offset.cast_signed())? == length;
            whole.then_some(bytes).ok_or(Errno::EIO)
        };
        elf::parse(read, self.size)
    }
}

/// Checks `dentry` for execution. `path` is how the guest named it, and `reachable` says whether a
/// script's interpreter could open it by that name.
pub fn prepare(
    files: &'static Files,
    call: &PendingCall,
    dentry: Dentry,
    path: Vec<u8>,
    reachable: bool,
) -> Result<Box<Program>> {
    let mut file = Executable::open(files, call, dentry)?;
    let mut script_words = Vec::new();
    for depth in 0.. {
        let Some(line) = script::parse(&file.head)? else { break };
        if depth == MAX_SCRIPTS {
            return Err(Errno::ELOOP);
        } else if !reachable {
            return Err(Errno::ENOENT);
        } else if depth == 0 {
            script_words.push(path.clone());
        }
        script_words
            .splice(..0, [line.interpreter].into_iter().chain(line.argument).map(Vec::from));
        file = Executable::at(files, call, line.interpreter)?;
    }

    let elf = file.elf()?;
    let (action, executable_stack) = (abi::RUN_PROGRAM, elf.executable_stack.into());
    let mut plan = Plan { action, executable_stack, program: elf.object, ..Plan::default() };
    let base_name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    plan.name.iter_mut().take(15).zip(base_name).for_each(|(slot, &byte)| *slot = byte);
    let interpreter = elf.interpreter.map(|path| Executable::at(files, call, &path)).transpose()?;
    if let Some(interpreter) = &interpreter {
        plan.interpreter = interpreter.elf().map_err(|_| Errno::ELIBBAD)?.object;
    }
    let (denial, interpreter) =
        (Arc::new(file.dentry.node.deny_write()), interpreter.map(|file| file.content));
    let (content, file) = (file.content, (file.dentry, denial));
    Ok(Box::new(Program { plan, file, content, interpreter, path, script_words }))
}
