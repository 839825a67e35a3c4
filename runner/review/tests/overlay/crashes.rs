//! Kills and full disks, at every system call that writes.
//!
//! A test runs itself again as a child, which it traces and stops at its n-th such call.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::fcntl::OFlag;
use nix::mount::{MsFlags, mount, umount};
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill, raise};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, gettid};
use usrun_review::{self as review, CommitOptions};
use vfs::View;

use crate::fixture::{Guest, Scratch, User};
use crate::picture::Picture;

const CHILD_SETTINGS: &str = "USRUN_TEST_VICTIM";
/// Holds the option of `unshare` that a test was started again under.
const NAMESPACE: &str = "USRUN_TEST_NAMESPACE";
const OTHER_FILESYSTEM: &str = "/dev/shm";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    /// The one call fails with ENOSPC.
    FullOnce,
    /// From that call on, all that need space fail.
    FullFromThenOn,
}

/// Where a child works.
struct Victim {
    user: User,
    project: PathBuf,
    state: PathBuf,
}

impl Victim {
    fn store(&self) -> PathBuf {
        self.state.join("store")
    }

    fn undo_folder(&self) -> PathBuf {
        self.state.join("undo")
    }

    fn guest(&self) -> Guest {
        Guest::new(&self.store(), View::new(&self.project))
    }

    fn commit(&self) -> Result<review::Report, review::Error> {
        let view = View::new(&self.project);
        review::commit(
            &self.store(),
            &view,
            &self.undo_folder(),
            &CommitOptions::default(),
            &mut |_| {},
        )
    }

    /// In a child, does `work` under the parent's eye and exits with whether it succeeded.
    fn if_child(work: impl FnOnce(&Victim) -> bool) {
        let Some(settings) = std::env::var_os(CHILD_SETTINGS) else { return };
        let parts: Vec<_> = std::env::split_paths(&settings).collect();
        let [uid, gid] = [2, 3].map(|at| parts[at].to_str().unwrap().parse().unwrap());
        let victim =
            Victim { user: User { uid, gid }, project: parts[0].clone(), state: parts[1].clone() };
        ptrace::traceme().unwrap();
        // The parent learns which thread to wait for.
        fs::write(victim.state.join("thread.new"), gettid().to_string()).unwrap();
        fs::rename(victim.state.join("thread.new"), victim.state.join("thread")).unwrap();
        raise(Signal::SIGSTOP).unwrap();
        std::process::exit(i32::from(!victim.user.act(|| work(&victim))));
    }

    /// Runs `test` as a child with a fault at its `nth` writing call. Returns whether the child
    /// got that far, and whether it reported success.
    fn run(&self, test: &str, fault: Fault, nth: usize) -> (bool, bool) {
        let ids = [self.user.uid, self.user.gid].map(|id| OsString::from(id.to_string()));
        let settings = [self.project.as_os_str(), self.state.as_os_str(), &ids[0], &ids[1]];
        let mut child = Command::new("/proc/self/exe")
            .args(["--exact", &format!("crashes::{test}")])
            .env(CHILD_SETTINGS, std::env::join_paths(settings).unwrap())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let thread = loop {
            assert!(Path::new(&format!("/proc/{}/exe", child.id())).symlink_metadata().is_ok());
            match fs::read_to_string(self.state.join("thread")) {
                Ok(thread) => break Pid::from_raw(thread.parse().unwrap()),
                Err(_) => std::thread::sleep(std::time::Duration::from_millis(1)),
            }
        };
        fs::remove_file(self.state.join("thread")).unwrap();
        let outcome = trace(thread, fault, nth);
        // This fails if tracing has already collected the child's main thread.
        _ = child.wait();
        outcome
    }
}

