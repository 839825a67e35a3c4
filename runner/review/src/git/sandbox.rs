//! Running git in a sandbox, which the caller knows how to start.

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use bstr::ByteSlice;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use vfs::View;

use super::{Failure, Outcome};

/// The most that is read of one command's output.
const LARGEST_OUTPUT: u64 = 128 << 20;
/// The most that is read of its complaints.
const LARGEST_COMPLAINTS: u64 = 1 << 16;
const LONGEST_COMPLAINT: usize = 300;

/// With these, git starts no other program by itself, fetches nothing and believes no stand-in
/// for an object.
const SETTINGS: [&str; 7] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.fsync=none",
    "gc.auto=0",
    "maintenance.auto=false",
    "protocol.allow=never",
    "splitIndex.sharedIndexExpire=never",
];
const VARIABLES: [&str; 5] = [
    "GIT_ALLOW_PROTOCOL=",
    "GIT_NO_LAZY_FETCH=1",
    "GIT_NO_REPLACE_OBJECTS=1",
    "GIT_OPTIONAL_LOCKS=0",
    "LC_ALL=C",
];

/// Starts sandboxes that have the host's git and no network.
pub trait Launcher: std::fmt::Debug + Send + Sync {
    /// Starts one with a new overlay in `store`, after `adjust` has added to its view. The error
    /// is of kind `NotFound` if there is no git or no sentry.
    fn launch(
        &self,
        store: &Path,
        adjust: &mut dyn FnMut(&mut View),
    ) -> io::Result<Box<dyn Sandbox>>;

    /// Whether the host's repositories are the user's own, so that they may name other folders.
    fn trusts_repositories(&self) -> bool;
}

/// A sandbox that a [`Launcher`] started. Dropping it ends it.
pub trait Sandbox {
    /// Runs git with these arguments and further variables, and returns its exit status.
    fn git(
        &mut self,
        args: Vec<OsString>,
        variables: Vec<OsString>,
        folder: &Path,
        stdio: [&File; 3],
    ) -> io::Result<i32>;

    /// Ends it, and waits until its overlay is written out.
    fn stop(&mut self) -> io::Result<()>;
}

/// A sandbox, shared by the commands that run in it one after another.
pub struct Git {
    sandbox: RefCell<Box<dyn Sandbox>>,
    /// An empty folder, which stands in for a work tree.
    empty: PathBuf,
    /// Its overlay, and what it sees.
    pub store: PathBuf,
    pub view: View,
}

impl Git {
    pub fn new(sandbox: Box<dyn Sandbox>, empty: PathBuf, store: PathBuf, view: View) -> Git {
        Git { sandbox: RefCell::new(sandbox), empty, store, view }
    }

    pub fn stop(&self) -> Outcome<()> {
        Ok(self.sandbox.borrow_mut().stop()?)
    }

    /// A command that belongs to no repository.
    pub fn command(&self, args: &[&str]) -> Command<'_> {
        Command {
            git: self,
            settings: SETTINGS.to_vec(),
            args: args.iter().map(Into::into).collect(),
            variables: VARIABLES.iter().map(Into::into).collect(),
            work_tree: None,
            input: Vec::new(),
            files: [None, None],
        }
    }

    pub fn repository(&self, git_dir: impl Into<PathBuf>) -> Repository<'_> {
        Repository { git: self, git_dir: git_dir.into(), variables: Vec::new() }
    }
}

/// A git folder in a sandbox.
#[derive(Clone)]
pub struct Repository<'a> {
    pub git: &'a Git,
    pub git_dir: PathBuf,
    variables: Vec<(&'static str, OsString)>,
}

impl<'a> Repository<'a> {
    /// The same, with a variable for each of its commands.
    pub fn with(mut self, name: &'static str, value: impl Into<OsString>) -> Repository<'a> {
        self.variables.retain(|(known, _)| *known != name);
        self.variables.push((name, value.into()));
        self
    }

    /// The linked worktree of this name, or for the empty name the main one.
    pub fn worktree(&self, name: &[u8]) -> Repository<'a> {
        Repository { git_dir: super::worktree_dir(&self.git_dir, name), ..self.clone() }
    }

    pub fn command(&self, args: &[&str]) -> Command<'a> {
        let command = self.git.command(args).variable("GIT_DIR", &self.git_dir);
        (self.variables.iter())
            .fold(command, |command, (name, value)| command.variable(name, value))
            .work_tree(&self.git.empty)
    }

    /// A command on a scratch index, which is neither split nor sparse.
    pub fn plain_command(&self, args: &[&str], index: &Path) -> Command<'a> {
        let plain = ["core.splitIndex=false", "core.sparseCheckout=false", "index.sparse=false"];
        self.command(args).settings(&plain).variable("GIT_INDEX_FILE", index)
    }
}

#[must_use]
pub struct Command<'a> {
    git: &'a Git,
    settings: Vec<&'static str>,
    args: Vec<OsString>,
    variables: Vec<OsString>,
    work_tree: Option<PathBuf>,
    input: Vec<u8>,
    files: [Option<File>; 2],
}

