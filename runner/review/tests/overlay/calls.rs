//! Random file calls, and how to make each one natively and on the overlay.

use std::fmt;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use nix::fcntl::{self, AtFlags, OFlag, RenameFlags};
use nix::sys::stat::{self, FchmodatFlags, Mode, SFlag, UtimensatFlags};
use nix::sys::time::TimeSpec;
use nix::unistd::{self, AccessFlags, Gid, Uid, UnlinkatFlags};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use vfs::{Follow, Kind, Opened, Rename, Result, SetTime, Time};

use crate::fixture::{Guest, User, caller};

#[derive(Clone)]
pub struct Bytes(pub Vec<u8>);

impl fmt::Debug for Bytes {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(to, "\"{}\"", self.0.escape_ascii())
    }
}

#[derive(Clone, Debug)]
pub enum Call {
    /// Opens, and then reads, writes or both as the flags allow.
    Open(Bytes, OFlag, u32, u8),
    Mkdir(Bytes, u32),
    Mkfifo(Bytes),
    Symlink(Bytes, Bytes),
    Link(Bytes, Bytes),
    Unlink(Bytes),
    Rmdir(Bytes),
    Rename(Bytes, Bytes, Rename),
    Chmod(Bytes, u32),
    Chown(Bytes, Option<u32>, Option<u32>),
    Touch(Bytes, Option<i64>),
    Truncate(Bytes, u8),
    Stat(Bytes, Follow),
    Access(Bytes, AccessFlags),
    ReadLink(Bytes),
}

/// Checks `test` on seeded random values. `USRUN_TEST_SEED` and `USRUN_TEST_CASES` vary them.
pub fn check<S: Strategy>(cases: u32, values: S, test: impl Fn(S::Value)) {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u32>().unwrap());
    let config = Config {
        cases: setting("USRUN_TEST_CASES").unwrap_or(cases),
        rng_seed: RngSeed::Fixed(setting("USRUN_TEST_SEED").unwrap_or(1).into()),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&values, |value| {
        test(value);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure:?}"));
}

/// Few names, so that calls meet. No path leaves the folder that it starts in.
fn path() -> impl Strategy<Value = Bytes> + Clone {
    let name = prop_oneof![
        60 => select(vec![&b"a"[..], b"b", b"c"]).prop_map(Vec::from),
        6 => Just(b"odd \xff\n\"".to_vec()),
        1 => Just(b".".to_vec()),
        1 => Just(vec![b'n'; 256]),
    ];
    let depth = prop_oneof![5 => Just(1), 4 => Just(2), 2 => Just(3)];
    (proptest::collection::vec(name, 3), depth, 0..25).prop_map(|(names, depth, slash)| {
        Bytes([&names[..depth].join(&b'/')[..], if slash == 0 { b"/" } else { b"" }].concat())
    })
}

fn flags() -> impl Strategy<Value = OFlag> {
    let rarely = |one_in: u32, flag| {
        (0..one_in).prop_map(move |n| if n == 0 { flag } else { OFlag::empty() })
    };
    let access = select(vec![OFlag::O_RDONLY, OFlag::O_WRONLY, OFlag::O_RDWR]);
    let kind = prop_oneof![6 => Just(OFlag::O_CREAT), 4 => Just(OFlag::empty()), 1 => Just(OFlag::O_DIRECTORY)];
    let others = [
        rarely(3, OFlag::O_TRUNC),
        rarely(3, OFlag::O_APPEND),
        rarely(6, OFlag::O_EXCL),
        rarely(8, OFlag::O_NOFOLLOW),
    ];
    (access, kind, others).prop_map(|(access, kind, others)| {
        others.into_iter().fold(access | kind | OFlag::O_NONBLOCK, OFlag::union)
    })
}

