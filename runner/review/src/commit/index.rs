//! What a git index stages, apart from the file status that `git status` refreshes in it.
//!
//! Version 1 of the undo log has a checksum of this, so it cannot be left to git. The format is in
//! gitformat-index(5).

use vfs::bytes_path::names;

/// The sizes of an object's name under SHA-1 and SHA-256.
const HASH_SIZES: [usize; 2] = [20, 32];
const STAT_SIZE: usize = 40;
const MODE_FIELD: std::ops::Range<usize> = 24..28;
const EXTENDED_FLAG: u8 = 0x40;
const LONGEST_PATH: usize = 4096;
pub const LARGEST: u64 = 128 << 20;

pub fn is_index(path: &[u8]) -> bool {
    let mut names = names(path).rev();
    names.next() == Some(b"index") && names.any(|name| name.ends_with(b".git"))
}

/// A checksum of every entry's mode, object, flags and path. `None` if the index is damaged, or is
/// split and so says only part of what is staged.
pub fn checksum(index: &[u8]) -> Option<u32> {
    HASH_SIZES.into_iter().find_map(|hash_size| checksum_with(index, hash_size))
}

fn checksum_with(mut rest: &[u8], hash_size: usize) -> Option<u32> {
    let number = |rest: &mut &[u8]| Some(u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?));
    rest = rest.strip_prefix(b"DIRC")?;
    let version = number(&mut rest).filter(|version| (2..=4).contains(version))?;
    let (mut sum, mut path) = (crc32fast::Hasher::new(), Vec::new());
    for _ in 0..number(&mut rest)? {
        let is_extended = rest.get(STAT_SIZE + hash_size)? & EXTENDED_FLAG != 0;
        let header = rest.split_off(..STAT_SIZE + hash_size + if is_extended { 4 } else { 2 })?;
        // Version 4 stores each path as a change to the one before.
        let dropped = if version == 4 { offset(&mut rest)? } else { path.len() };
        path.truncate(path.len().saturating_sub(dropped));
        path.extend(rest.split_off(..rest.iter().position(|&byte| byte == 0)?)?);
        let padding = if version == 4 { 1 } else { 8 - (header.len() + path.len()) % 8 };
        rest.split_off(..padding).filter(|_| path.len() <= LONGEST_PATH)?;
        [&header[MODE_FIELD], &header[STAT_SIZE..], &path, b"\0"]
            .iter()
            .for_each(|it| sum.update(it));
    }
    // Only with the right size do the extensions end where the checksum starts.
    while rest.len() != hash_size {
        rest.split_off(..4)
            .filter(|&name| name != b"link" && name.iter().all(u8::is_ascii_alphabetic))?;
        let length = number(&mut rest)?;
        rest.split_off(..length as usize)?;
    }
    Some(sum.finalize())
}

/// Git's variable-length "offset encoding".
fn offset(rest: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = rest.split_off_first()?;
        value = value.saturating_add(usize::from(byte & 0x7f));
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.saturating_add(1).saturating_mul(128);
    }
}
