//! A command to run in a sandbox, and how it becomes a request to the sentry.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sentry::protocol;
use serde::{Deserialize, Serialize};
use tokio::net::unix::pipe;

use crate::error::{Context, Error, Result};
use crate::image::User;
use crate::text::display;

/// A program with its arguments, variables and descriptors.
#[derive(Debug)]
#[must_use]
pub struct Command {
    pub(super) settings: Settings,
    stdio: [Stdio; 3],
}

/// All of a [`Command`] but its descriptors.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Settings {
    pub(super) args: Vec<OsString>,
    /// On top of the sandbox's. `None` unsets.
    variables: BTreeMap<OsString, Option<OsString>>,
    working_folder: Option<OsString>,
    umask: u32,
    ignored_signals: u64,
    pub(super) file_op: Option<protocol::FileOp>,
    user: Option<protocol::UserIds>,
}

#[derive(Debug, Default)]
enum Stdio {
    #[default]
    Null,
    Piped,
    Given(OwnedFd),
}

/// The caller's ends of a command's pipes.
#[derive(Default)]
pub(super) struct Pipes {
    pub(super) stdin: Option<pipe::Sender>,
    pub(super) stdout: Option<pipe::Receiver>,
    pub(super) stderr: Option<pipe::Receiver>,
}

impl Command {
    /// The first of `args` names the program, and is searched in the guest's PATH. Descriptors
    /// 0 to 2 are `/dev/null` unless they are set or piped.
    ///
    /// None may be a socket or a folder. A terminal becomes the command's controlling terminal,
    /// so pass only a pseudo-terminal made for it.
    pub fn new(args: impl IntoIterator<Item = impl Into<OsString>>) -> Command {
        let settings = Settings {
            args: args.into_iter().map(Into::into).collect(),
            variables: BTreeMap::new(),
            working_folder: None,
            umask: 0o022,
            ignored_signals: 0,
            file_op: None,
            user: None,
        };
        Command { settings, stdio: Default::default() }
    }

    /// Sets a variable on top of the sandbox's. It changes nothing about what is visible.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Command {
        self.settings.variables.insert(name.into(), Some(value.into()));
        self
    }

    /// Leaves out one of the sandbox's variables.
    pub fn env_remove(mut self, name: impl Into<OsString>) -> Command {
        self.settings.variables.insert(name.into(), None);
        self
    }

    /// Where it starts, as a path inside the sandbox. A relative one starts at the sandbox's
    /// working folder.
    pub fn working_folder(mut self, folder: impl Into<PathBuf>) -> Command {
        self.settings.working_folder = Some(folder.into().into());
        self
    }

    /// Runs it as `user`, in a sandbox whose commands are otherwise [root](super::Builder::root).
    /// It sets no variable.
    pub fn user(mut self, user: &User) -> Command {
        let User { uid, gid, ref groups, .. } = *user;
        self.settings.user = Some(protocol::UserIds { uid, gid, groups: groups.clone() });
        self
    }

    /// Sets descriptor 0.
    pub fn stdin(self, descriptor: impl Into<OwnedFd>) -> Command {
        self.with(0, Stdio::Given(descriptor.into()))
    }

    /// Sets descriptor 1.
    pub fn stdout(self, descriptor: impl Into<OwnedFd>) -> Command {
        self.with(1, Stdio::Given(descriptor.into()))
    }

    /// Sets descriptor 2.
    pub fn stderr(self, descriptor: impl Into<OwnedFd>) -> Command {
        self.with(2, Stdio::Given(descriptor.into()))
    }

    /// Makes descriptor 0 a pipe from [`Process::stdin`](super::Process::stdin). A command with
    /// a pipe must be spawned on a tokio runtime.
    pub fn pipe_stdin(self) -> Command {
        self.with(0, Stdio::Piped)
    }

    /// Makes descriptor 1 a pipe to [`Process::stdout`](super::Process::stdout).
    pub fn pipe_stdout(self) -> Command {
        self.with(1, Stdio::Piped)
    }

    /// Makes descriptor 2 a pipe to [`Process::stderr`](super::Process::stderr).
    pub fn pipe_stderr(self) -> Command {
        self.with(2, Stdio::Piped)
    }

    /// Sets the file mode creation mask, by default 022.
    pub fn umask(mut self, mask: u32) -> Command {
        self.settings.umask = mask;
        self
    }

    /// Starts it with these signals ignored, as `nohup` does. Bit N-1 stands for signal N.
    pub fn ignore_signals(mut self, mask: u64) -> Command {
        self.settings.ignored_signals = mask;
        self
    }

    fn with(mut self, number: usize, stdio: Stdio) -> Command {
        self.stdio[number] = stdio;
        self
    }

    /// Its settings, its descriptors 0 to 2, and the other ends of those that are piped.
    pub(super) fn open(self) -> Result<(Settings, [OwnedFd; 3], Pipes)> {
        self.settings.check()?;
        let mut pipes = Pipes::default();
        let [stdin, stdout, stderr] = self.stdio;
        let to_guest = |ours: &mut Option<pipe::Sender>| {
            let (reader, writer) = io::pipe()?;
            *ours = Some(pipe::Sender::from_owned_fd(writer.into())?);
            Ok(reader.into())
        };
        let from_guest = |ours: &mut Option<pipe::Receiver>| {
            let (reader, writer) = io::pipe()?;
            *ours = Some(pipe::Receiver::from_owned_fd(reader.into())?);
            Ok(writer.into())
        };
        let descriptors = [
            stdin.open(|| to_guest(&mut pipes.stdin))?,
            stdout.open(|| from_guest(&mut pipes.stdout))?,
            stderr.open(|| from_guest(&mut pipes.stderr))?,
        ];
        Ok((self.settings, descriptors, pipes))
    }
}

