//! The records in which a file operation describes files. Another guest process may forge them.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, UNIX_EPOCH};

use sentry::protocol::file_record::{FileRecord, MAX_DEPTH, MAX_TEXT};
use tokio::io::{AsyncRead, AsyncReadExt};
use zerocopy::IntoBytes;

use super::{Entry, EntryKind};

const NAME_MAX: usize = 255;

pub(super) struct Record {
    pub(super) head: FileRecord,
    pub(super) name: Vec<u8>,
    pub(super) target: Vec<u8>,
}

fn forged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a process in the sandbox has garbled the answer")
}

/// Room for the name and the target that follow `head`.
fn room_after(head: &FileRecord) -> io::Result<[Vec<u8>; 2]> {
    let room = |length| usize::try_from(length).ok().filter(|_| length <= MAX_TEXT);
    let lengths = room(head.name_length).zip(room(head.target_length)).ok_or_else(forged)?;
    Ok([vec![0; lengths.0], vec![0; lengths.1]])
}

impl Record {
    /// None is the end of the stream.
    pub(super) fn read(from: &mut impl Read) -> io::Result<Option<Record>> {
        let mut head = FileRecord::default();
        from.read_exact(head.as_mut_bytes())?;
        let mut texts = room_after(&head)?;
        texts.iter_mut().try_for_each(|text| from.read_exact(text))?;
        Record::check(head, texts)
    }

    pub(super) async fn read_async(
        from: &mut (impl AsyncRead + Unpin),
    ) -> io::Result<Option<Record>> {
        let mut head = FileRecord::default();
        from.read_exact(head.as_mut_bytes()).await?;
        let mut texts = room_after(&head)?;
        for text in &mut texts {
            from.read_exact(text).await?;
        }
        Record::check(head, texts)
    }

    fn check(head: FileRecord, texts: [Vec<u8>; 2]) -> io::Result<Option<Record>> {
        let [name, target] =
            texts.map(|text| text[..memchr::memchr(0, &text).unwrap_or(text.len())].to_vec());
        let is_name = !matches!(&*name, b"" | b"." | b"..") && !name.contains(&b'/');
        match head.name_length {
            0 => Ok(None),
            _ if !is_name || name.len() > NAME_MAX || head.depth > MAX_DEPTH => Err(forged()),
            _ => Ok(Some(Record { head, name, target })),
        }
    }

    /// Writes it, with a NUL after its name and its target.
    pub(super) fn write(&self, to: &mut impl Write) -> io::Result<()> {
        let name_length = self.name.len() as u64 + 1;
        let target_length = self.target.len() as u64 + 1;
        let head = FileRecord { name_length, target_length, ..self.head };
        to.write_all(&[head.as_bytes(), &self.name, &[0], &self.target, &[0]].concat())
    }

    pub(super) fn kind(&self) -> EntryKind {
        match u32::try_from(self.head.mode).unwrap_or(0) & libc::S_IFMT {
            libc::S_IFREG => EntryKind::File,
            libc::S_IFDIR => EntryKind::Directory,
            libc::S_IFLNK => EntryKind::Symlink,
            _ => EntryKind::Other,
        }
    }

    pub(super) fn permissions(&self) -> u32 {
        (self.head.mode & 0o7777) as u32
    }

    pub(super) fn into_entry(self) -> Entry {
        let [seconds, nanoseconds] = self.head.modified;
        let whole = Duration::from_secs(seconds.cast_signed().unsigned_abs());
        let modified = match seconds.cast_signed() {
            ..0 => UNIX_EPOCH.checked_sub(whole),
            _ => UNIX_EPOCH.checked_add(whole),
        };
        let modified =
            modified.and_then(|time| time.checked_add(Duration::from_nanos(nanoseconds)));
        let kind = self.kind();
        Entry {
            kind,
            size: self.head.size,
            mode: self.permissions(),
            modified: modified.unwrap_or(UNIX_EPOCH),
            name: OsString::from_vec(self.name),
            target: (kind == EntryKind::Symlink).then(|| OsString::from_vec(self.target).into()),
        }
    }
}
