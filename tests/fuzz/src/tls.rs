//! TLS hellos. rustls, reading what the inspector lets through, must find no other server name.
//!
//! An input is the size of the pieces in one byte, and then the client's stream.

use netstack::Inspector;
use rustls::server::Acceptor;

use crate::inspect::{SITE, feed, is_site};

pub fn check(input: &[u8]) -> bool {
    let [piece, stream @ ..] = input else { return false };
    let (cleared, is_allowed) = feed(Inspector::new(SITE.into()), stream, *piece);
    assert!(stream.starts_with(&cleared), "the stream was changed");
    let Some(name) = server_name(&cleared) else { return false };
    assert!(is_site(name.as_bytes()), "a hello for {name:?} passed");
    is_allowed
}

fn server_name(mut stream: &[u8]) -> Option<String> {
    let mut server = Acceptor::default();
    while server.read_tls(&mut stream).ok()? > 0 {
        if let Some(accepted) = server.accept().ok()? {
            return accepted.client_hello().server_name().map(String::from);
        }
    }
    None
}

/// `bytes` after their length in `width` bytes.
fn vector(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[size_of::<usize>() - width..], bytes].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let extension = |kind, content: &[u8]| [vec![0, kind], vector(2, content)].concat();
    let extensions = [
        extension(43, &vector(1, &[3, 4])),
        extension(0, &vector(2, &[vec![0], vector(2, SITE.as_bytes())].concat())),
        extension(13, &vector(2, &[8, 4])),
    ];
    let (session, ciphers, compression) = (vector(1, &[]), vector(2, &[0x13, 1]), vector(1, &[0]));
    let hello = [vec![3; 34], session, ciphers, compression, vector(2, &extensions.concat())];
    let message = [vec![1], vector(3, &hello.concat())].concat();
    let seed = |(piece, record_size)| {
        let record = |part| [vec![22, 3, 1], vector(2, part)].concat();
        [piece].into_iter().chain(message.chunks(record_size).flat_map(record)).collect()
    };
    [(0, 1000), (1, 1000), (5, 40), (0, 3)].map(seed).into()
}
