//! Unpacks one layer into a file for each regular file's content, and an index of its entries.

use std::cell::Cell;
use std::fs::{self, File, FileTimes, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use ring::digest::SHA256;
use serde::{Deserialize, Serialize};
use tar::EntryType;

use super::Report;
use super::compression::decompress;
use super::manifest::check_digest;
use crate::digest;
use crate::error::{Context, Error, Result};
use crate::store::{VERSION, damaged};

const INDEX: &str = "index";
pub(super) const MAX_PATH: usize = 4096;
const MAX_ENTRIES: u64 = 2_000_000;
/// The most bytes of paths and link targets in an image, all of which are in memory at once.
const MAX_NAME_BYTES: u64 = 256 << 20;
/// The most bytes from one file's content to the next, which the tar reader holds in memory.
const MAX_HEADER: u64 = 1 << 20;
/// The most bytes after a tar's last entry.
const MAX_PADDING: u64 = 16 << 20;
pub(super) const BLOCK: u64 = 4096;
/// A later time may overflow.
const LATEST: Duration = Duration::from_secs(1 << 40);

#[derive(Serialize, Deserialize)]
pub(super) struct Index {
    version: u32,
    pub(super) entries: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    /// As the tar has it.
    pub(super) path: Vec<u8>,
    pub(super) kind: Kind,
    pub(super) status: Status,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Kind {
    Folder,
    /// Its content is in the file that is named after the entry's position.
    File {
        size: u64,
    },
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    Fifo,
    Device,
    /// A global PAX header, which names no file.
    Comment,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Status {
    pub(super) owner: (u32, u32),
    pub(super) permissions: u32,
    /// Since 1970.
    pub(super) modified: Duration,
}

impl Index {
    pub(super) fn read(folder: &Path) -> Result<Index> {
        let path = folder.join(INDEX);
        let bytes = fs::read(&path).at("read", &path)?;
        match postcard::from_bytes(&bytes) {
            Ok(version) if version > VERSION => Err(Error::NewerFormat { path, version }),
            _ => postcard::from_bytes(&bytes).map_err(|_| damaged(&path)),
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.entries.iter().map(Entry::size).sum()
    }
}

impl Entry {
    /// The space that it takes: whole blocks, and at least one.
    fn size(&self) -> u64 {
        let Kind::File { size } = self.kind else { return BLOCK };
        size.max(1).div_ceil(BLOCK).saturating_mul(BLOCK)
    }
}

/// What an image's layers have taken of their limits.
pub(super) struct Budget {
    max_size: u64,
    size: u64,
    entries: u64,
    name_bytes: u64,
}

impl Budget {
    pub(super) fn new(max_size: u64) -> Budget {
        Budget { max_size, size: 0, entries: 0, name_bytes: 0 }
    }

    pub(super) fn check_download(&self, size: u64) -> Result<()> {
        if size > self.max_size - self.size { Err(self.too_large()) } else { Ok(()) }
    }

    pub(super) fn take_entry(&mut self, entry: &Entry) -> Result<()> {
        let target = match &entry.kind {
            Kind::Symlink(target) | Kind::HardLink(target) => target.len(),
            _ => 0,
        };
        self.take(entry.size(), entry.path.len() + target)
    }

    /// For a folder that no entry names.
    pub(super) fn take_folder(&mut self, name: &[u8]) -> Result<()> {
        self.take(BLOCK, name.len())
    }

    fn take(&mut self, size: u64, name_bytes: usize) -> Result<()> {
        self.check_download(size)?;
        self.size += size;
        self.entries += 1;
        self.name_bytes += name_bytes as u64;
        if self.entries > MAX_ENTRIES || self.name_bytes > MAX_NAME_BYTES {
            let problem =
                format!("the image has over {MAX_ENTRIES} files, or 256 MiB of their names");
            return Err(Error::TooLarge(problem));
        }
        Ok(())
    }

    fn too_large(&self) -> Error {
        Error::TooLarge(format!("the image is larger than its limit of {} bytes", self.max_size))
    }
}

/// Hashes and counts what is read, and fails past `limit`.
struct Metered<'a, R> {
    source: R,
    hash: ring::digest::Context,
    count: &'a Cell<u64>,
    limit: &'a Cell<u64>,
}

impl<'a, R> Metered<'a, R> {
    fn new(source: R, count: &'a Cell<u64>, limit: &'a Cell<u64>) -> Self {
        Metered { source, hash: ring::digest::Context::new(&SHA256), count, limit }
    }
}

impl<R: Read> Metered<'_, R> {
    /// The digest of all that the source holds.
    fn finish(mut self) -> Result<String> {
        io::copy(&mut self, &mut io::sink()).map_err(unreadable)?;
        Ok(digest::text(&self.hash.finish()))
    }
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.hash.update(&buffer[..length]);
        self.count.update(|count| count + length as u64);
        if self.count.get() > self.limit.get() {
            return Err(io::Error::other("a header or the padding at its end is too long"));
        }
        Ok(length)
    }
}

/// Unpacks `blob` to the new `folder`. It must have the first of `digests`, and its tar the second.
pub(super) fn unpack(
    blob: impl Read,
    digests: (Option<&str>, &str),
    folder: &Path,
    budget: &mut Budget,
    report: Report,
) -> Result<Index> {
    fs::create_dir(folder).at("create", folder)?;
    let (blob_count, no_limit) = (Cell::new(0), Cell::new(u64::MAX));
    let mut blob = Metered::new(blob, &blob_count, &no_limit);
    let unpacked = unpack_tar(&mut blob, folder, budget, &mut || report(blob_count.get()));
    // A wrong digest explains a tar that cannot be read, so it comes first.
    if let (Ok(_) | Err(Error::Invalid(_)), Some(expected)) = (&unpacked, digests.0) {
        check_digest(expected, &blob.finish()?)?;
    }
    let (entries, found) = unpacked?;
    check_digest(digests.1, &found)?;
    let (index, path) = (Index { version: VERSION, entries }, folder.join(INDEX));
    let bytes = postcard::to_stdvec(&index).map_err(io::Error::other);
    bytes.and_then(|bytes| fs::write(&path, bytes)).at("write", &path)?;
    report(blob_count.get()).map(|()| index)
}

/// The entries of a tar, which may be compressed, and its digest.
fn unpack_tar(
    blob: impl Read,
    folder: &Path,
    budget: &mut Budget,
    report: &mut dyn FnMut() -> Result<()>,
) -> Result<(Vec<Entry>, String)> {
    let (count, limit) = (Cell::new(0_u64), Cell::new(MAX_HEADER));
    let allow = |more: u64| limit.set(count.get().saturating_add(more));
    let tar = Metered::new(decompress(blob).map_err(unreadable)?, &count, &limit);
    let mut archive = tar::Archive::new(tar);
    let (mut entries, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
    for member in archive.entries().map_err(unreadable)? {
        let mut member = match member {
            Err(_) if ends_unpadded(&entries, count.get(), limit.get()) => break,
            member => member.map_err(unreadable)?,
        };
        let entry = describe(&mut member).map_err(unreadable)?;
        budget.take_entry(&entry)?;
        if let Kind::File { size } = entry.kind {
            allow(size);
            let path = folder.join(entries.len().to_string());
            let mut file = File::create_new(&path).at("create", &path)?;
            let mut left = size;
            while left > 0 {
                let piece = &mut buffer[..usize::from(u16::try_from(left).unwrap_or(u16::MAX))];
                member.read_exact(piece).map_err(unreadable)?;
                file.write_all(piece).at("write", &path)?;
                left -= piece.len() as u64;
                report()?;
            }
            set_status(&file, &entry.status).at("write", &path)?;
        }
        entries.push(entry);
        allow(MAX_HEADER);
        report()?;
    }
    allow(MAX_PADDING);
    Ok((entries, archive.into_inner().finish()?))
}

/// Whether the tar stops right after a file's content, as umoci's `insert` leaves it. Go's reader
/// accepts that, and the digest still tells it from a cut.
fn ends_unpadded(entries: &[Entry], count: u64, limit: u64) -> bool {
    !entries.is_empty() && count + MAX_HEADER == limit
}

/// The mode that a file has on the host, where it must be readable and gains no privilege.
pub(super) fn host_permissions(permissions: u32, is_folder: bool) -> u32 {
    permissions & 0o777 | if is_folder { 0o700 } else { 0o400 }
}

fn set_status(file: &File, status: &Status) -> io::Result<()> {
    let time = UNIX_EPOCH + status.modified;
    file.set_permissions(Permissions::from_mode(host_permissions(status.permissions, false)))?;
    file.set_times(FileTimes::new().set_accessed(time).set_modified(time))
}

fn describe(member: &mut tar::Entry<impl Read>) -> io::Result<Entry> {
    let path = member.path_bytes().into_owned();
    let target = member.link_name_bytes().unwrap_or_default().into_owned();
    if [&path, &target].iter().any(|it| it.len() >= MAX_PATH || it.contains(&0)) {
        return Err(io::Error::other("a path is too long or holds a NUL byte"));
    }
    let kind = match member.header().entry_type() {
        EntryType::Regular if path.ends_with(b"/") => Kind::Folder,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            Kind::File { size: member.size() }
        }
        EntryType::Directory => Kind::Folder,
        EntryType::Symlink if !target.is_empty() => Kind::Symlink(target),
        EntryType::Link => Kind::HardLink(target),
        EntryType::Fifo => Kind::Fifo,
        EntryType::Char | EntryType::Block => Kind::Device,
        EntryType::XGlobalHeader => {
            let status = Status { owner: (0, 0), permissions: 0, modified: Duration::ZERO };
            return Ok(Entry { path, kind: Kind::Comment, status });
        }
        _ => return Err(io::Error::other("an entry is of an unknown type")),
    };
    let header = member.header();
    // Go reads an empty field as 0.
    let id = |id: io::Result<u64>| u32::try_from(id.unwrap_or(0)).map_err(io::Error::other);
    let mut status = Status {
        owner: (id(header.uid())?, id(header.gid())?),
        permissions: header.mode()? & 0o7777,
        modified: Duration::from_secs(header.mtime().unwrap_or(0)),
    };
    for extension in member.pax_extensions()?.into_iter().flatten().flatten() {
        match (extension.key().unwrap_or_default(), extension.value()) {
            ("mtime", Ok(time)) => status.modified = pax_time(time).unwrap_or(status.modified),
            (key, _) if key.starts_with("GNU.sparse.") => {
                return Err(io::Error::other("a file is in PAX's sparse format"));
            }
            _ => {}
        }
    }
    status.modified = status.modified.min(LATEST);
    Ok(Entry { path, kind, status })
}

fn pax_time(text: &str) -> Option<Duration> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds: u32 = format!("{fraction:0<9}").get(..9)?.parse().ok()?;
    Some(Duration::new(seconds.parse().ok()?, nanoseconds))
}

fn unreadable(error: io::Error) -> Error {
    Error::Invalid(format!(
        "a layer is no tar that usrun can read, plain or in gzip or zstd: {error}"
    ))
}
