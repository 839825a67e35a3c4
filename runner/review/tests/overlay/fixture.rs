//! A scratch project with an overlay on it, and the users that tests act as.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use nix::unistd::{Gid, Uid, getegid, geteuid, getgroups, setfsgid, setfsuid};
use tempfile::TempDir;
use usrun_review::{
    self as review, Change, ChangeKind, CommitOptions, Committed, Guard, Hold, Mark, Overlay,
};
use vfs::{At, Caller, Credentials, Follow, Node, Opened, Resolve, Result, Vfs, View};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    /// The ids that this thread's file calls use.
    pub fn current() -> User {
        // An invalid id changes nothing and returns the present one.
        let (uid, gid) = (setfsuid(Uid::from_raw(u32::MAX)), setfsgid(Gid::from_raw(u32::MAX)));
        User { uid: uid.as_raw(), gid: gid.as_raw() }
    }

    /// Whoever runs the tests and, if that is root, an ordinary user too.
    pub fn all() -> Vec<User> {
        let me = User { uid: geteuid().as_raw(), gid: getegid().as_raw() };
        if me.uid == 0 { vec![me, User { uid: 4001, gid: 4001 }] } else { vec![me] }
    }

    /// Runs `work` with this user's rights over files, on this thread alone.
    pub fn act<T>(self, work: impl FnOnce() -> T) -> T {
        let before = User::current();
        self.assume();
        let result = work();
        before.assume();
        result
    }

    fn assume(self) {
        setfsgid(Gid::from_raw(self.gid));
        setfsuid(Uid::from_raw(self.uid));
        assert_eq!(User::current(), self);
    }

    pub fn credentials(self) -> Credentials {
        let groups = getgroups().unwrap().into_iter().map(Gid::as_raw).collect();
        Credentials { uid: self.uid, gid: self.gid, groups }
    }
}

/// Runs a test once for each user.
pub fn as_each_user(test: impl Fn()) {
    User::all().into_iter().for_each(|user| user.act(&test));
}

/// Waits until files get later times than anything so far.
pub fn next_tick() {
    std::thread::sleep(std::time::Duration::from_millis(25));
}

pub struct Scratch {
    folder: TempDir,
    pub top: PathBuf,
    pub project: PathBuf,
    pub store: PathBuf,
}

impl Scratch {
    pub fn new() -> Scratch {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        fs::set_permissions(&top, fs::Permissions::from_mode(0o755)).unwrap();
        let (project, store) = (top.join("project"), top.join("store"));
        fs::create_dir(&project).unwrap();
        Scratch { folder, top, project, store }
    }

    /// A project that holds these files.
    pub fn with(files: &[(&str, &str)]) -> Scratch {
        let scratch = Scratch::new();
        files.iter().for_each(|(path, text)| scratch.write(path, text));
        scratch
    }

    /// Writes a file on the host, with the folders above it.
    pub fn write(&self, path: &str, text: &str) {
        let path = self.project.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    pub fn read(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.project.join(path)).ok()
    }

    pub fn guest(&self) -> Guest {
        self.guest_with(View::new(&self.project))
    }

    pub fn guest_with(&self, view: View) -> Guest {
        Guest::new(&self.store, view)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        unlock(self.folder.path());
    }
}

/// Makes every folder below `path` removable.
pub fn unlock(path: &Path) {
    if path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
        fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
        fs::read_dir(path).unwrap().for_each(|entry| unlock(&entry.unwrap().path()));
    }
}

/// Makes file calls as a task whose working directory is the project.
pub struct Guest {
    pub cwd: Node,
    pub vfs: std::sync::Arc<Vfs>,
    pub credentials: Credentials,
}

pub fn caller(credentials: &Credentials) -> Caller<'_> {
    Caller { credentials, pid: 1, tid: 1, before_slow_work: &|| {} }
}

impl Guest {
    pub fn new(store: &Path, view: View) -> Guest {
        let project = view.project.clone();
        let vfs = std::sync::Arc::new(Vfs::load(store, view).unwrap());
        let mut guest = Guest { cwd: vfs.root(), vfs, credentials: User::current().credentials() };
        let root = User { uid: 0, gid: 0 }.credentials();
        let at = guest.at(project.as_os_str().as_bytes());
        guest.cwd = guest.vfs.lookup(&caller(&root), &at, Follow::Yes).unwrap();
        guest
    }

