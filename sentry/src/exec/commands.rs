//! The commands that the runner asks for: handed to init, followed, and reported on.
//!
//! Init forks a session leader for each, and the leader forks the command.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use nix::Result;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, Pid, getpgid};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use vfs::{Kind, Node};

use super::{abi, launch_block};
use crate::abi::numbers::low_i32;
use crate::call::{Address, AtFlags, Call, Fd, Reply, encode};
use crate::host::{Notification, send_signal};
use crate::protocol::{Command, CommandId, Event, Exit, StartFailure};
use crate::sandbox::Sandbox;
use crate::tasks::{FsState, Role, Task};

const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";
const SHELL: &[u8] = b"/bin/sh";

#[derive(Default)]
pub struct Commands(Mutex<State>);

#[derive(Default)]
struct State {
    idle_init: Option<(Arc<Task>, Notification)>,
    queue: VecDeque<(CommandId, Command, Vec<OwnedFd>)>,
    /// The command that init is forking a leader for.
    forking: Option<CommandId>,
    /// Those whose end has not been reported.
    unfinished: FxHashMap<CommandId, Progress>,
}

enum Progress {
    /// With the signals that came too early.
    Starting(Vec<i32>),
    Running(Arc<Task>),
}

impl Commands {
    pub fn start(
        &self,
        sandbox: &'static Sandbox,
        id: CommandId,
        command: Command,
        stdio: Vec<OwnedFd>,
    ) {
        sandbox.limiter.wait_for_kills();
        let mut state = self.0.lock();
        state.unfinished.insert(id, Progress::Starting(Vec::new()));
        state.queue.push_back((id, command, stdio));
        drop(state);
        sandbox.limiter.wake();
        self.hand_over(sandbox);
    }

    pub fn have_all_ended(&self) -> bool {
        self.0.lock().unfinished.is_empty()
    }

    pub fn signal(&self, id: CommandId, signal: i32, group: bool) {
        let send = |pid: Pid| match group {
            true => send_signal(Pid::from_raw(-getpgid(Some(pid))?.as_raw()), signal),
            false => send_signal(pid, signal),
        };
        match self.0.lock().unfinished.get_mut(&id) {
            Some(Progress::Starting(early)) => early.push(signal),
            Some(Progress::Running(task)) => _ = task.while_alive(send),
            None => {}
        }
    }

    pub(super) fn answer_init(&self, call: &Call, question: u64, argument: u64) -> Result<Reply> {
        let (id, failure) = match (question, call.task.process.role) {
            (abi::NEXT_COMMAND, Role::Init) => return Ok(Reply::Later(Self::init_is_idle)),
            (abi::NO_PROCESS, Role::Init) => {
                (self.0.lock().forking.take(), StartFailure::Process as fn(_) -> _)
            }
            // Once the command has a program, these words are no longer the stub's.
            _ if call.task.process.image().program.is_some() => return Err(Errno::EINVAL),
            (abi::NO_PROCESS, Role::SessionLeader(id) | Role::Command(id)) => {
                (Some(id), StartFailure::Process as _)
            }
            (abi::NO_PROGRAM, Role::Command(id)) => (Some(id), StartFailure::Program as _),
            _ => return Err(Errno::EINVAL),
        };
        id.inspect(|&id| self.not_started(call.sandbox, id, failure(low_i32(argument))));
        Ok(Reply::OK)
    }

    fn init_is_idle(sandbox: &'static Sandbox, init: Arc<Task>, question: Notification) {
        sandbox.commands.0.lock().idle_init = Some((init, question));
        sandbox.commands.hand_over(sandbox);
    }

    fn hand_over(&self, sandbox: &'static Sandbox) {
        let mut state = self.0.lock();
        let wanted = !state.queue.is_empty();
        let Some((init, question)) = state.idle_init.take_if(|_| wanted) else { return };
        let Some((id, command, stdio)) = state.queue.pop_front() else { return };
        drop(state);
        match equip(&Call::new(sandbox, &init, &question, &|| {}), &command, stdio) {
            Ok(()) => {
                self.0.lock().forking = Some(id);
                sandbox.listener.answer(question, 0);
            }
            Err(failure) => {
                self.not_started(sandbox, id, failure);
                sandbox.listener.answer(question, encode(Err(Errno::EAGAIN)));
            }
        }
    }

    fn not_started(&self, sandbox: &Sandbox, id: CommandId, failure: StartFailure) {
        self.finish(sandbox, id, &Event::NotStarted(id, failure));
    }

    fn finish(&self, sandbox: &Sandbox, id: CommandId, event: &Event) {
        let unreported = self.0.lock().unfinished.remove(&id).is_some();
        if unreported {
            sandbox.report(event);
        }
    }

    pub fn is_forking(&self) -> bool {
        self.0.lock().forking.is_some()
    }

    pub fn role_of_child(&self, parent: Role) -> Role {
        match parent {
            Role::Init => {
                self.0.lock().forking.take().map_or(Role::Descendant, Role::SessionLeader)
            }
            Role::SessionLeader(id) => Role::Command(id),
            Role::Command(_) | Role::Descendant => Role::Descendant,
        }
    }

