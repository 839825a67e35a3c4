//! Reading files without reading their holes, of which a guest can make terabytes at no cost.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

const CHUNK: u64 = 128 * 1024;

/// The first range of data at or after `offset`, within `size`.
fn next_data(file: &File, offset: u64, size: u64) -> Range<u64> {
    let seek = |from: u64, to| lseek(file, from.cast_signed(), to).map(i64::cast_unsigned);
    match seek(offset, Whence::SeekData) {
        Ok(start) if start < size => {
            start..seek(start, Whence::SeekHole).unwrap_or(size).clamp(start + 1, size)
        }
        Ok(_) | Err(Errno::ENXIO) => size..size,
        Err(_) => offset..size,
    }
}

/// How many of a file's first `size` bytes lie in holes. It moves the file's position.
pub fn hole_bytes(file: &File, size: u64) -> u64 {
    let (mut offset, mut holes) = (0, 0);
    while offset < size {
        let data = next_data(file, offset, size);
        holes += data.start - offset;
        offset = data.end;
    }
    holes
}

/// Whether two files of `size` bytes are equal. Only a hole in both is passed over.
pub(crate) fn are_equal(one: &File, other: &File, size: u64) -> io::Result<bool> {
    let mut buffers = [Vec::new(), Vec::new()];
    let mut offset = 0;
    // The next data of each. A small file is read at once, without asking.
    let mut ahead = [(); 2].map(|()| if size <= CHUNK { 0..size } else { 0..0 });
    while offset < size {
        for (file, data) in [one, other].into_iter().zip(&mut ahead) {
            if data.end <= offset {
                *data = next_data(file, offset, size);
            }
        }
        let first = ahead.iter().min_by_key(|data| data.start).unwrap_or(&ahead[0]);
        offset = offset.max(first.start);
        let length = CHUNK.min(first.end - offset);
        for (file, buffer) in [one, other].into_iter().zip(&mut buffers) {
            buffer.resize(usize::try_from(length).map_err(io::Error::other)?, 0);
            file.read_exact_at(buffer, offset)?;
        }
        if buffers[0] != buffers[1] {
            return Ok(false);
        }
        offset += length;
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Far more than a test could read.
    const SIZE: u64 = 1 << 40;

    fn file_with(bytes: &[(u64, u8)]) -> File {
        let file = tempfile::tempfile().unwrap();
        file.set_len(SIZE).unwrap();
        bytes.iter().for_each(|&(at, byte)| file.write_all_at(&[byte], at).unwrap());
        file
    }

    #[test]
    fn files_are_equal_by_their_bytes_wherever_their_holes_are() {
        let equal = |one, other| are_equal(&file_with(one), &file_with(other), SIZE).unwrap();
        assert!(equal(&[], &[]));
        assert!(equal(&[(SIZE / 2, 1), (0, 0)], &[(SIZE / 2, 1), (SIZE - 1, 0)]));
        assert!(!equal(&[(SIZE / 2, 1)], &[(SIZE / 2, 1), (SIZE - 1, 1)]));
        assert!(!equal(&[(SIZE / 4, 1), (SIZE / 2, 1)], &[(SIZE / 2, 1)]));
    }

    #[test]
    fn holes_are_measured() {
        assert_eq!(hole_bytes(&file_with(&[]), SIZE), SIZE);
        let holes = hole_bytes(&file_with(&[(0, 1), (SIZE / 2, 1)]), SIZE);
        assert!((SIZE - (8 << 20)..SIZE).contains(&holes), "{holes}");
    }
}