fn trace(thread: Pid, fault: Fault, nth: usize) -> (bool, bool) {
    let wait = || waitpid(thread, Some(WaitPidFlag::__WALL)).unwrap();
    wait();
    ptrace::setoptions(thread, Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_EXITKILL)
        .unwrap();
    let (mut count, mut is_entry, mut is_failing) = (0, true, false);
    loop {
        // A killed thread cannot be resumed, and needs no resuming.
        _ = ptrace::syscall(thread, None);
        match wait() {
            WaitStatus::PtraceSyscall(_) => {}
            WaitStatus::Exited(_, code) => return (count > nth, code == 0),
            _ => return (true, false),
        }
        let mut registers = ptrace::getregs(thread).unwrap();
        if std::mem::take(&mut is_failing) {
            registers.rax = i64::from(-libc::ENOSPC).cast_unsigned();
        } else if let Some(needs_space) = writes(&registers).filter(|_| is_entry) {
            count += 1;
            match fault {
                Fault::Kill if count == nth + 1 => {
                    kill(thread, Signal::SIGKILL).unwrap();
                    continue;
                }
                Fault::Kill => {}
                Fault::FullOnce => is_failing = count == nth + 1,
                Fault::FullFromThenOn => is_failing = count > nth && needs_space,
            }
            if is_failing {
                registers.orig_rax = u64::MAX;
            }
        }
        ptrace::setregs(thread, registers).unwrap();
        is_entry = !is_entry;
    }
}

/// Whether a call changes files and, if it does, whether it needs space.
fn writes(registers: &libc::user_regs_struct) -> Option<bool> {
    match registers.orig_rax.cast_signed() {
        libc::SYS_write
        | libc::SYS_pwrite64
        | libc::SYS_copy_file_range
        | libc::SYS_mkdir
        | libc::SYS_mkdirat
        | libc::SYS_linkat
        | libc::SYS_symlinkat
        | libc::SYS_mknodat => Some(true),
        libc::SYS_rename
        | libc::SYS_renameat
        | libc::SYS_renameat2
        | libc::SYS_unlink
        | libc::SYS_unlinkat
        | libc::SYS_fchmod
        | libc::SYS_fchmodat
        | libc::SYS_fsync
        | libc::SYS_fdatasync
        | libc::SYS_syncfs => Some(false),
        _ => None,
    }
}

/// A project and an overlay with one of each kind of step, with the state in `elsewhere`.
fn prepare(user: User, elsewhere: Option<&Path>) -> (Scratch, Option<tempfile::TempDir>, Victim) {
    let files = ["changed", "deleted/deep/file", "folder/moved", "locked/file", "swapped"];
    let scratch = Scratch::with(&files.map(|path| (path, path)));
    fs::set_permissions(scratch.project.join("locked"), fs::Permissions::from_mode(0o555)).unwrap();
    let other = elsewhere.map(|folder| tempfile::tempdir_in(folder).unwrap());
    let state = other.as_ref().map_or(scratch.top.clone(), |folder| folder.path().to_owned());
    let victim = Victim { user, project: scratch.project.clone(), state };
    let guest = victim.guest();
    ["changed", "locked/file", "new/file", ".envrc"]
        .iter()
        .for_each(|path| guest.write(path, "new"));
    guest.remove("deleted");
    guest.rename("folder/moved", "new/moved");
    guest.remove("swapped");
    guest.symlink("changed", "swapped");
    guest.chmod("folder", 0o700);
    (scratch, other, victim)
}

/// Where a commit's project and state lie.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    OneFilesystem,
    TwoFilesystems,
    /// Both in a lower layer of overlayfs.
    LowerLayer,
}

/// An overlayfs mount over a folder, whose files become its lower layer.
struct Layer {
    top: PathBuf,
    _upper: tempfile::TempDir,
}

impl Layer {
    fn over(top: &Path, user: User) -> Layer {
        let folder = user.act(|| tempfile::tempdir().unwrap());
        let [upper, work] = ["upper", "work"].map(|name| folder.path().join(name));
        user.act(|| [&upper, &work].iter().for_each(|path| fs::create_dir(path).unwrap()));
        let [lower, upper, work] = [top, &upper, &work].map(Path::display);
        let options = format!("userxattr,lowerdir={lower},upperdir={upper},workdir={work}");
        mount(Some("none"), top, Some("overlay"), MsFlags::empty(), Some(&*options)).unwrap();
        Layer { top: top.to_owned(), _upper: folder }
    }
}

impl Drop for Layer {
    fn drop(&mut self) {
        umount(&self.top).unwrap();
    }
}

