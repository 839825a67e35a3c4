//! Turns what [`FileOp::Pack`](super::FileOp::Pack) writes into a tar archive, and one into what
//! [`FileOp::Unpack`](super::FileOp::Unpack) reads. No file of the host is touched.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use sentry::protocol::file_record::{FileRecord, MAX_TEXT};
use tar::{Archive, Builder, EntryType, Header};
use zerocopy::IntoBytes;

use super::EntryKind;
use super::record::Record;
use crate::error::{Context, Error, Result, reason};
use crate::text::{display, escape, size};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// The most bytes of headers that one entry may have, since they are held in memory.
const MAX_HEADERS: u64 = 1 << 20;
/// The most bytes that the records of folders may take, since they are too.
const MAX_FOLDER_RECORDS: usize = 32 << 20;
/// What each entry counts for beside its content, so that their number is bounded.
const ENTRY_COST: u64 = 512;

/// Writes the tar archive of a packed folder. It has regular files, folders and symlinks, and a
/// hard link is a copy. If the operation broke off, the error names the file at which it did.
pub fn packed_to_tar(packed: impl Read, tar: impl Write) -> Result<()> {
    let mut packed = BufReader::new(packed);
    let mut archive = Builder::new(tar);
    let (mut path, mut open_folders) = (PathBuf::new(), 0);
    while let Some(record) = Record::read(&mut packed).at("pack", &path)? {
        // A guest can write these records, and a name below a symlink could lead out when unpacked.
        if record.head.depth > open_folders {
            return Err(io::Error::from(io::ErrorKind::NotADirectory)).at("pack", &path);
        }
        open_folders = record.head.depth + u64::from(record.kind() == EntryKind::Directory);
        while path.iter().count() as u64 > record.head.depth {
            path.pop();
        }
        path.push(OsStr::from_bytes(&record.name));
        append(&mut archive, &record, &path, &mut packed).at("pack", &path)?;
    }
    archive.into_inner().and_then(|mut tar| tar.flush()).to("write the archive")
}

fn append(
    archive: &mut Builder<impl Write>,
    record: &Record,
    path: &Path,
    packed: &mut impl Read,
) -> io::Result<()> {
    let header = |kind, size| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(record.permissions());
        header.set_mtime(record.head.modified[0].cast_signed().max(0).cast_unsigned());
        header.set_uid(record.head.owner[0].into());
        header.set_gid(record.head.owner[1].into());
        header
    };
    match record.kind() {
        EntryKind::File => {
            let mut content = packed.take(record.head.size);
            archive.append_data(
                &mut header(EntryType::Regular, content.limit()),
                path,
                &mut content,
            )?;
            if content.limit() > 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
        }
        EntryKind::Directory => {
            archive.append_data(&mut header(EntryType::Directory, 0), path, io::empty())
        }
        EntryKind::Symlink => {
            let mut header = header(EntryType::Symlink, 0);
            // `append_link` would tidy a short target up.
            match header.set_link_name_literal(&record.target) {
                Ok(()) => archive.append_data(&mut header, path, io::empty()),
                Err(_) => archive.append_link(&mut header, path, OsStr::from_bytes(&record.target)),
            }
        }
        EntryKind::Other => Ok(()),
    }
}

/// A reader that fails once its allowance is used up.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("an entry has over 1 MiB of headers"))?);
        Ok(length)
    }
}

fn unreadable(error: io::Error) -> Error {
    let cause = escape(reason(&error).as_bytes()).chars().take(200).collect::<String>();
    Error::BadOption(format!("this is no whole tar archive, plain or gzipped: {cause}"))
}