impl Stdio {
    fn open(self, pipe: impl FnOnce() -> io::Result<OwnedFd>) -> Result<OwnedFd> {
        match self {
            Stdio::Given(descriptor) => Ok(descriptor),
            Stdio::Piped => pipe().to("make a pipe"),
            Stdio::Null => {
                let null = File::options().read(true).write(true).open("/dev/null");
                Ok(null.at("open", "/dev/null")?.into())
            }
        }
    }
}

impl Settings {
    fn check(&self) -> Result<()> {
        let refuse = |problem: String| Err(Error::BadOption(problem));
        let is_bad_name = |name: &&OsString| name.is_empty() || name.as_bytes().contains(&b'=');
        let values = self.variables.values().flatten();
        let mut texts =
            self.args.iter().chain(self.variables.keys()).chain(values).chain(&self.working_folder);
        if self.args.is_empty() {
            refuse("the command is empty".to_owned())
        } else if let Some(name) = self.variables.keys().find(is_bad_name) {
            refuse(format!("'{}' cannot name a variable", display(name)))
        } else if texts.any(|text| text.as_bytes().contains(&0)) {
            refuse("a command's arguments, variables and folder cannot hold a NUL byte".to_owned())
        } else {
            Ok(())
        }
    }

    /// The request for a sandbox with these `variables`, whose commands start in `folder`.
    pub(super) fn request(
        self,
        variables: &BTreeMap<OsString, OsString>,
        folder: &Path,
        stdio: &[OwnedFd],
    ) -> protocol::Command {
        let mut own = self.variables;
        if self.working_folder.is_some() {
            // Unset the sandbox's PWD, which would be wrong here. A shell sets it again.
            own.entry("PWD".into()).or_default();
        }
        let inherited = variables.iter().filter(|(name, _)| !own.contains_key(*name));
        let set = own.iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
        let assignment =
            |(name, value): (&OsString, &OsString)| [&**name, value].join(OsStr::new("="));
        protocol::Command {
            args: self.args,
            env: inherited.chain(set).map(assignment).collect(),
            cwd: self.working_folder.map_or(folder.into(), |own| folder.join(own).into()),
            umask: self.umask,
            ignored_signals: self.ignored_signals,
            file_op: self.file_op,
            user: self.user,
            terminal: (0..).zip(stdio).find(|(_, fd)| fd.is_terminal()).map(|(number, _)| number),
        }
    }
}