/// Runs `test` again in a mount namespace of its own, where it is cut on overlayfs.
fn cut_on_overlayfs(test: &str, is_undo: bool) {
    let user = *User::all().last().unwrap();
    match std::env::var(NAMESPACE).as_deref() {
        Ok("--mount") => cut_everywhere(test, is_undo, user, &[Layout::LowerLayer]),
        Ok(_) => cut_everywhere(test, is_undo, User::current(), &[Layout::LowerLayer]),
        Err(_) => {
            let option = if user == User::current() { "--map-root-user" } else { "--mount" };
            let mut again = Command::new("unshare");
            again.args(["--mount", option]).arg(std::env::current_exe().unwrap());
            again.args(["--exact", &format!("crashes::{test}")]).env(NAMESPACE, option);
            let output = again.output().unwrap();
            assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
        }
    }
}

fn cut_on_plain_filesystems(test: &str, is_undo: bool) {
    let here = std::env::temp_dir().metadata().unwrap().dev();
    assert_ne!(fs::metadata(OTHER_FILESYSTEM).unwrap().dev(), here, "two filesystems are needed");
    let layouts = [Layout::OneFilesystem, Layout::TwoFilesystems];
    cut_everywhere(test, is_undo, *User::all().last().unwrap(), &layouts);
}

/// Cuts `test`'s child at each step. `is_undo` says that the child starts from a commit.
fn cut_everywhere(test: &str, is_undo: bool, user: User, layouts: &[Layout]) {
    let faults = [Fault::Kill, Fault::FullOnce, Fault::FullFromThenOn];
    for (layout, fault) in layouts.iter().flat_map(|&layout| faults.map(|fault| (layout, fault))) {
        if layout == Layout::LowerLayer && fault == Fault::FullFromThenOn {
            continue;
        }
        let elsewhere = (layout == Layout::TwoFilesystems).then_some(Path::new(OTHER_FILESYSTEM));
        let mut ends = [0, 0];
        for nth in 0.. {
            let (scratch, _other, victim) = user.act(|| prepare(user, elsewhere));
            let before = Picture::of_host(&scratch.project);
            let seen = user.act(|| Picture::of_guest(&victim.guest()));
            let mut after = seen.clone();
            after.0.remove(Path::new(".envrc"));
            if is_undo {
                user.act(|| victim.commit().unwrap());
            }
            let _layer = (layout == Layout::LowerLayer).then(|| Layer::over(&scratch.top, user));
            let (was_cut, succeeded) = victim.run(test, fault, nth);
            let what = format!("{fault:?} at call {nth}, {layout:?}");
            for replaced in ["changed", "locked/file", "swapped"] {
                let found = scratch.project.join(replaced).symlink_metadata();
                assert!(found.is_ok(), "{what}: {replaced} is missing");
            }
            user.act(|| {
                review::recover(&victim.undo_folder()).expect(&what);
                let stands = victim.undo_folder().exists();
                assert!(!succeeded || stands != is_undo, "{what}: success was reported wrongly");
                Picture::of_host(&scratch.project)
                    .assert_is(if stands { &after } else { &before }, &what);
                Picture::of_guest(&victim.guest()).assert_is(&seen, &what);
                if stands {
                    review::undo(&victim.undo_folder(), &victim.store(), None, &mut |_| {})
                        .expect(&what);
                    Picture::of_host(&scratch.project).assert_is(&before, &what);
                }
                ends[usize::from(stands)] += 1;
            });
            if !was_cut {
                break;
            }
        }
        assert!(ends[0] > 0 && ends[1] > 0, "{fault:?} ended only one way: {ends:?}");
    }
}

#[test]
fn a_commit_that_is_cut_off_ends_wholly_before_or_after() {
    Victim::if_child(|victim| victim.commit().is_ok());
    cut_on_plain_filesystems("a_commit_that_is_cut_off_ends_wholly_before_or_after", false);
}

#[test]
fn an_undo_that_is_cut_off_ends_wholly_before_or_after() {
    Victim::if_child(|it| review::undo(&it.undo_folder(), &it.store(), None, &mut |_| {}).is_ok());
    cut_on_plain_filesystems("an_undo_that_is_cut_off_ends_wholly_before_or_after", true);
}

#[test]
fn a_commit_on_overlayfs_ends_wholly_before_or_after() {
    Victim::if_child(|victim| victim.commit().is_ok());
    cut_on_overlayfs("a_commit_on_overlayfs_ends_wholly_before_or_after", false);
}