    pub fn caller(&self) -> Caller<'_> {
        caller(&self.credentials)
    }

    pub fn at<'p>(&self, path: &'p (impl AsRef<[u8]> + ?Sized)) -> At<'p> {
        At { start: self.cwd.clone(), path: path.as_ref(), resolve: Resolve::empty() }
    }

    pub fn node(&self, path: &str) -> Result<Node> {
        self.vfs.lookup(&self.caller(), &self.at(path), Follow::No)
    }

    pub fn open(&self, path: &str, flags: OFlag) -> Result<(Node, File)> {
        match self.vfs.open(&self.caller(), &self.at(path), flags, 0o644)? {
            Opened::File { node, fd, .. } => Ok((node, fd.into())),
            other => panic!("{path} is {other:?}"),
        }
    }

    pub fn read(&self, path: &str) -> Result<String> {
        let mut text = String::new();
        self.open(path, OFlag::O_RDONLY)?.1.read_to_string(&mut text).unwrap();
        Ok(text)
    }

    /// Writes a file, with the folders above it.
    pub fn write(&self, path: &str, text: impl AsRef<[u8]>) {
        for (slash, _) in path.match_indices('/').filter(|&(slash, _)| slash > 0) {
            if self.node(&path[..slash]).is_err() {
                self.mkdir(&path[..slash]);
            }
        }
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_TRUNC;
        self.open(path, flags).unwrap().1.write_all(text.as_ref()).unwrap();
    }

    pub fn mkdir(&self, path: &str) {
        self.vfs.mkdir(&self.caller(), &self.at(path), 0o755).unwrap();
    }

    pub fn chmod(&self, path: &str, mode: u32) {
        self.vfs.chmod(&self.caller(), &self.node(path).unwrap(), mode).unwrap();
    }

    pub fn symlink(&self, target: &str, path: &str) {
        self.vfs.symlink(&self.caller(), target.as_bytes(), &self.at(path)).unwrap();
    }

    pub fn link(&self, from: &str, to: &str) {
        self.vfs.link(&self.caller(), &self.node(from).unwrap(), &self.at(to)).unwrap();
    }

    pub fn rename(&self, from: &str, to: &str) {
        let how = vfs::Rename::Replace;
        self.vfs.rename(&self.caller(), &self.at(from), &self.at(to), how).unwrap();
    }

    /// Removes a file, or a folder with all that the guest sees in it.
    pub fn remove(&self, path: &str) {
        if self.vfs.unlink(&self.caller(), &self.at(path)).is_err() {
            self.names(path).iter().for_each(|name| self.remove(&format!("{path}/{name}")));
            self.vfs.rmdir(&self.caller(), &self.at(path)).unwrap();
        }
    }

    /// A folder's names in order, without `.` and `..`.
    pub fn names(&self, path: &str) -> Vec<String> {
        let entries = self.vfs.list(&self.caller(), &self.node(path).unwrap()).unwrap();
        let names = entries.iter().skip(2).map(|entry| String::from_utf8_lossy(&entry.name).into());
        let mut names: Vec<String> = names.collect();
        names.sort();
        names
    }
}

/// The guard of a user at this host.
fn guard() -> Guard {
    let path_folders = std::env::split_paths(&std::env::var_os("PATH").unwrap()).collect();
    Guard { path_folders, is_users_project: true, ..Guard::default() }
}

impl Scratch {
    /// The view of the latest guest, which these tests trust.
    pub fn view(&self) -> View {
        review::claimed_view(&self.store).ok().flatten().unwrap_or_else(|| View::new(&self.project))
    }

    pub fn undo_folder(&self, name: &str) -> PathBuf {
        self.top.join("commits").join(name)
    }

    pub fn commit_with(&self, name: &str, options: &CommitOptions) -> Outcome<Committed> {
        review::commit(&self.store, &self.view(), &self.undo_folder(name), options, &mut |_| {})
            .map(|report| report.committed)
    }

    pub fn commit(&self) -> Outcome<Committed> {
        self.commit_with("last", &CommitOptions::default())
    }

    pub fn undo(&self, name: &str) -> Outcome<Vec<PathBuf>> {
        review::undo(&self.undo_folder(name), &self.store, None, &mut |_| {})
    }

    pub fn changes(&self) -> Vec<Change> {
        Overlay::open(&self.store, &self.view()).unwrap().changes(&guard()).unwrap().changes
    }

    /// A line for each change: its letter, its path in the project and what the guard says.
    pub fn status(&self) -> Vec<String> {
        let short =
            |path: &Path| path.strip_prefix(&self.project).unwrap_or(path).display().to_string();
        let line = |change: Change| {
            let kind = match &change.kind {
                ChangeKind::Renamed { from } => format!("R {}", short(from)),
                other => format!("{other:?}")[..1].to_owned(),
            };
            let note = change.hold.map(Hold::name).or(change.mark.map(Mark::name));
            format!(
                "{kind} {}{}",
                short(&change.path),
                note.map_or(String::new(), |n| format!(" ({n})"))
            )
        };
        self.changes().into_iter().filter(|change| !change.implied).map(line).collect()
    }
}

pub type Outcome<T> = std::result::Result<T, review::Error>;
