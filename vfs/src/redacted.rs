//! A host file as a guest reads it when the view redacts it: a copy in memory, of the same length.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::view::credentials::{holds_credential, redact};
use crate::{Kind, Result, Stat, host};

/// A larger file of settings cannot be opened.
const LARGEST: u64 = 16 << 20;

fn read(file: &File, stat: &Stat) -> Result<Vec<u8>> {
    let size = usize::try_from(stat.size).ok().filter(|_| stat.size <= LARGEST);
    let mut text = vec![0; size.ok_or(Errno::EFBIG)?];
    let count = file.read_at(&mut text, 0).map_err(|error| host::errno(&error))?;
    text.truncate(count);
    Ok(text)
}

/// `file` itself if it holds no credential.
pub fn copy_of(file: File, stat: &Stat, flags: OFlag) -> Result<OwnedFd> {
    let Some(text) = redact(&read(&file, stat)?) else { return Ok(file.into()) };
    let mut copy = File::from(memfd_create(c"redacted", MFdFlags::MFD_CLOEXEC)?);
    copy.write_all(&text).map_err(|error| host::errno(&error))?;
    host::reopen(&copy, flags)
}

/// Whether the host has a file at `path` whose copy would differ.
pub fn differs(path: &[u8]) -> bool {
    let Ok(file) = host::open(path, OFlag::O_NONBLOCK | OFlag::O_NOCTTY) else { return false };
    let stat = host::stat(&file).ok().filter(|stat| stat.kind() == Kind::File);
    stat.is_some_and(|stat| read(&file.into(), &stat).is_ok_and(|text| holds_credential(&text)))
}
