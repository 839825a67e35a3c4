//! The commands that the runner asks for: handed to init, followed, and reported on.
//!
//! Init forks a session leader for each, and the leader forks the command.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, OnceLock};

use nix::Result;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, Pid, getpgid};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use vfs::{Kind, Node};

use super::{abi, launch_block};
use crate::abi::numbers::low_i32;
use crate::abi::{Address, Fd, encode};
use crate::fd::{self, Files};
use crate::host::{is_shortage, send_signal};
use crate::platform::Notification;
use crate::protocol::{Command, CommandId, Event, Exit, Runner, StartFailure};
use crate::task::{
    Capability, FsState, Identity, PendingCall, Platform, Reply, Role, Task, Worker,
};

const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";
const SHELL: &[u8] = b"/bin/sh";

pub struct Commands {
    files: &'static Files,
    platform: &'static Platform,
    runner: &'static Runner,
    /// Init's first identity. It takes on that of each command in turn.
    identity: OnceLock<Arc<Identity>>,
    state: Mutex<State>,
}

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
    pub fn new(
        files: &'static Files,
        platform: &'static Platform,
        runner: &'static Runner,
    ) -> Self {
        Self { files, platform, runner, identity: OnceLock::new(), state: Mutex::default() }
    }

    pub fn start(&self, id: CommandId, command: Command, stdio: Vec<OwnedFd>) {
        let mut state = self.state.lock();
        state.unfinished.insert(id, Progress::Starting(Vec::new()));
        state.queue.push_back((id, command, stdio));
        drop(state);
        self.start_next();
    }

    pub fn have_all_ended(&self) -> bool {
        self.state.lock().unfinished.is_empty()
    }

    pub fn signal(&self, id: CommandId, signal: i32, group: bool) {
        let send = |pid: Pid| match group {
            true => send_signal(Pid::from_raw(-getpgid(Some(pid))?.as_raw()), signal),
            false => send_signal(pid, signal),
        };
        match self.state.lock().unfinished.get_mut(&id) {
            Some(Progress::Starting(early)) => early.push(signal),
            Some(Progress::Running(task)) => _ = task.while_alive(send),
            None => {}
        }
    }

    /// Answers a request of init's, or of a process that it made for a command.
    pub fn answer_init(
        &'static self,
        call: &PendingCall,
        request: u64,
        argument: u64,
    ) -> Result<Reply> {
        let (id, failure) = match (request, call.task.process.role) {
            (abi::NEXT_COMMAND, Role::Init) => {
                return Ok(Reply::Later(Box::new(|init, request| {
                    self.state.lock().idle_init = Some((init, request));
                    self.start_next();
                })));
            }
            (abi::NO_PROCESS, Role::Init) => {
                (self.state.lock().forking.take(), StartFailure::Process as fn(_) -> _)
            }
            // Once the command has a program, these words are no longer the stub's.
            _ if call.task.process.image().program.is_some() => return Err(Errno::EINVAL),
            (abi::NO_PROCESS, Role::SessionLeader(id) | Role::Command(id)) => {
                (Some(id), StartFailure::Process as _)
            }
            (abi::NO_PROGRAM, Role::Command(id)) => (Some(id), StartFailure::Program as _),
            _ => return Err(Errno::EINVAL),
        };
        id.inspect(|&id| self.not_started(id, failure(low_i32(argument))));
        Ok(Reply::OK)
    }

    fn start_next(&self) {
        let mut state = self.state.lock();
        let wanted = !state.queue.is_empty();
        let Some((init, request)) = state.idle_init.take_if(|_| wanted) else { return };
        let Some((id, command, stdio)) = state.queue.pop_front() else { return };
        drop(state);
        let mut call = PendingCall::new(self.platform, &init, &request, Worker::NONE);
        let usual = self.identity.get_or_init(|| init.identity());
        match prepare_init(self.files, &mut call, &command, usual, stdio) {
            Ok(()) => {
                self.state.lock().forking = Some(id);
                self.platform.answer(request, 0);
            }
            Err(failure) => {
                self.not_started(id, failure);
                self.platform.answer(request, encode(Err(Errno::EAGAIN)));
            }
        }
    }

    fn not_started(&self, id: CommandId, failure: StartFailure) {
        self.finish(id, &Event::NotStarted(id, failure));
    }

    fn finish(&self, id: CommandId, event: &Event) {
        let unreported = self.state.lock().unfinished.remove(&id).is_some();
        if unreported {
            self.runner.report(event);
        }
    }

    pub fn is_forking(&self) -> bool {
        self.state.lock().forking.is_some()
    }

    pub fn role_of_child(&self, parent: Role) -> Role {
        match parent {
            Role::Init => {
                self.state.lock().forking.take().map_or(Role::Descendant, Role::SessionLeader)
            }
            Role::SessionLeader(id) => Role::Command(id),
            Role::Command(_) | Role::Descendant => Role::Descendant,
        }
    }

    /// Also called when a thread has become its process's leader.
    pub fn born(&self, task: &Arc<Task>) {
        let (Role::Command(id), true) = (task.process.role, task.is_leader()) else { return };
        let mut state = self.state.lock();
        let Some(progress) = state.unfinished.get_mut(&id) else { return };
        if let Progress::Starting(early) =
            std::mem::replace(progress, Progress::Running(task.clone()))
        {
            early.into_iter().for_each(|signal| _ = send_signal(task.tid, signal));
        }
    }

    pub fn stopped(&self, role: Role, signal: i32) {
        if let Role::Command(id) = role {
            self.runner.report(&Event::Stopped(id, signal));
        }
    }

    /// A process with this role has ended.
    pub fn ended(&self, role: Role, exit: Exit) {
        let is_starting =
            |id| matches!(self.state.lock().unfinished.get(&id), Some(Progress::Starting(_)));
        match role {
            Role::Command(id) => self.finish(id, &Event::Exited(id, exit)),
            Role::SessionLeader(id) if is_starting(id) => {
                self.not_started(id, StartFailure::Process(libc::ESRCH));
            }
            Role::Init | Role::SessionLeader(_) | Role::Descendant => {}
        }
    }
}

