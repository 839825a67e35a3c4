//! Reads the paths in a git index, versions 2 to 4 (see gitformat-index(5)).

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use crate::repository as project;

const STAT_SIZE: usize = 40;
const MODE_FIELD: std::ops::Range<usize> = 24..28;
const EXTENDED_FLAG: u16 = 0x4000;
const LONGEST_PATH: u64 = 4096;
const MOST_MATCHES: usize = 10_000;

/// The paths that git tracks in the work tree `top` and that `wanted` accepts, up to 10,000.
pub fn tracked_by_git(top: &Path, wanted: impl Fn(&[u8]) -> bool) -> Vec<Vec<u8>> {
    let read = |git_folder: &Path| {
        let settings = project::read_small_file(&git_folder.join("config"))
            .or_else(|| project::read_small_file(&git_folder.join("../../config")));
        let index = BufReader::new(project::open_regular(&git_folder.join("index"))?);
        paths(index, hash_size(&settings.unwrap_or_default()), wanted).ok()
    };
    project::git_folder(top).as_deref().and_then(read).unwrap_or_default()
}

/// The size of an object's name in a repository with these settings.
fn hash_size(settings: &[u8]) -> usize {
    let is_sha256 = |line: &str| line.contains("objectformat") && line.contains("sha256");
    if String::from_utf8_lossy(settings).to_ascii_lowercase().lines().any(is_sha256) {
        32
    } else {
        20
    }
}

/// The paths in `index` that `wanted` accepts.
fn paths(
    index: impl BufRead,
    hash_size: usize,
    wanted: impl Fn(&[u8]) -> bool,
) -> io::Result<Vec<Vec<u8>>> {
    let mut matches = Vec::new();
    each_entry(index, hash_size, |path, _| {
        if matches.len() < MOST_MATCHES && wanted(path) {
            matches.push(path.to_vec());
        }
    })?;
    Ok(matches)
}

/// Calls `visit` with each entry's path and what is staged for it: its mode, object and flags.
pub fn each_entry(
    mut index: impl BufRead,
    hash_size: usize,
    mut visit: impl FnMut(&[u8], [&[u8]; 2]),
) -> io::Result<()> {
    let signature: [u8; 4] = read_array(&mut index)?;
    let version = u32::from_be_bytes(read_array(&mut index)?);
    let count = u32::from_be_bytes(read_array(&mut index)?);
    if &signature != b"DIRC" || !(2..=4).contains(&version) {
        return Err(ErrorKind::InvalidData.into());
    }
    let (mut path, mut header) = (Vec::new(), [0; STAT_SIZE + 32 + 4]);
    for _ in 0..count {
        let mut header_size = STAT_SIZE + hash_size + 2;
        index.read_exact(&mut header[..header_size])?;
        let flags = u16::from_be_bytes([header[header_size - 2], header[header_size - 1]]);
        if flags & EXTENDED_FLAG != 0 {
            index.read_exact(&mut header[header_size..][..2])?;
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
            index.read_exact(&mut [0; 7][..7 - (header_size + path.len()) % 8])?;
        }
        visit(&path, [&header[MODE_FIELD], &header[STAT_SIZE..header_size]]);
    }
    Ok(())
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
