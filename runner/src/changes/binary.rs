//! The parts of git's binary patch format. Both stream, so a file may have any size.

use std::io::{self, Read};

use flate2::Compression;
use flate2::read::ZlibEncoder;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// A line's first character gives the number of bytes that it encodes.
const LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// The name that git gives `size` bytes of content.
pub(super) fn blob_id(mut content: impl Read, size: u64, is_sha256: bool) -> io::Result<String> {
    let mut hash = Context::new(if is_sha256 { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY });
    hash.update(format!("blob {size}\0").as_bytes());
    let mut buffer = vec![0; 1 << 16];
    loop {
        match content.read(&mut buffer)? {
            0 => return Ok(crate::text::hex(hash.finish().as_ref())),
            count => hash.update(&buffer[..count]),
        }
    }
}

/// The lines of a "literal" hunk: the content, deflated, in base 85.
pub(super) fn literal_lines(content: impl Read) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let mut deflated = io::BufReader::new(ZlibEncoder::new(content, Compression::fast()));
    std::iter::from_fn(move || {
        let mut chunk = Vec::with_capacity(LENGTHS.len());
        match deflated.by_ref().take(LENGTHS.len() as u64).read_to_end(&mut chunk) {
            Ok(0) => None,
            result => Some(result.map(|_| encode_line(&chunk))),
        }
    })
}

fn encode_line(chunk: &[u8]) -> Vec<u8> {
    let mut line = vec![LENGTHS[chunk.len() - 1]];
    for group in chunk.chunks(4) {
        let mut padded = [0; 4];
        padded[..group.len()].copy_from_slice(group);
        let value = u32::from_be_bytes(padded);
        line.extend((0..5).rev().map(|place| BASE85[(value / 85u32.pow(place) % 85) as usize]));
    }
    line
}
