//! Workloads on files and programs.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::common::{Workload, check, numbered_file, time, write_numbered_files};

const SMALL_FILE: &str = "a/b/c/d/file";
const LARGE_FILE: &str = "large";
const PAGE: usize = 4096;
const MIB: usize = 1 << 20;
const LARGE_MIB: usize = 64;
const WIDE_ENTRIES: usize = 1000;
/// A stride that is prime, and so visits every block.
const SCATTERING: usize = 7919;
const ORIGINALS: &str = "originals";

pub const ALL: [(&str, Workload); 10] = [
    ("stat", stat),
    ("stat-missing", stat_missing),
    ("open-read-4k", open_read),
    ("create-unlink", create_unlink),
    ("list-1000", list),
    ("read-1m", |count| read(count, MIB, 1)),
    ("write-1m", |count| write(count, MIB, 1)),
    ("random-read-4k", |count| read(count, PAGE, SCATTERING)),
    ("random-write-4k", |count| write(count, PAGE, SCATTERING)),
    ("spawn", spawn),
];
/// Each operation uses up one of the files that [`replace_originals`] makes.
pub const APPEND_TO_ORIGINALS: (&str, Workload) = ("append", append_to_originals);

/// Makes the files that the workloads expect in their working folder.
pub fn prepare(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder.join("a/b/c/d"))?;
    fs::write(folder.join(SMALL_FILE), [1; PAGE])?;
    fs::write(folder.join(LARGE_FILE), vec![1; LARGE_MIB * MIB])?;
    fs::create_dir(folder.join("wide"))?;
    (0..WIDE_ENTRIES).try_for_each(|number| fs::write(folder.join(format!("wide/{number}")), ""))
}

/// Makes `count` host files that no worker has seen. Their folder has a new name each time, which
/// the file [`ORIGINALS`] holds, so that nothing cached about earlier ones applies.
pub fn replace_originals(project: &Path, count: u64) -> io::Result<()> {
    if let Ok(old) = fs::read_to_string(project.join(ORIGINALS)) {
        fs::remove_dir_all(old)?;
    }
    let folder = tempfile::tempdir_in(project)?.keep();
    write_numbered_files(&folder, count, &[0; 64 << 10])?;
    fs::write(project.join(ORIGINALS), folder.as_os_str().as_encoded_bytes())
}

fn append_to_originals(count: u64) -> io::Result<Duration> {
    let folder = fs::read_to_string(ORIGINALS)?;
    let mut paths = (0..count).map(|number| numbered_file(folder.as_ref(), number));
    time(count, || {
        File::options().append(true).open(paths.next().unwrap_or_default())?.write_all(b"x")
    })
}

fn stat(count: u64) -> io::Result<Duration> {
    time(count, || check(usize::try_from(nix::sys::stat::stat(SMALL_FILE)?.st_size) == Ok(PAGE)))
}

fn stat_missing(count: u64) -> io::Result<Duration> {
    let is_missing = |error: io::Error| error.kind() == ErrorKind::NotFound;
    time(count, || check(fs::metadata("a/b/c/d/missing").is_err_and(is_missing)))
}

fn open_read(count: u64) -> io::Result<Duration> {
    let mut page = [0; PAGE];
    time(count, || File::open(SMALL_FILE)?.read_exact(&mut page))
}

fn create_unlink(count: u64) -> io::Result<Duration> {
    time(count, || {
        File::create_new("new")?.write_all(b"x")?;
        fs::remove_file("new")
    })
}

fn list(count: u64) -> io::Result<Duration> {
    time(count, || check(fs::read_dir("wide")?.flatten().count() == WIDE_ENTRIES))
}

/// The offsets of a large file's blocks, `stride` blocks apart, round and round.
fn offsets(block: usize, stride: usize) -> impl FnMut() -> u64 {
    let mut offset = 0;
    move || {
        offset = (offset + block * stride) % (LARGE_MIB * MIB);
        offset as u64
    }
}

fn read(count: u64, block: usize, stride: usize) -> io::Result<Duration> {
    let (file, mut buffer) = (File::open(LARGE_FILE)?, vec![0; block]);
    let mut offset = offsets(block, stride);
    time(count, || file.read_exact_at(&mut buffer, offset()))
}

/// Every sample writes over the same file. With a new one, a virtual machine's cost of fresh pages
/// would be all that is measured.
fn write(count: u64, block: usize, stride: usize) -> io::Result<Duration> {
    let file = File::options().write(true).open(LARGE_FILE)?;
    let (buffer, mut offset) = (vec![1; block], offsets(block, stride));
    time(count, || file.write_all_at(&buffer, offset()))
}

fn spawn(count: u64) -> io::Result<Duration> {
    time(count, || check(Command::new("/bin/true").status()?.success()))
}
