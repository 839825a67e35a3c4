//! The workloads. Each times its own loop and checks every result, so that a call that fails
//! fast is not taken for a fast call.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

const SMALL_FILE: &str = "a/b/c/d/file";
const LARGE_FILE: &str = "large";
const PAGE: usize = 4096;
const MIB: usize = 1 << 20;
const LARGE_MIB: usize = 64;
const WIDE_ENTRIES: usize = 1000;

/// Does its operation so many times, and returns how long that took.
type Workload = fn(u64) -> io::Result<Duration>;

pub const ALL: [(&str, Workload); 11] = [
    ("stat", stat),
    ("stat-missing", stat_missing),
    ("open-read-4k", open_read),
    ("create-unlink", create_unlink),
    ("list-1000", list),
    ("read-1m", read),
    ("write-1m", write),
    ("spawn", spawn),
    ("tcp-connect", tcp_connect),
    ("tcp-round-trip", tcp_round_trip),
    ("tcp-stream-1m", tcp_stream),
];

/// Makes the files that the workloads expect in their working folder.
pub fn prepare(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder.join("a/b/c/d"))?;
    fs::write(folder.join(SMALL_FILE), [1; PAGE])?;
    fs::write(folder.join(LARGE_FILE), vec![1; LARGE_MIB * MIB])?;
    // Its own repository, or the project would be the checkout that holds the folder.
    fs::create_dir(folder.join(".git"))?;
    fs::write(folder.join(".git/HEAD"), "")?;
    fs::create_dir(folder.join("wide"))?;
    (0..WIDE_ENTRIES).try_for_each(|number| fs::write(folder.join(format!("wide/{number}")), ""))
}

fn time(count: u64, mut operation: impl FnMut() -> io::Result<()>) -> io::Result<Duration> {
    let start = Instant::now();
    (0..count).try_for_each(|_| operation())?;
    Ok(start.elapsed())
}

fn check(holds: bool) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::other("wrong result")) }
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

/// The offset of each MiB of a large file, round and round.
fn offsets() -> impl FnMut() -> u64 {
    let mut all = (0..LARGE_MIB).cycle();
    move || (all.next().unwrap_or(0) * MIB) as u64
}

fn read(count: u64) -> io::Result<Duration> {
    let (file, mut buffer, mut offset) = (File::open(LARGE_FILE)?, vec![0; MIB], offsets());
    time(count, || file.read_exact_at(&mut buffer, offset()))
}

fn write(count: u64) -> io::Result<Duration> {
    let (file, buffer, mut offset) = (File::create_new("written")?, vec![1; MIB], offsets());
    fs::remove_file("written")?;
    time(count, || file.write_all_at(&buffer, offset()))
}

fn spawn(count: u64) -> io::Result<Duration> {
    time(count, || check(Command::new("/bin/true").status()?.success()))
}

fn connect(listener: &TcpListener) -> io::Result<(TcpStream, TcpStream)> {
    Ok((TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0))
}

fn listen() -> io::Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
}

fn tcp_connect(count: u64) -> io::Result<Duration> {
    let listener = listen()?;
    time(count, || {
        // The side that closes first keeps its port for a while, and the server has just the one.
        let (mut client, server) = connect(&listener)?;
        drop(server);
        check(client.read(&mut [0])? == 0)
    })
}

fn tcp_round_trip(count: u64) -> io::Result<Duration> {
    let (mut client, mut server) = connect(&listen()?)?;
    let mut byte = [0];
    time(count, || {
        client.write_all(&byte).and_then(|()| server.read_exact(&mut byte))?;
        server.write_all(&byte).and_then(|()| client.read_exact(&mut byte))
    })
}

fn tcp_stream(count: u64) -> io::Result<Duration> {
    let (mut client, mut server) = connect(&listen()?)?;
    let (sent, mut received) = (vec![1; MIB], vec![0; MIB]);
    let sender = std::thread::spawn(move || time(count, || client.write_all(&sent)));
    let elapsed = time(count, || server.read_exact(&mut received))?;
    check(sender.join().is_ok_and(|sending| sending.is_ok()))?;
    Ok(elapsed)
}
