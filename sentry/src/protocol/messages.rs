//! The requests and events of the control socket.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::audit::Note;
use crate::abi::Exit;

/// The runner's own name for one command of the sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CommandId(pub u32);

/// Where the guest can read what it is allowed.
pub const NOTICE_PATH: &str = "/etc/usrun-sandbox.txt";

/// What the sentry needs before it can start anything.
#[derive(Serialize, Deserialize)]
pub struct Config {
    /// The overlay's folder, as `vfs::Vfs::load` takes it. The runner holds its lock.
    pub store: OsString,
    /// What the guest sees of the host.
    pub view: vfs::View,
    /// The paths that the runner copies to the host during the run.
    pub persisted: Vec<OsString>,
    /// The host files that are frozen together when the guest changes one. By default, none.
    pub group: vfs::Group,
    /// The guest's network.
    pub net: netstack::Config,
    /// The text that the guest finds at [`NOTICE_PATH`].
    pub notice: String,
    /// Paths at which the guest finds these texts, which it cannot change.
    pub files: Vec<(String, String)>,
    /// Paths at which the guest finds symlinks to these targets, unless it has a file there.
    pub links: Vec<(String, String)>,
    /// Commands start as uid 0, with no real privilege.
    pub root: bool,
    /// Which calls are reported as [`Event::Trace`].
    pub strace: Strace,
    /// What the sentry itself is to enforce.
    pub limits: Limits,
}

/// Bounds on all the sandbox's commands together.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    /// Bytes of resident memory. Past it, the largest process is killed.
    pub memory: Option<u64>,
    /// Processes, threads and zombies. The next fails with EAGAIN.
    pub tasks: u32,
    /// How many processors' time, 0.01 or more.
    pub processors: Option<f64>,
    /// Bytes in the overlay. Past it, every process is killed.
    pub disk: Option<u64>,
    /// Time from the start. Past it, every process is terminated and then killed.
    pub time: Option<Duration>,
}

/// A limit that was reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    /// [`Limits::memory`].
    Memory,
    /// [`Limits::tasks`].
    Tasks,
    /// [`Limits::disk`].
    Disk,
    /// [`Limits::time`].
    Time,
}

/// Which of the guest's calls are logged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Strace {
    /// None.
    #[default]
    Off,
    /// Those that reach the sentry anyway.
    Served,
    /// All: even the pass rows go through the sentry.
    All,
}

/// A program to start, in a session of its own.
#[derive(Debug, Serialize, Deserialize)]
pub struct Command {
    /// The arguments. The first names the program, and is searched in the `PATH` of `env`.
    pub args: Vec<OsString>,
    /// The whole environment, as `NAME=VALUE`.
    pub env: Vec<OsString>,
    /// The working directory, as a guest path.
    pub cwd: OsString,
    /// The file mode creation mask.
    pub umask: u32,
    /// Signals that start out ignored: bit N-1 stands for signal N, as in `/proc/self/status`.
    pub ignored_signals: u64,
    /// Which of the three descriptors is a pseudo-terminal's slave and becomes the controlling
    /// terminal, with the command as its foreground job.
    pub terminal: Option<u8>,
    /// What to do to the path in the first argument, rather than run a program.
    pub file_op: Option<FileOp>,
    /// Whom it runs as, in place of root. Without [`Config::root`] that gives EPERM.
    pub user: Option<UserIds>,
}

/// The ids that a command starts with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserIds {
    /// Its user.
    pub uid: u32,
    /// Its primary group.
    pub gid: u32,
    /// Its supplementary groups.
    pub groups: Vec<u32>,
}

/// A file operation that a guest process does with no program. It exits with an errno or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileOp {
    /// Copies a regular file to descriptor 1. Any other file but a folder gives EINVAL.
    Read,
    /// Copies descriptor 0 to a regular file, making the folders above it.
    Write {
        /// The permissions to give it.
        mode: Option<u32>,
    },
    /// Writes a folder's entries to descriptor 1, as [records](super::file_record).
    List,
    /// Removes a file or an empty folder.
    Remove,
    /// Writes the records of all below a folder to descriptor 1, with the contents.
    Pack,
    /// Makes the files whose records come on descriptor 0, in a folder whose path ends in a slash.
    Unpack,
}