/// Calls whose modes come from `modes`.
pub fn call(modes: &'static [u32]) -> impl Strategy<Value = Call> {
    // The native side's umask would take these bits.
    let new_mode = || select(modes).prop_map(|mode| mode & !0o6077 | 0o100);
    let id = || proptest::option::of(select(vec![0, 4001, 4002]));
    let how = select(vec![Rename::Replace, Rename::Replace, Rename::NoReplace, Rename::Exchange]);
    let access = (0..8).prop_map(AccessFlags::from_bits_truncate);
    prop_oneof![
        12 => (path(), flags(), new_mode(), any::<u8>()).prop_map(|(p, f, m, n)| Call::Open(p, f, m, n)),
        10 => (path(), new_mode()).prop_map(|(path, mode)| Call::Mkdir(path, mode)),
        1 => path().prop_map(Call::Mkfifo),
        2 => (path(), path()).prop_map(|(target, path)| Call::Symlink(target, path)),
        4 => (path(), path()).prop_map(|(from, to)| Call::Link(from, to)),
        4 => path().prop_map(Call::Unlink),
        3 => path().prop_map(Call::Rmdir),
        12 => (path(), path(), how).prop_map(|(from, to, how)| rename(from, to, how)),
        4 => (path(), select(modes)).prop_map(|(path, mode)| Call::Chmod(path, mode)),
        1 => (path(), id(), id()).prop_map(|(path, uid, gid)| Call::Chown(path, uid, gid)),
        1 => (path(), proptest::option::of(0..1000i64)).prop_map(|(path, at)| Call::Touch(path, at)),
        1 => (path(), 0..20u8).prop_map(|(path, size)| Call::Truncate(path, size)),
        4 => (path(), select(vec![Follow::Yes, Follow::No])).prop_map(|(p, f)| Call::Stat(p, f)),
        1 => (path(), access).prop_map(|(path, mode)| Call::Access(path, mode)),
        1 => path().prop_map(Call::ReadLink),
    ]
}

/// Kernels differ on whether a trailing slash or a move into itself is the first error.
fn rename(mut from: Bytes, mut to: Bytes, how: Rename) -> Call {
    let depth = |path: &Bytes| path.0.split(|&byte| byte == b'/').filter(|n| !n.is_empty()).count();
    if depth(&from) > 1 || depth(&to) > 1 {
        from.0.pop_if(|byte| *byte == b'/');
        to.0.pop_if(|byte| *byte == b'/');
    }
    Call::Rename(from, to, how)
}

fn use_file(file: OwnedFd, flags: OFlag, line: u8) -> String {
    let (mut file, mut data) = (File::from(file), Vec::new());
    if !file.metadata().unwrap().is_file() {
        return "not a file".into();
    }
    if flags & OFlag::O_ACCMODE != OFlag::O_WRONLY {
        file.read_to_end(&mut data).unwrap();
    }
    if flags & OFlag::O_ACCMODE != OFlag::O_RDONLY {
        writeln!(file, "line {line}").unwrap();
    }
    data.escape_ascii().to_string()
}

/// A folder's size and link count depend on the filesystem, and only set times can match.
fn describe(mode: u32, owner: (u32, u32), links: u64, size: u64, mtime: i64) -> String {
    let counts = (Kind::of_mode(mode) != Some(Kind::Directory)).then_some((links, size));
    format!("{mode:o} {owner:?} {counts:?} {:?}", (mtime < 1000).then_some(mtime))
}

pub fn open_folder(path: &Path) -> OwnedFd {
    fcntl::open(path, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).unwrap()
}

