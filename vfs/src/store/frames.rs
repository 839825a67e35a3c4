//! The container that the journal and the undo log share.
//!
//! A file is eight bytes of magic, a 32-bit version, and then frames. A frame is its payload's
//! length, a CRC-32 of that length and the payload, and the payload: postcard values end to end.
//! Numbers are little-endian. A frame counts whole or not at all.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::damage::damaged_length;
use super::{Context, StoreError};

const HEADER_LENGTH: usize = 12;
pub(super) const FRAME_HEAD_LENGTH: usize = 8;

pub struct Format {
    pub magic: [u8; 8],
    pub version: u32,
}

/// How far a file was read.
pub struct Extent {
    /// The length of the good part.
    pub good: u64,
    /// If damage follows, and not the end or a cut frame: where good frames go on.
    pub damaged_to: Option<u64>,
}

impl Format {
    pub fn header(&self) -> Vec<u8> {
        [self.magic.as_slice(), &self.version.to_le_bytes()].concat()
    }

    /// Calls `visit` with each frame after the first `known` bytes, up to one that is cut short
    /// or damaged. `visit` returns `None` for a payload that it cannot read.
    pub fn read(
        &self,
        path: &Path,
        known: u64,
        visit: impl FnMut(&[u8]) -> Option<()>,
    ) -> Result<Extent, StoreError> {
        self.read_between(path, known, u64::MAX, visit)
    }

    /// The same, but it stops at the frame that starts at `until`.
    pub fn read_between(
        &self,
        path: &Path,
        known: u64,
        until: u64,
        mut visit: impl FnMut(&[u8]) -> Option<()>,
    ) -> Result<Extent, StoreError> {
        let file = File::open(path).context("open", path)?;
        let mut reader = BufReader::with_capacity(256 * 1024, file);
        let mut buffer = Vec::new();
        let fill = |reader: &mut BufReader<File>, buffer: &mut Vec<u8>, length: usize| {
            buffer.clear();
            let read = reader.take(length as u64).read_to_end(buffer);
            read.map(|count| count == length).context("read", path)
        };
        let damaged = || StoreError::Damaged { path: path.to_owned() };

        if !fill(&mut reader, &mut buffer, HEADER_LENGTH)? {
            let empty = Extent { good: 0, damaged_to: None };
            return self.header().starts_with(&buffer).then_some(empty).ok_or_else(damaged);
        }
        let found = buffer.strip_prefix(&self.magic).map(number).ok_or_else(damaged)?;
        if found > self.version {
            let (path, known) = (path.to_owned(), self.version);
            return Err(StoreError::NewerFormat { path, found, known });
        }
        let mut good = known.max(HEADER_LENGTH as u64);
        reader.seek(SeekFrom::Start(good)).context("read", path)?;
        while good < until && fill(&mut reader, &mut buffer, FRAME_HEAD_LENGTH)? {
            let (length, sum) = (number(&buffer), number(&buffer[4..]));
            if !fill(&mut reader, &mut buffer, length as usize)? || checksum(length, &buffer) != sum
            {
                break;
            }
            visit(&buffer).ok_or_else(damaged)?;
            good += FRAME_HEAD_LENGTH as u64 + u64::from(length);
        }
        if good >= until {
            return Ok(Extent { good, damaged_to: None });
        }
        buffer.clear();
        reader.seek(SeekFrom::Start(good)).context("read", path)?;
        reader.read_to_end(&mut buffer).context("read", path)?;
        let damaged_to = damaged_length(&buffer, good).map(|length| good + length as u64);
        Ok(Extent { good, damaged_to })
    }
}

/// Calls `visit` with each value in a frame's payload.
pub fn each_value<'a, T: Deserialize<'a>>(
    mut payload: &'a [u8],
    mut visit: impl FnMut(T) -> Option<()>,
) -> Option<()> {
    while !payload.is_empty() {
        let (value, rest) = postcard::take_from_bytes(payload).ok()?;
        visit(value)?;
        payload = rest;
    }
    Some(())
}

/// Frames being put together in memory.
#[derive(Default)]
pub struct Frames {
    bytes: Vec<u8>,
    /// Where the frame that is still being filled starts.
    open: Option<usize>,
}

impl Frames {
    /// Adds a value to the open frame, and opens one if there is none.
    pub fn push(&mut self, value: &impl Serialize) {
        if self.open.is_none() {
            self.open = Some(self.bytes.len());
            self.bytes.extend([0; FRAME_HEAD_LENGTH]);
        }
        postcard::to_io(value, &mut self.bytes).expect("plain data can be written to memory");
    }

    /// Adds a value as a frame of its own.
    pub fn push_alone(&mut self, value: &impl Serialize) {
        self.push(value);
        self.seal();
    }

    pub fn seal(&mut self) {
        let Some(start) = self.open.take() else { return };
        let (head, payload) = self.bytes[start..].split_at_mut(FRAME_HEAD_LENGTH);
        let length = u32::try_from(payload.len()).expect("a frame holds a bounded set of values");
        head[..4].copy_from_slice(&length.to_le_bytes());
        head[4..].copy_from_slice(&checksum(length, payload).to_le_bytes());
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Seals the open frame and hands over everything.
    pub fn take(&mut self) -> Vec<u8> {
        self.seal();
        std::mem::take(&mut self.bytes)
    }
}

pub(super) fn number(bytes: &[u8]) -> u32 {
    bytes.first_chunk().copied().map_or(0, u32::from_le_bytes)
}

/// Covers the length too, so that a run of zeros is not a valid frame.
pub(super) fn checksum(length: u32, payload: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&length.to_le_bytes());
    hasher.update(payload);
    hasher.finalize()
}
