//! Finds the server names in a TLS ClientHello, which may be split over records.

use super::{MAX_HEAD, Malformed};

const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: usize = 0;

/// Whether a stream is TLS, or `None` if its first bytes leave that open. Some servers overlook
/// the version of a record, or skip records ahead of the hello, so those count too.
pub(super) fn is_tls(stream: &[u8]) -> Option<bool> {
    match stream {
        [20..=23, 3, ..]
        | [HANDSHAKE, 0..=15, _, _, _, CLIENT_HELLO, ..]
        | [ALERT, 0..=15, _, 0, 2, ..] => Some(true),
        [20..=23] => None,
        [ALERT | HANDSHAKE, 0..=15, ..] if stream.len() < 6 => None,
        _ => Some(false),
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
    }

    /// A field that begins with its length.
    fn vector(&mut self, width: usize) -> Option<Reader<'a>> {
        let length = self.number(width)?;
        self.take(length).map(Reader)
    }
}

/// The names in the hello at the start of the stream, or `None` while it is incomplete.
pub(super) fn server_names(stream: &[u8]) -> Result<Option<Vec<Vec<u8>>>, Malformed> {
    let mut records = Reader(stream);
    let mut message = Vec::new();
    while let (Some(header), Some(fragment)) = (records.take(3), records.vector(2)) {
        message.extend_from_slice(fragment.0);
        if header[0] != HANDSHAKE || fragment.0.is_empty() || message[0] != CLIENT_HELLO {
            return Err(Malformed);
        }
        let mut rest = Reader(&message[1..]);
        match rest.number(3) {
            Some(length) if length > MAX_HEAD => return Err(Malformed),
            Some(length) if length <= rest.0.len() => {
                return names_in(Reader(&rest.0[..length])).map(Some).ok_or(Malformed);
            }
            _ => {}
        }
    }
    Ok(None)
}

fn names_in(mut hello: Reader) -> Option<Vec<Vec<u8>>> {
    let _version_and_random = hello.take(34)?;
    let _session = hello.vector(1)?;
    let _ciphers = hello.vector(2)?;
    let _compression = hello.vector(1)?;
    let mut names = Vec::new();
    if hello.0.is_empty() {
        return Some(names);
    }
    let mut extensions = hello.vector(2)?;
    while !extensions.0.is_empty() {
        let kind = extensions.number(2)?;
        let mut extension = extensions.vector(2)?;
        if kind == SERVER_NAME {
            let mut list = extension.vector(2)?;
            while list.take(1).is_some() {
                names.push(list.vector(2)?.0.to_vec());
            }
        }
    }
    hello.0.is_empty().then_some(names)
}