/// Gives init all that the command is to inherit.
fn prepare_init(
    files: &'static Files,
    init: &mut PendingCall,
    command: &Command,
    usual: &Identity,
    stdio: Vec<OwnedFd>,
) -> std::result::Result<(), StartFailure> {
    init.task.set_identity(match &command.user {
        None => usual.clone(),
        Some(_) if !usual.can(Capability::SetUid) => {
            return Err(StartFailure::Process(libc::EPERM));
        }
        Some(user) => usual.of_user(user.uid, user.gid, &user.groups),
    });
    init.identity = init.task.identity();
    let cwd = find(files, init, command.cwd.as_bytes(), Kind::Directory, Errno::ENOTDIR);
    let cwd = cwd.map_err(|errno| StartFailure::WorkingDirectory(errno as i32))?;
    *init.task.fs() = FsState { cwd, umask: command.umask & 0o777 };

    let program = |errno| StartFailure::Program(errno as i32);
    let path = search(files, init, command).map_err(program)?;
    let shell = (command.file_op.is_none() && is_text(files, init, &path)).then_some(SHELL);
    let space = Address(init.args()[2]);
    let block = launch_block::lay_out(space.0, &path, shell, command).map_err(program)?;

    let process = |errno| StartFailure::Process(errno as i32);
    init.memory().write_bytes(space, &block).map_err(process)?;
    let stdio: [OwnedFd; 3] = stdio.try_into().map_err(|_| process(Errno::EBADF))?;
    for (number, file) in (0..).zip(stdio) {
        files.inherit(init, Fd(number), &file).map_err(process)?;
    }
    Ok(())
}

/// The searchable directory or executable file at `path`.
fn find(
    files: &'static Files,
    init: &PendingCall,
    path: &[u8],
    kind: Kind,
    otherwise: Errno,
) -> Result<Node> {
    let node = files.follow_path(init, path)?;
    if node.kind() != kind {
        return Err(otherwise);
    }
    files.vfs().access(&init.caller(), &node, AccessFlags::X_OK).map(|()| node)
}

/// Finds the program as a shell would.
fn search(files: &'static Files, init: &PendingCall, command: &Command) -> Result<Vec<u8>> {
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
        match find(files, init, &path, Kind::File, Errno::ENOENT) {
            Ok(_) => return Ok(path),
            // A folder that cannot be searched says nothing about this program.
            Err(Errno::EACCES)
                if find(files, init, folder, Kind::Directory, Errno::ENOTDIR).is_ok() =>
            {
                failure = Errno::EACCES;
            }
            Err(errno) if is_shortage(errno) => return Err(errno),
            Err(_) => {}
        }
    }
    Err(failure)
}

/// Whether the shell could take the file for a script. Shells, too, go by a NUL near the start.
fn is_text(files: &'static Files, init: &PendingCall, path: &[u8]) -> bool {
    let mut head = [0; 80];
    let length = find(files, init, path, Kind::File, Errno::EACCES)
        .and_then(|node| fd::open_to_execute(files, init, &node))
        .and_then(|file| nix::sys::uio::pread(file, &mut head, 0));
    length.is_ok_and(|length| !head[..length].contains(&0))
}
