//! The programs that tests run, put where uid 65534 can reach them too.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use nix::unistd::geteuid;

fn is_reachable(path: &Path) -> bool {
    let is_open = |folder: &Path| folder.metadata().is_ok_and(|found| found.mode() & 0o001 != 0);
    !geteuid().is_root() || path.ancestors().all(is_open)
}

/// Holds the scratch folders. It is outside `/tmp`, as real projects are, where that can be had.
pub fn scratch_folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let usual = Path::new(env!("CARGO_TARGET_TMPDIR"));
        fs::create_dir_all(usual).unwrap();
        let usual = usual.canonicalize().unwrap();
        if is_reachable(&usual) {
            return usual;
        }
        // Only root gets here, and only root can write to /var/cache.
        let folder = PathBuf::from("/var/cache/usrun-tests");
        fs::DirBuilder::new().recursive(true).mode(0o755).create(&folder).unwrap();
        folder
    });
    &FOLDER
}

/// `original`, or else a copy in the scratch folder, which later runs reuse while it is current.
fn reachable(original: &Path, name: &str) -> PathBuf {
    if is_reachable(original) {
        return original.to_owned();
    }
    let lock = File::create(scratch_folder().join("tools.lock")).unwrap();
    lock.lock().unwrap();
    let (copy, stamp) =
        (scratch_folder().join(name), scratch_folder().join(format!("{name}.stamp")));
    let version = format!("{original:?} {:?}", original.metadata().unwrap().modified().unwrap());
    if fs::read_to_string(&stamp).ok().as_ref() != Some(&version) {
        let _ = fs::remove_dir_all(&copy).or_else(|_| fs::remove_file(&copy));
        let status = Command::new("cp").arg("-aT").arg(original).arg(&copy).status().unwrap();
        assert!(status.success(), "cannot copy {original:?}");
        fs::write(stamp, version).unwrap();
    }
    copy
}

pub fn usrun() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        let built = env!("CARGO_BIN_EXE_usrun-under-test").into();
        let chosen = std::path::absolute(std::env::var_os("USRUN_BINARY").unwrap_or(built));
        reachable(&chosen.unwrap(), "usrun")
    });
    &PATH
}

pub fn locked_down() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_locked-down"))
}

pub fn rust_toolchain() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        let output = Command::new("rustc").args(["--print", "sysroot"]).output().unwrap();
        let sysroot = String::from_utf8(output.stdout).unwrap();
        let sysroot = Path::new(sysroot.trim_end());
        if is_reachable(sysroot) {
            return sysroot.join("bin");
        }
        fs::create_dir_all(scratch_folder().join("rust")).unwrap();
        reachable(&sysroot.join("lib"), "rust/lib");
        reachable(&sysroot.join("bin"), "rust/bin")
    });
    &PATH
}

/// The system's folders, then those of the invoking user's that every test user can enter.
pub fn search_path() -> OsString {
    let system = ["/usr/local/bin", "/usr/bin", "/bin"].map(PathBuf::from);
    let own = std::env::var_os("PATH").unwrap_or_default();
    let own =
        std::env::split_paths(&own).filter(|path| is_reachable(path) && !system.contains(path));
    std::env::join_paths(system.iter().cloned().chain(own)).unwrap()
}

/// A native command would get those of whoever started the tests, and a sandboxed one would not.
pub fn close_inherited_descriptors() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    let is_inherited = |fd: &i32| {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).unwrap_or_default();
        let flags = info.lines().find_map(|line| line.strip_prefix("flags:\t"));
        flags.is_some_and(|flags| i32::from_str_radix(flags, 8).unwrap() & libc::O_CLOEXEC == 0)
    };
    ONCE.call_once(|| {
        let names = fs::read_dir("/proc/self/fd").unwrap().flatten().map(|fd| fd.file_name());
        let open: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
        let inherited = open.into_iter().filter(|fd| *fd > 2).filter(is_inherited);
        inherited.for_each(|fd| nix::unistd::close(fd).unwrap());
    });
}
