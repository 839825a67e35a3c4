//! Finds the git folder of one of the host's work trees, and the host's git.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{AccessFlags, access};

pub use crate::guard::is_hook;

const SMALL_FILE_LIMIT: u64 = 1 << 20;
const GIT_TIMEOUT: Duration = Duration::from_secs(10);

/// The folder with the HEAD and index of the work tree whose top is `top`.
pub fn git_folder(top: &Path) -> Option<PathBuf> {
    let dot_git = top.join(".git");
    let folder = if dot_git.metadata().ok()?.is_dir() {
        dot_git
    } else {
        named_by(top, read_small_file(&dot_git)?.strip_prefix(b"gitdir:")?)
    };
    folder.join("HEAD").exists().then_some(folder)
}

/// The folder with the objects and refs that the work trees of `git_folder` share.
pub fn common_folder(git_folder: &Path) -> PathBuf {
    read_small_file(&git_folder.join("commondir"))
        .map_or_else(|| git_folder.to_owned(), |text| named_by(git_folder, &text))
}

/// The path in one of git's one-line files, which starts at `folder`.
fn named_by(folder: &Path, text: &[u8]) -> PathBuf {
    folder.join(OsStr::from_bytes(text.trim_ascii()))
}

/// The top of the linked worktree whose own git folder is `folder`, if each names the other.
pub fn linked_worktree(folder: &Path) -> Option<PathBuf> {
    let dot_git = named_by(folder, &read_small_file(&folder.join("gitdir"))?);
    let top = dot_git.parent().filter(|_| dot_git.ends_with(".git"))?.canonicalize().ok()?;
    let is_mutual = top.join(".git").symlink_metadata().ok()?.is_file()
        && git_folder(&top)?.canonicalize().ok()? == folder.canonicalize().ok()?;
    is_mutual.then_some(top)
}

/// The repository of a linked worktree or a submodule, if it lies outside `project`.
///
/// The `.git` file could name any folder, so that folder must name the project in return.
pub fn outside_git_folder(project: &Path) -> Option<PathBuf> {
    let folder = git_folder(project)?.canonicalize().ok()?;
    if folder.starts_with(project) {
        return None;
    }
    if folder.join("gitdir").exists() {
        let worktrees = folder.parent().filter(|parent| parent.ends_with("worktrees"))?;
        let repository = worktrees.parent()?;
        return (linked_worktree(&folder)? == project).then(|| repository.to_owned());
    }
    let settings = folder.join("config");
    settings.metadata().ok().filter(|found| found.is_file() && found.len() < SMALL_FILE_LIMIT)?;
    let mut git = host_git(project)?;
    git.args(["config", "--file"]).arg(settings).args(["--get", "core.worktree"]);
    let (_, work_tree) = bounded_output(&mut git, 1 << 20).ok().filter(|(is_ok, _)| *is_ok)?;
    (named_by(&folder, &work_tree).canonicalize().ok()? == project).then_some(folder)
}

/// The git folder outside `project` that its `.git` names or links to, although that does not name
/// the project in return.
pub fn separate_git_folder(project: &Path) -> Option<PathBuf> {
    let folder = git_folder(project)?.canonicalize().ok()?;
    let is_whole = ["objects", "refs"].iter().all(|name| folder.join(name).is_dir());
    // A folder named `.git` belongs to the work tree that it is in.
    (is_whole && !folder.starts_with(project) && !folder.ends_with(".git")).then_some(folder)
}

/// The repository of the project of `view`, if it lies outside that.
pub fn outside_repository(view: &vfs::View) -> Option<PathBuf> {
    let separate = || separate_git_folder(&view.project).filter(|folder| view.was_shown(folder));
    outside_git_folder(&view.project).or_else(separate)
}

/// The branch that is checked out in the work tree `top`, or else "HEAD". Git is asked only for a
/// reftable, and only if the repository `is_users`: this is on the way of every start.
pub fn checked_out(top: &Path, is_users: bool) -> Option<Vec<u8>> {
    let folder = git_folder(top)?;
    match read_small_file(&folder.join("HEAD"))?.trim_ascii().strip_prefix(b"ref: ") {
        None => Some(b"HEAD".to_vec()),
        Some(b"refs/heads/.invalid") => {
            let mut git = host_git(top).filter(|_| is_users)?;
            git.env("GIT_DIR", folder).args(["symbolic-ref", "-q", "HEAD"]);
            let (is_branch, name) = bounded_output(&mut git, 1 << 16).ok()?;
            Some(if is_branch { name.trim_ascii() } else { b"HEAD" }.to_vec())
        }
        Some(name) => Some(name.to_vec()),
    }
}

