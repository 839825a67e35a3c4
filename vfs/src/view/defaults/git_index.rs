//! Reads the paths in a git index, versions 2 to 4 (see gitformat-index(5)).

use std::io::{self, BufRead, ErrorKind, Read};

const STAT_SIZE: usize = 40;
const EXTENDED_FLAG: u16 = 0x4000;
const LONGEST_PATH: u64 = 4096;
const MOST_MATCHES: usize = 10_000;

/// The size of an object's name in a repository with these settings.
pub(super) fn hash_size(settings: &[u8]) -> usize {
    let is_sha256 = |line: &str| line.contains("objectformat") && line.contains("sha256");
    if String::from_utf8_lossy(settings).to_ascii_lowercase().lines().any(is_sha256) {
        32
    } else {
        20
    }
}

/// The paths in `index` that `wanted` accepts.
pub(super) fn paths(
    mut index: impl BufRead,
    hash_size: usize,
    wanted: impl Fn(&[u8]) -> bool,
) -> io::Result<Vec<Vec<u8>>> {
    let signature: [u8; 4] = read_array(&mut index)?;
    let version = u32::from_be_bytes(read_array(&mut index)?);
    let count = u32::from_be_bytes(read_array(&mut index)?);
    if &signature != b"DIRC" || !(2..=4).contains(&version) {
        return Err(ErrorKind::InvalidData.into());
    }
    let (mut matches, mut path, mut skipped) = (Vec::new(), Vec::new(), [0; STAT_SIZE + 32]);
    for _ in 0..count {
        let mut header_size = STAT_SIZE + hash_size;
        index.read_exact(&mut skipped[..header_size])?;
        header_size += 2;
        if u16::from_be_bytes(read_array(&mut index)?) & EXTENDED_FLAG != 0 {
            index.read_exact(&mut skipped[..2])?;
            header_size += 2;
        }
        // Version 4 stores each path as a change to the one before.
        let dropped = if version == 4 { read_offset(&mut index)? } else { path.len() };
        path.truncate(path.len().saturating_sub(dropped));
        index.by_ref().take(LONGEST_PATH).read_until(0, &mut path)?;
        if path.pop() != Some(0) || path.len() as u64 > LONGEST_PATH {
            return Err(ErrorKind::InvalidData.into());
        }
        if version < 4 {
            index.read_exact(&mut skipped[..7 - (header_size + path.len()) % 8])?;
        }
        if matches.len() < MOST_MATCHES && wanted(&path) {
            matches.push(path.clone());
        }
    }
    Ok(matches)
}

fn read_array<const N: usize>(from: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Git's variable-length "offset encoding".
fn read_offset(from: &mut impl Read) -> io::Result<usize> {
    let mut value = 0usize;
    loop {
        let [byte] = read_array(from)?;
        value = value.saturating_add(usize::from(byte & 0x7f));
        if byte & 0x80 == 0 {
            return Ok(value);
        }
        value = value.saturating_add(1).saturating_mul(128);
    }
}