/// A file in a task's folder of `/proc` that the guest may write.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum TaskFile {
    /// `comm`.
    Name,
    /// `oom_score_adj`.
    OomScore,
}

impl TaskFile {
    /// Its name in that folder.
    pub fn name(self) -> &'static str {
        match self {
            Self::Name => "comm",
            Self::OomScore => "oom_score_adj",
        }
    }
}

/// From the runner to the sentry.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The first message after the handshake. Others may follow without waiting for [`Event::Ready`].
    ///
    /// The sentry holds any descriptor that travels with it, such as a lock, until it exits.
    Configure(Box<Config>),
    /// Starts a command. Three descriptors travel with it: its 0, 1 and 2, none of them a socket
    /// or a directory.
    Spawn(CommandId, Command),
    /// Signals a command.
    Signal {
        /// The command; one that has ended is no error.
        command: CommandId,
        /// The signal's number.
        signal: i32,
        /// Its whole process group, not just its first process.
        group: bool,
    },
    /// For the netstack, with any descriptors that travel with it.
    Net(netstack::FromGateway),
    /// Kills every guest, writes out the journal and exits 0. Closing the socket does the same.
    Shutdown,
    /// Answers [`Event::Open`]. The file travels with it, if it was opened.
    Opened,
    /// Begins an epoch between two calls. [`Event::Done`] answers with the journal's end.
    Pause(Pause),
    /// Changes the files of a guest that stays paused. [`Event::Done`] answers.
    Steps(Vec<(Vec<u8>, vfs::Step)>),
    /// Ends a pause that lasts.
    Resume,
    /// Whether a file in these folders has been open for writing since the last pause.
    AskWritten(Vec<Vec<u8>>),
}

/// What a checkpoint asks of the sentry.
#[derive(Serialize, Deserialize)]
pub struct Pause {
    /// The epoch to begin.
    pub epoch: u64,
    /// The folders that the checkpoint covers.
    pub roots: Vec<Vec<u8>>,
    /// The guest stays paused until [`Request::Resume`].
    pub lasts: bool,
}

/// Why a pause or a step failed.
#[derive(Debug, Serialize, Deserialize)]
pub struct StepFailure {
    /// Where.
    pub path: Vec<u8>,
    /// The cause.
    pub errno: i32,
}

/// From the sentry to the runner.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The sandbox is set up.
    Ready {
        /// False where the kernel lacks Landlock, so that the filter stands alone.
        landlock: bool,
        /// The process that every guest will descend from.
        init: i32,
    },
    /// The sentry cannot go on, and exits. The text names the cause and the way out.
    Failed(String),
    /// The command never ran. No [`Event::Exited`] follows.
    NotStarted(CommandId, StartFailure),
    /// The command's first process was stopped by this signal, as after Ctrl-Z.
    Stopped(CommandId, i32),
    /// The command's first process ended. Others that it started may still run.
    Exited(CommandId, Exit),
    /// A limit was reached for the first time. It is sent before any end that it causes.
    Limit(Limit),
    /// What the guest has done since the last of these.
    Audit(Vec<Note>),
    /// One line of `--strace`, without a newline or control characters.
    Trace(String),
    /// For the gateway, with any descriptors that travel with it.
    Net(netstack::ToGateway),
    /// Asks the runner to open a file.
    Open(Wanted),
    /// Answers [`Request::AskWritten`].
    Written(bool),
    /// Answers [`Request::Pause`] and [`Request::Steps`].
    Done(Result<Option<vfs::store::journal::JournalEnd>, StepFailure>),
    /// A limit has killed processes again. It is sent before any end that it causes.
    Killed(Limit),
}

/// A file that the sentry needs and may not open.
#[derive(Serialize, Deserialize)]
pub enum Wanted {
    /// A file of one of the guest's tasks, for writing.
    OfTask {
        /// The task.
        tid: i32,
        /// The file.
        file: TaskFile,
        /// Whether to open it for reading too.
        also_read: bool,
    },
    /// The host's file or folder at a path that the view shows, for reading.
    Shown(Vec<u8>),
}

/// Why a command never ran, with an errno.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StartFailure {
    /// The program was not found (ENOENT) or could not be executed.
    Program(i32),
    /// The working directory could not be entered.
    WorkingDirectory(i32),
    /// No process could be made, or its descriptors are unfit.
    Process(i32),
}