    /// Also called when a thread has become its process's leader.
    pub fn born(&self, task: &Arc<Task>) {
        let (Role::Command(id), true) = (task.process.role, task.is_leader()) else { return };
        let mut state = self.0.lock();
        let Some(progress) = state.unfinished.get_mut(&id) else { return };
        if let Progress::Starting(early) =
            std::mem::replace(progress, Progress::Running(task.clone()))
        {
            early.into_iter().for_each(|signal| _ = send_signal(task.tid, signal));
        }
    }

    pub fn stopped(&self, sandbox: &Sandbox, role: Role, signal: i32) {
        if let Role::Command(id) = role {
            sandbox.report(&Event::Stopped(id, signal));
        }
    }

    pub fn ended(&self, sandbox: &Sandbox, role: Role, exit: Exit) {
        let is_starting =
            |id| matches!(self.0.lock().unfinished.get(&id), Some(Progress::Starting(_)));
        match role {
            Role::Command(id) => {
                // Whoever learns of the end may at once read the changes or the log.
                _ = sandbox.vfs.flush();
                crate::audit::flush(sandbox);
                self.finish(sandbox, id, &Event::Exited(id, exit));
            }
            Role::SessionLeader(id) if is_starting(id) => {
                self.not_started(sandbox, id, StartFailure::Process(libc::ESRCH));
            }
            Role::Init => sandbox.fail(format!(
                "the sandbox's first process ended ({exit:?}). If that was at once, this host \
                 forbids executing a memory file, or its outer filter refuses a call that usrun needs"
            )),
            Role::SessionLeader(_) | Role::Descendant => {}
        }
    }
}

/// Gives init all that the command is to inherit.
fn equip(
    init: &Call,
    command: &Command,
    stdio: Vec<OwnedFd>,
) -> std::result::Result<(), StartFailure> {
    let cwd = find(init, command.cwd.as_bytes(), Kind::Directory, Errno::ENOTDIR);
    let cwd = cwd.map_err(|errno| StartFailure::WorkingDirectory(errno as i32))?;
    *init.task.fs() = FsState { cwd, umask: command.umask & 0o777 };

    let program = |errno| StartFailure::Program(errno as i32);
    let path = search(init, command).map_err(program)?;
    let shell = (command.file_op.is_none() && is_text(init, &path)).then_some(SHELL);
    let space = Address(init.args()[2]);
    let block = launch_block::lay_out(space.0, &path, shell, command).map_err(program)?;

    let process = |errno| StartFailure::Process(errno as i32);
    init.memory().write_bytes(space, &block).map_err(process)?;
    let stdio: [OwnedFd; 3] = stdio.try_into().map_err(|_| process(Errno::EBADF))?;
    for (number, file) in (0..).zip(stdio) {
        init.sandbox.files.inherit(&file).map_err(process)?;
        init.sandbox.terminals.adopt_if_terminal(init, file.as_fd());
        init.set_descriptor(Fd(number), file.as_fd(), false).map_err(process)?;
    }
    Ok(())
}

/// The searchable directory or executable file at `path`.
fn find(init: &Call, path: &[u8], kind: Kind, otherwise: Errno) -> Result<Node> {
    let node = init.lookup_as(&init.caller(), Fd::CWD, path.into(), AtFlags::empty())?;
    if node.kind() != kind {
        return Err(otherwise);
    }
    init.vfs().access(&init.caller(), &node, AccessFlags::X_OK).map(|()| node)
}

/// Finds the program as a shell would.
fn search(init: &Call, command: &Command) -> Result<Vec<u8>> {
    let name = command.args.first().map(|name| name.as_bytes()).filter(|name| !name.is_empty());
    let name = name.ok_or(Errno::ENOENT)?;
    if name.contains(&b'/') || command.file_op.is_some() {
        return Ok(name.into());
    }
    let folders = command.env.iter().find_map(|entry| entry.as_bytes().strip_prefix(b"PATH="));
    let mut failure = Errno::ENOENT;
    for folder in folders.unwrap_or(DEFAULT_PATH).split(|&byte| byte == b':') {
        let folder = if folder.is_empty() { b"." } else { folder };
        let path = [folder, b"/", name].concat();
        match find(init, &path, Kind::File, Errno::ENOENT) {
            Ok(_) => return Ok(path),
            // A folder that cannot be searched says nothing about this program.
            Err(Errno::EACCES) if find(init, folder, Kind::Directory, Errno::ENOTDIR).is_ok() => {
                failure = Errno::EACCES;
            }
            Err(errno) if crate::files::is_shortage(errno) => return Err(errno),
            Err(_) => {}
        }
    }
    Err(failure)
}

/// Whether the shell could take the file for a script. Shells, too, go by a NUL near the start.
fn is_text(init: &Call, path: &[u8]) -> bool {
    let mut head = [0; 80];
    let length = find(init, path, Kind::File, Errno::EACCES)
        .and_then(|node| crate::files::open_to_execute(init, &node))
        .and_then(|file| nix::sys::uio::pread(file, &mut head, 0));
    length.is_ok_and(|length| !head[..length].contains(&0))
}