impl Call {
    pub fn natively(&self, top: &OwnedFd) -> Result<String> {
        let mode = |bits: &u32| Mode::from_bits_truncate(*bits);
        let done = match self {
            Call::Open(path, flags, bits, line) => {
                let file = fcntl::openat(top, &*path.0, *flags | OFlag::O_CLOEXEC, mode(bits))?;
                return Ok(use_file(file, *flags, *line));
            }
            Call::Mkdir(path, bits) => stat::mkdirat(top, &*path.0, mode(bits)),
            Call::Mkfifo(path) => stat::mknodat(top, &*path.0, SFlag::S_IFIFO, mode(&0o600), 0),
            Call::Symlink(target, path) => unistd::symlinkat(&*target.0, top, &*path.0),
            Call::Link(from, to) => unistd::linkat(top, &*from.0, top, &*to.0, AtFlags::empty()),
            Call::Unlink(path) => unistd::unlinkat(top, &*path.0, UnlinkatFlags::NoRemoveDir),
            Call::Rmdir(path) => unistd::unlinkat(top, &*path.0, UnlinkatFlags::RemoveDir),
            Call::Rename(from, to, how) => {
                let flags = match how {
                    Rename::Replace => RenameFlags::empty(),
                    Rename::NoReplace => RenameFlags::RENAME_NOREPLACE,
                    Rename::Exchange => RenameFlags::RENAME_EXCHANGE,
                };
                fcntl::renameat2(top, &*from.0, top, &*to.0, flags)
            }
            Call::Chmod(path, bits) => {
                stat::fchmodat(top, &*path.0, mode(bits), FchmodatFlags::FollowSymlink)
            }
            Call::Chown(path, uid, gid) => {
                let (uid, gid) = (uid.map(Uid::from_raw), gid.map(Gid::from_raw));
                unistd::fchownat(top, &*path.0, uid, gid, AtFlags::AT_SYMLINK_NOFOLLOW)
            }
            Call::Touch(path, at) => {
                let time = at.map_or(TimeSpec::UTIME_NOW, |at| TimeSpec::new(at, 0));
                stat::utimensat(top, &*path.0, &time, &time, UtimensatFlags::FollowSymlink)
            }
            Call::Truncate(path, size) => {
                let top = format!("/proc/self/fd/{}/", std::os::fd::AsRawFd::as_raw_fd(top));
                unistd::truncate(&*[top.as_bytes(), &path.0].concat(), (*size).into())
            }
            Call::Stat(path, follow) => {
                let mut flags = AtFlags::empty();
                flags.set(AtFlags::AT_SYMLINK_NOFOLLOW, *follow == Follow::No);
                let stat = stat::fstatat(top, &*path.0, flags)?;
                let (owner, size) = ((stat.st_uid, stat.st_gid), stat.st_size.cast_unsigned());
                return Ok(describe(stat.st_mode, owner, stat.st_nlink as _, size, stat.st_mtime));
            }
            Call::Access(path, mode) => {
                unistd::faccessat(top, &*path.0, *mode, AtFlags::AT_EACCESS)
            }
            Call::ReadLink(path) => {
                let target = fcntl::readlinkat(top.as_fd(), &*path.0)?.into_vec();
                return Ok(target.escape_ascii().to_string());
            }
        };
        done.map(|()| String::new())
    }

    pub fn on_overlay(&self, guest: &Guest, user: User) -> Result<String> {
        let credentials = user.credentials();
        let (vfs, caller) = (&guest.vfs, &caller(&credentials));
        let find = |path: &Bytes, follow| vfs.lookup(caller, &guest.at(&path.0), follow);
        let done = match self {
            Call::Open(path, flags, mode, line) => {
                return Ok(match vfs.open(caller, &guest.at(&path.0), *flags, *mode)? {
                    Opened::File { fd, .. } => use_file(fd, *flags, *line),
                    Opened::Fifo(node) => use_file(vfs.open_fifo(&node, *flags)?, *flags, *line),
                    _ => "not a file".into(),
                });
            }
            Call::Mkdir(path, mode) => vfs.mkdir(caller, &guest.at(&path.0), *mode),
            Call::Mkfifo(path) => {
                vfs.mknod(caller, &guest.at(&path.0), Kind::Fifo, 0o600, 0).map(drop)
            }
            Call::Symlink(target, path) => vfs.symlink(caller, &target.0, &guest.at(&path.0)),
            Call::Link(from, to) => vfs.link(caller, &find(from, Follow::No)?, &guest.at(&to.0)),
            Call::Unlink(path) => vfs.unlink(caller, &guest.at(&path.0)).map(drop),
            Call::Rmdir(path) => vfs.rmdir(caller, &guest.at(&path.0)).map(drop),
            Call::Rename(from, to, how) => {
                vfs.rename(caller, &guest.at(&from.0), &guest.at(&to.0), *how).map(drop)
            }
            Call::Chmod(path, mode) => vfs.chmod(caller, &find(path, Follow::Yes)?, *mode),
            Call::Chown(path, uid, gid) => vfs.chown(caller, &find(path, Follow::No)?, *uid, *gid),
            Call::Touch(path, at) => {
                let time =
                    at.map_or(SetTime::Now, |seconds| SetTime::To(Time { seconds, nanos: 0 }));
                vfs.set_times(caller, &find(path, Follow::Yes)?, time, time)
            }
            Call::Truncate(path, size) => {
                vfs.truncate(caller, &find(path, Follow::Yes)?, (*size).into())
            }
            Call::Stat(path, follow) => {
                let stat = vfs.stat(&find(path, *follow)?)?;
                let owner = (stat.uid, stat.gid);
                return Ok(describe(stat.mode, owner, stat.nlink, stat.size, stat.mtime.seconds));
            }
            Call::Access(path, mode) => vfs.access(caller, &find(path, Follow::Yes)?, *mode),
            Call::ReadLink(path) => {
                let target = vfs.read_link(caller, &find(path, Follow::No)?)?;
                return Ok(target.escape_ascii().to_string());
            }
        };
        done.map(|()| String::new())
    }
}