/// The ignore file that the user's git reads for all of `project`. It need not exist.
pub fn excludes_file(project: &Path) -> Option<PathBuf> {
    let ask = || {
        let mut git = host_git(project)?;
        for name in ["GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"] {
            git.env_remove(name).envs(std::env::var_os(name).map(|value| (name, value)));
        }
        git.envs(git_folder(project).map(|folder| ("GIT_DIR", folder)));
        git.args(["config", "-z", "--path", "--get", "core.excludesFile"]);
        let (_, named) = bounded_output(&mut git, 1 << 16).ok()?;
        Some(project.join(OsStr::from_bytes(named.strip_suffix(b"\0")?)))
    };
    let settings =
        std::env::var_os("XDG_CONFIG_HOME").filter(|it| !it.is_empty()).map(PathBuf::from);
    ask().or_else(|| {
        Some(settings.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("git/ignore"))
    })
}

/// The host's program of this name. One in `project` does not count, since a guest may have written
/// it.
pub fn host_program(project: &Path, name: &str) -> Option<PathBuf> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&search_path).chain(["/usr/bin".into()]);
    let is_outside = |path: &Path| {
        !path.starts_with(project)
            && path.canonicalize().is_ok_and(|real| !real.starts_with(project))
    };
    (folders.filter(|folder| folder.is_absolute()))
        .map(|folder| folder.join(name))
        .filter(|path| access(path, AccessFlags::X_OK).is_ok() && path.is_file())
        .find(|path| is_outside(path) && path.parent().is_some_and(is_outside))
}

/// The host's git, if it has one, set to start no other program and reach no remote.
pub fn host_git(project: &Path) -> Option<Command> {
    let mut git = Command::new(host_program(project, "git")?);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_bytes().starts_with(b"GIT_")) {
        git.env_remove(name);
    }
    git.env("GIT_ALLOW_PROTOCOL", "").env("GIT_OPTIONAL_LOCKS", "0");
    git.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
    git.args(["-c", "core.fsmonitor=", "-c", "core.hooksPath=/dev/null"]);
    git.current_dir("/");
    Some(git)
}

/// Runs git for 10 seconds at most, and returns whether it succeeded and its output. A file that
/// its settings include may be a pipe, or have any size.
pub fn bounded_output(git: &mut Command, limit: usize) -> io::Result<(bool, Vec<u8>)> {
    let mut child =
        git.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let output = child.stdout.take().map_or(Ok(Vec::new()), |pipe| read_bounded(pipe, limit));
    if output.is_err() {
        _ = child.kill();
    }
    // A caller that ignores SIGCHLD gets no status.
    Ok((child.wait().map_or(true, |status| status.success()), output?))
}

fn read_bounded(mut pipe: ChildStdout, limit: usize) -> io::Result<Vec<u8>> {
    let deadline = Instant::now() + GIT_TIMEOUT;
    let mut output = Vec::new();
    let mut buffer = [0; 16 << 10];
    while output.len() <= limit {
        let left = deadline.saturating_duration_since(Instant::now());
        let left = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], left) {
            Ok(0) => return Err(ErrorKind::TimedOut.into()),
            Err(Errno::EINTR) => continue,
            ready => ready?,
        };
        match pipe.read(&mut buffer)? {
            0 => return Ok(output),
            count => output.extend(&buffer[..count]),
        }
    }
    Err(io::Error::other(format!("it prints more than {} MiB", limit >> 20)))
}

/// Opens a regular file. A FIFO in its place does not block.
pub fn open_regular(path: &Path) -> Option<File> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    file.metadata().ok()?.is_file().then_some(file)
}

/// A regular file of the host, if it is smaller than 1 MiB.
pub fn read_small_file(path: &Path) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    let mut file = open_regular(path)?.take(SMALL_FILE_LIMIT);
    file.read_to_end(&mut text).ok()?;
    (file.limit() > 0).then_some(text)
}