pub struct Output {
    pub code: i32,
    pub stdout: Vec<u8>,
    /// Its first line that is no mere hint.
    pub complaint: String,
}

impl Command<'_> {
    pub fn arg(mut self, arg: impl AsRef<[u8]>) -> Self {
        self.args.push(OsStr::from_bytes(arg.as_ref()).into());
        self
    }

    pub fn args(self, args: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        args.into_iter().fold(self, Self::arg)
    }

    pub fn path(self, path: &Path) -> Self {
        self.arg(path.as_os_str().as_bytes())
    }

    pub fn settings(mut self, settings: &[&'static str]) -> Self {
        self.settings.extend(settings);
        self
    }

    pub fn variable(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.push([name.as_ref(), value.as_ref()].join(OsStr::new("=")));
        self
    }

    pub fn work_tree(self, folder: &Path) -> Self {
        Command { work_tree: Some(folder.to_owned()), ..self }
    }

    /// Adds to its input each of `items`, followed by `end`.
    pub fn input(mut self, items: impl IntoIterator<Item = impl AsRef<[u8]>>, end: &str) -> Self {
        for item in items {
            self.input.extend([item.as_ref(), end.as_bytes()].concat());
        }
        self
    }

    pub fn read_from(mut self, file: File) -> Self {
        self.files[0] = Some(file);
        self
    }

    pub fn write_to(mut self, file: File) -> Self {
        self.files[1] = Some(file);
        self
    }

    /// Runs it. Only a fault of the host is an error.
    pub fn attempt(mut self) -> Outcome<Output> {
        let memory = || {
            memfd_create(c"git", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)
                .map(File::from)
        };
        let (mut stdin, mut stdout, mut stderr) = (memory()?, memory()?, memory()?);
        // A few trees can stand for billions of paths. Writes past these ends fail.
        for (file, size) in [(&stdout, LARGEST_OUTPUT), (&stderr, LARGEST_COMPLAINTS)] {
            file.set_len(size)?;
            fcntl(file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_GROW))?;
        }
        stdin.write_all(&self.input).and_then(|()| stdin.rewind())?;
        if let Some(folder) = self.work_tree.clone() {
            self = self.variable("GIT_WORK_TREE", folder);
        }
        let settings = self.settings.iter().flat_map(|setting| ["-c".into(), setting.into()]);
        let [from, to] = self.files.each_ref().map(Option::as_ref);
        let (name, start) = (self.args[0].clone(), Instant::now());
        let code = self.git.sandbox.borrow_mut().git(
            settings.chain(self.args).collect(),
            self.variables,
            self.work_tree.as_ref().unwrap_or(&self.git.empty),
            [from.unwrap_or(&stdin), to.unwrap_or(&stdout), &stderr],
        )?;

        tracing::debug!(code, time = ?start.elapsed(), "git {}", name.display());
        let read = |file: &mut File| {
            let (length, mut bytes) = (file.stream_position()?, Vec::new());
            file.rewind().and_then(|()| file.take(length).read_to_end(&mut bytes)).map(|_| bytes)
        };
        if code != 0 && stdout.stream_position()? > LARGEST_OUTPUT / 2 {
            return Err(Failure::Refused("git's answer is longer than 128 MiB".to_owned()));
        }
        let (stdout, stderr) = (read(&mut stdout)?, read(&mut stderr)?);
        if ["No space left on device", "Disk quota exceeded"]
            .iter()
            .any(|it| stderr.contains_str(it))
        {
            return Err(nix::errno::Errno::ENOSPC.into());
        }
        let is_grave = |line: &&[u8]| line.starts_with(b"error") || line.starts_with(b"fatal");
        let line = stderr.lines().find(is_grave).or_else(|| stderr.lines().next());
        Ok(Output {
            code,
            stdout,
            complaint: line.unwrap_or_default().chars().take(LONGEST_COMPLAINT).collect(),
        })
    }

    /// Runs it, and returns its output if it succeeds.
    pub fn output(self) -> Outcome<Vec<u8>> {
        let name = self.args[0].to_string_lossy().into_owned();
        match self.attempt()? {
            Output { code: 0, stdout, .. } => Ok(stdout),
            Output { complaint, .. } => Err(Failure::Refused(format!("git {name}: {complaint}"))),
        }
    }

    pub fn run(self) -> Outcome<()> {
        self.output().map(drop)
    }

    /// For a command that prints one line.
    pub fn line(self) -> Outcome<String> {
        Ok(self.output()?.trim_ascii().to_str_lossy().into_owned())
    }

    /// For a command that answers with its exit status.
    pub fn succeeds(self) -> Outcome<bool> {
        Ok(self.attempt()?.code == 0)
    }
}

/// The items of output that ends each with a NUL.
pub fn fields(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output
        .split_inclusive(|&byte| byte == 0)
        .map(|field| field.strip_suffix(b"\0").unwrap_or(field))
}