#[test]
fn an_undo_on_overlayfs_ends_wholly_before_or_after() {
    Victim::if_child(|it| review::undo(&it.undo_folder(), &it.store(), None, &mut |_| {}).is_ok());
    cut_on_overlayfs("an_undo_on_overlayfs_ends_wholly_before_or_after", true);
}

/// Saves numbered versions of a file as a careful program does, and notes each that is synced.
fn save_versions(victim: &Victim) -> bool {
    let guest = victim.guest();
    for version in 1..=20 {
        guest.write("draft", version.to_string());
        guest.vfs.sync(&guest.caller(), Some(&guest.node("draft").unwrap())).unwrap();
        guest.rename("draft", "file");
        guest.mkdir(&format!("step-{version}"));
        if version % 2 == 0 {
            guest.vfs.sync(&guest.caller(), Some(&guest.cwd)).unwrap();
            fs::create_dir(victim.state.join(format!("synced-{version}"))).unwrap();
        }
    }
    true
}

#[test]
fn a_killed_tree_keeps_all_that_was_synced() {
    Victim::if_child(save_versions);
    for nth in 0.. {
        let scratch = Scratch::with(&[("file", "0")]);
        let (project, state) = (scratch.project.clone(), scratch.top.clone());
        let victim = Victim { user: User::current(), project, state };
        let (was_cut, _) = victim.run("a_killed_tree_keeps_all_that_was_synced", Fault::Kill, nth);
        let is_synced = |version: &u32| scratch.top.join(format!("synced-{version}")).exists();
        let synced = (1..=20).filter(is_synced).max().unwrap_or(0);
        let guest = victim.guest();
        let version: u32 = guest.read("file").unwrap().parse().unwrap();
        assert!(version >= synced, "version {version} after {synced} was synced");
        assert!((1..=synced).all(|step| guest.node(&format!("step-{step}")).is_ok()));
        if !was_cut {
            return assert!(nth > 100 && synced == 20);
        }
    }
}

#[test]
fn a_journal_cut_at_any_byte_opens_as_an_earlier_state() {
    let scratch = Scratch::with(&[("a/file", "host"), ("gone", "")]);
    let calls: [fn(&Guest); 8] = [
        |guest| guest.mkdir("b"),
        |guest| drop(guest.open("b/new", OFlag::O_CREAT)),
        |guest| drop(guest.open("a/file", OFlag::O_RDWR)),
        |guest| guest.rename("a", "b/a"),
        |guest| guest.symlink("target", "link"),
        |guest| guest.remove("gone"),
        |guest| guest.chmod("b/a/file", 0o600),
        |guest| guest.rename("b/new", "link"),
    ];
    let journal = scratch.store.join("journal");
    let guest = scratch.guest();
    let mut states = vec![(0, Picture::of_guest(&guest))];
    for call in calls {
        call(&guest);
        guest.vfs.flush().unwrap();
        states.push((journal.metadata().unwrap().len(), Picture::of_guest(&guest)));
    }
    drop(guest);
    let (whole, cut) = (fs::read(&journal).unwrap(), scratch.top.join("cut"));
    for length in 0..=whole.len() {
        review::remove(&cut).unwrap();
        fs::create_dir_all(cut.join("content")).unwrap();
        for file in scratch.store.join("content").read_dir().unwrap().map(Result::unwrap) {
            fs::hard_link(file.path(), cut.join("content").join(file.file_name())).unwrap();
        }
        // After a power cut, the rest of a block may be zeros.
        let padding = vec![0; length % 2 * 64];
        let padded = length > 12 && whole.get(length) != Some(&0);
        fs::write(
            cut.join("journal"),
            [&whole[..length], if padded { &padding } else { &[] }].concat(),
        )
        .unwrap();
        let expected = states.iter().rfind(|(end, _)| *end <= length as u64).unwrap();
        let open = || Guest::new(&cut, View::new(&scratch.project));
        Picture::of_guest(&open()).assert_is(&expected.1, &format!("cut at {length}"));
        open().write("more", "text");
        assert_eq!(open().read("more").unwrap(), "text");
    }
}