/// Reads a tar archive, which may be gzipped, and writes what unpacks it. Owners are left out.
///
/// A faulty archive gives [`Error::BadOption`], and one that holds more than `limit` bytes EFBIG.
/// Each entry counts for 512 bytes beside its content.
pub fn tar_to_packed(tar: impl Read, mut packed: impl Write, limit: u64) -> Result<()> {
    const ACTION: &str = "store the archive";
    let mut tar = BufReader::new(tar);
    let plain: Box<dyn Read> = match tar.fill_buf().to(ACTION)?.starts_with(&GZIP_MAGIC) {
        true => Box::new(MultiGzDecoder::new(tar)),
        false => Box::new(tar),
    };
    let allowance = Cell::new(MAX_HEADERS);
    let mut archive = Archive::new(Rationed(plain, &allowance));
    let mut room = limit;
    let mut folders = Vec::new();
    for entry in archive.entries().map_err(unreadable)? {
        let mut entry = entry.map_err(unreadable)?;
        let cost = entry.size().saturating_add(ENTRY_COST.max(MAX_HEADERS - allowance.get()));
        room = room.checked_sub(cost).ok_or(nix::errno::Errno::EFBIG).to("unpack the archive")?;
        if let Some(mut record) = record_of(&entry)? {
            if record.kind() == EntryKind::Directory {
                // Its permissions and time are set again once all that is in it has been made.
                record.write(&mut folders).to(ACTION)?;
                record.head.mode |= 0o700;
            }
            record.write(&mut packed).to(ACTION)?;
            allowance.set(record.head.size);
            copy_content(&mut entry, &mut packed, record.head.size)?;
        }
        if folders.len() > MAX_FOLDER_RECORDS {
            let most = size(MAX_FOLDER_RECORDS as u64);
            return Err(Error::BadOption(format!("its folders' names take over {most}; split it")));
        }
        allowance.set(MAX_HEADERS);
    }
    // Gzip's checksum comes last.
    io::copy(&mut archive.into_inner().0.take(limit), &mut io::sink()).map_err(unreadable)?;
    folders.extend(FileRecord::default().as_bytes());
    packed.write_all(&folders).and_then(|()| packed.flush()).to(ACTION)
}

fn copy_content(entry: &mut impl Read, packed: &mut impl Write, mut left: u64) -> Result<()> {
    let mut buffer = [0; 16 << 10];
    while left > 0 {
        let length = usize::try_from(left).map_or(buffer.len(), |left| left.min(buffer.len()));
        entry.read_exact(&mut buffer[..length]).map_err(unreadable)?;
        packed.write_all(&buffer[..length]).to("store the archive")?;
        left -= length as u64;
    }
    Ok(())
}

/// None for an entry that makes no file.
fn record_of(entry: &tar::Entry<impl Read>) -> Result<Option<Record>> {
    let header = entry.header();
    let path = entry.path_bytes();
    let refuse = |problem: &str| {
        let name: String = display(OsStr::from_bytes(&path)).chars().take(200).collect();
        Error::BadOption(format!("nothing was unpacked: '{name}' in the archive {problem}"))
    };
    let link = entry.link_name_bytes().unwrap_or_default();
    let (kind, target, size) = match header.entry_type() {
        EntryType::XGlobalHeader => return Ok(None),
        EntryType::Directory => (libc::S_IFDIR, Some(Vec::new()), 0),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            (libc::S_IFREG, Some(Vec::new()), entry.size())
        }
        EntryType::Symlink => (libc::S_IFLNK, Some(link.to_vec()), 0),
        EntryType::Link => (0, below_the_top(&link), 0),
        _ => return Err(refuse("is no file, folder or link; leave it out")),
    };
    let (name, target) = (below_the_top(&path).zip(target))
        .ok_or_else(|| refuse("leads out of the folder; pack it without '..'"))?;
    if [&name, &target].iter().any(|text| text.len() as u64 >= MAX_TEXT || text.contains(&0)) {
        return Err(refuse("has a name or target with a NUL, or of over 4,095 bytes"));
    }
    let head = FileRecord {
        mode: (kind | header.mode().map_err(unreadable)? & 0o7777).into(),
        size,
        modified: [header.mtime().unwrap_or(0), 0],
        ..FileRecord::default()
    };
    // GNU tar stores a file that is named twice as a hard link to itself.
    let is_void = name.is_empty() || kind == 0 && name == target;
    Ok((!is_void).then_some(Record { head, name, target }))
}

/// `path` without a leading slash or any `.`, unless it has a `..`.
fn below_the_top(path: &[u8]) -> Option<Vec<u8>> {
    let names = path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
    let names: Vec<&[u8]> = names.collect();
    (!names.contains(&&b".."[..])).then(|| names.join(&b'/'))
}
