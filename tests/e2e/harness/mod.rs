//! A scratch machine for each test: its own home, project and state folder, and its own user.

#![allow(dead_code, reason = "a toolbox; each subject uses a part of it")]

pub mod image;
mod output;
mod pty;
mod server;
mod snapshot;
mod tools;

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::unistd::geteuid;

pub use self::output::{Execute, Output, Running, child_of, eventually};
pub use self::pty::Pty;
pub use self::server::FileServer;
pub use self::snapshot::Snapshot;

/// Makes two tests of each function `fn(&Host)`: as the invoking user, and locked down.
/// After `git:`, only `scripts/test-git` runs the first, since these are many and slow.
macro_rules! scenarios {
    (git: $($name:ident),* $(,)?) => {$(
        scenarios!(@[ignore = "run by scripts/test-git"] $name);
    )*};
    ($($(#[$attribute:meta])* $name:ident),* $(,)?) => {$(
        scenarios!(@[] $(#[$attribute])* $name);
    )*};
    (@[$($first:meta)?] $(#[$attribute:meta])* $name:ident) => {
        mod $name {
            use crate::harness::{Host, User};

            #[test]
            $(#[$first])?
            $(#[$attribute])*
            fn invoking_user() {
                super::$name(&Host::new(User::Invoking));
            }

            #[test]
            $(#[$attribute])*
            fn locked_down() {
                super::$name(&Host::new(User::LockedDown));
            }
        }
    };
}

const NOBODY: u32 = 65534;

/// Who runs a scenario's commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum User {
    /// Whoever runs the tests.
    Invoking,
    /// The same under a default container's filter; in place of root, uid 65534.
    LockedDown,
}

/// The scratch folders of one test, removed when it ends.
pub struct Host {
    pub user: User,
    /// Holds the other three, and is itself out of the guest's view.
    pub root: PathBuf,
    pub home: PathBuf,
    /// Where commands start, and where relative paths do.
    pub project: PathBuf,
    pub state: PathBuf,
}

impl Host {
    pub fn new(user: User) -> Host {
        Host::new_in(user, tools::scratch_folder())
    }

    pub fn new_in(user: User, parent: &Path) -> Host {
        tools::close_inherited_descriptors();
        let root = tempfile::Builder::new().prefix("usrun").tempdir_in(parent).unwrap().keep();
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).unwrap();
        let [home, project, state] = ["home", "project", "state"].map(|name| root.join(name));
        let host = Host { user, root, home, project, state };
        host.give_to_user(&host.root);
        host.make_folder(&host.home);
        host.make_folder(&host.project);
        host
    }

    /// Whether commands run as the real root.
    pub fn is_root(&self) -> bool {
        self.user == User::Invoking && geteuid().is_root()
    }

    /// The binary under test: `$USRUN_BINARY`, or else the one just built.
    pub fn usrun_binary(&self) -> &'static Path {
        tools::usrun()
    }

    /// A native command of this user's, in the project, with a clean environment and no input.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        match self.user {
            User::Invoking => self.prepare(Command::new(program)),
            User::LockedDown => self.locked_down_command(&[], program),
        }
    }

    /// The same under `locked-down` with these options.
    pub fn locked_down_command(&self, options: &[&str], program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(tools::locked_down());
        command.args(options).arg("--").arg(program);
        self.prepare(command)
    }

    /// `usrun` with these arguments, not yet started.
    pub fn usrun_command(&self, args: &[&str]) -> Command {
        let mut command = self.command(self.usrun_binary());
        command.args(args);
        command
    }

    /// `usrun OPTIONS -- bash -c SCRIPT`, not yet started.
    pub fn sandboxed_command(&self, options: &[&str], script: &str) -> Command {
        let mut command = self.usrun_command(options);
        command.args(["--", "bash"]).args(BASH_OPTIONS).arg(script);
        command
    }

    /// Runs `usrun` to its end.
    pub fn usrun(&self, args: &[&str]) -> Output {
        self.usrun_command(args).run()
    }

    /// Runs a bash script in a sandbox. It stops at its first failing command.
    pub fn sandboxed(&self, options: &[&str], script: &str) -> Output {
        self.sandboxed_command(options, script).run()
    }

    /// Runs a bash script without usrun. It stops at its first failing command.
    pub fn native(&self, script: &str) -> Output {
        self.native_command(script).run()
    }

    /// The same, not yet started.
    pub fn native_command(&self, script: &str) -> Command {
        let mut command = self.command("bash");
        command.args(BASH_OPTIONS).arg(script);
        command
    }

    /// Writes a file of the user's, with any missing folders, and returns its absolute path.
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.project.join(path);
        self.make_folder(path.parent().unwrap());
        fs::write(&path, content).unwrap();
        self.give_to_user(&path);
        path
    }

    /// The same for an executable file.
    pub fn write_program(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.write(path, content);
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    /// A host file's text, if it exists.
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        fs::read_to_string(self.project.join(path)).ok()
    }

    /// The home folder and the project as they are now.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::of(&self.root, &[&self.home, &self.project])
    }

    /// The project alone.
    pub fn project_snapshot(&self) -> Snapshot {
        Snapshot::of(&self.root, &[&self.project])
    }

    /// The usual PATH, after a Rust toolchain that this user can run.
    pub fn path_with_rust(&self) -> OsString {
        [tools::rust_toolchain().as_os_str(), &tools::search_path()].join(OsStr::new(":"))
    }

    fn make_folder(&self, folder: &Path) {
        if !folder.exists() {
            self.make_folder(folder.parent().unwrap());
            fs::create_dir(folder).unwrap();
            self.give_to_user(folder);
        }
    }

    fn give_to_user(&self, path: &Path) {
        if self.user == User::LockedDown && geteuid().is_root() {
            lchown(path, Some(NOBODY), Some(NOBODY)).unwrap();
        }
    }

    fn prepare(&self, mut command: Command) -> Command {
        command.current_dir(&self.project).env_clear().envs(FIXED_VARIABLES);
        command.env("PATH", tools::search_path()).env("HOME", &self.home);
        command.env("USRUN_HOME", &self.state).env("GIT_CEILING_DIRECTORIES", &self.root);
        for name in ["RUST_BACKTRACE", "USRUN_LOG", "USRUN_WITHOUT"] {
            command.envs(std::env::var_os(name).map(|value| (name, value)));
        }
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }
}

const BASH_OPTIONS: [&str; 5] = ["--norc", "-e", "-o", "pipefail", "-c"];

/// With these, git makes the same commits in every run.
const FIXED_VARIABLES: [(&str, &str); 8] = [
    ("LANG", "C.UTF-8"),
    ("TERM", "xterm-256color"),
    ("GIT_AUTHOR_NAME", "Test"),
    ("GIT_AUTHOR_EMAIL", "test@example.org"),
    ("GIT_AUTHOR_DATE", "2020-01-01T00:00:00Z"),
    ("GIT_COMMITTER_NAME", "Test"),
    ("GIT_COMMITTER_EMAIL", "test@example.org"),
    ("GIT_COMMITTER_DATE", "2020-01-01T00:00:00Z"),
];

impl Drop for Host {
    fn drop(&mut self) {
        if fs::remove_dir_all(&self.root).is_err() {
            let _ = Command::new("chmod").arg("-R").arg("u+rwX").arg(&self.root).status();
            let _ = fs::remove_dir_all(&self.root);
        }
    }
}

/// How much a test does that finds more the longer it runs: `thorough` under `scripts/test-thorough`.
pub fn effort<T>(quick: T, thorough: T) -> T {
    if std::env::var_os("USRUN_THOROUGH").is_some() { thorough } else { quick }
}
