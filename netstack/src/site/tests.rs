use proptest::prelude::*;

use super::*;

const SITE: &str = "example.test";

fn prefixed(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&bytes.len().to_be_bytes()[8 - width..], bytes].concat()
}

fn hello(name: &str, record_size: usize) -> Vec<u8> {
    let list = prefixed(2, &[&[0], &prefixed(2, name.as_bytes())[..]].concat());
    let extensions = [&[0, 43, 0, 3, 2, 3, 4, 0, 0][..], &prefixed(2, &list)].concat();
    let body = [&[3; 34][..], &[0], &[0, 2, 0x13, 1], &[1, 0], &prefixed(2, &extensions)].concat();
    let message = [&[1], &prefixed(3, &body)[..]].concat();
    message
        .chunks(record_size)
        .flat_map(|part| [&[22, 3, 1], &prefixed(2, part)[..]].concat())
        .collect()
}

/// What passes when the stream arrives in pieces of the given size, and the verdict.
fn inspect(stream: &[u8], piece: usize) -> (Vec<u8>, Result<(), Violation>) {
    let mut inspector = Inspector::new(SITE.into());
    let mut cleared = Vec::new();
    let verdict = stream.chunks(piece).try_for_each(|part| inspector.feed(part, &mut cleared));
    (cleared, verdict)
}

fn request(host: &str, body: &[u8], chunked: bool) -> Vec<u8> {
    let head = format!("POST /a HTTP/1.1\r\nhOst: {host}\r\n");
    let (framing, tail) = match chunked && !body.is_empty() {
        true => {
            (format!("Transfer-Encoding: chunked\r\n\r\n{:x};a=b\r\n", body.len()), "\r\n0\r\n\r\n")
        }
        false => (format!("Content-Length: {}\r\n\r\n", body.len()), ""),
    };
    [head.as_bytes(), framing.as_bytes(), body, tail.as_bytes()].concat()
}

#[test]
fn other_protocols_are_never_held() {
    let openings: [&[u8]; 10] = [
        b"SSH-2.0-x\r\n",
        b"G",
        b"hello",
        b"GET key",
        b"PING\r\n",
        b"GET key\r\nGET more\r\n",
        b"OPTIONS rtsp://a RTSP/1.0\r\nCSeq: 1\r\n",
        b"\0\0\0\x08",
        b"\x16",
        b"PRI * HTTP/2.0\r\n",
    ];
    for opening in openings {
        assert_eq!(inspect(opening, 1), (opening.to_vec(), Ok(())), "{}", opening.escape_ascii());
    }
}

#[test]
fn every_way_to_name_another_site_is_seen() {
    let requests = [
        "GET http://other.test/ HTTP/1.1\r\nHost: example.test\r\n\r\n",
        "GET http://example.test@other.test/ HTTP/1.1\r\n\r\n",
        "CONNECT other.test:443 HTTP/1.1\r\n\r\n",
        "\r\nBREW / HTTP/1.1\nHost: example.test\nHost: other.test\n\n",
        "GET / HTTP/1.1\r\nHost : other.test\r\n\r\n",
        "GET\x0b/ HTTP/1.1\r\nHost: other.test\r\n\r\n",
        "\x1cGET / HTTP/1.1\r\nHost: other.test\r\n\r\n",
        "GET /old\r\nHost: other.test\r\n\r\n",
        "GET old\r\nHost: other.test\r\n\r\n",
        "POST / FOO\r\nHost: other.test\r\n\r\n",
        "GET http://other.test/\r\n",
        "GET /  http/1.1\r\nHost: other.test\r\n\r\n",
        "GET / HTTP/1.1\r\nUpgrade: x\r\n\r\nGET / HTTP/1.1\r\nHost: other.test\r\n\r\n",
        "POST / HTTP/1.1\r\nContent-Length: 99\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\nHost: other.test",
    ];
    for request in requests {
        let (cleared, verdict) = inspect(request.as_bytes(), 1000);
        assert!(verdict.is_err(), "{request}");
        assert!(!String::from_utf8_lossy(&cleared).contains("other"), "{request}");
    }
}

#[test]
fn an_odd_opening_does_not_turn_the_check_off() {
    let mut odd_version = hello("other.test", 1000);
    odd_version[1] = 0;
    let after_alert = [&[21, 3, 1, 0, 2, 1, 90][..], &hello("other.test", 1000)].concat();
    let long_method =
        [&[b'X'; 2 * MAX_HEAD][..], b" / HTTP/1.1\r\nHost: other.test\r\n\r\n"].concat();
    let new_version = b"get / HTTP/2.0\r\nHost: other.test\r\n\r\n".to_vec();
    for stream in [odd_version, after_alert, long_method, new_version] {
        let (cleared, verdict) = inspect(&stream, stream.len() / 50 + 1);
        assert!(verdict.is_err() && !String::from_utf8_lossy(&cleared).contains("other"));
    }
}

#[test]
fn text_without_a_line_end_flows_on() {
    let stream = b"some words ".repeat(MAX_HEAD);
    assert!(inspect(&stream, 70_000) == (stream, Ok(())));
}

#[test]
fn a_websocket_passes_after_its_upgrade() {
    let stream =
        b"GET / HTTP/1.1\r\nHost: Example.Test.:8080\r\nUpgrade: websocket\r\n\r\n\x81\x82abcd\n\n";
    assert_eq!(inspect(stream, 7), (stream.to_vec(), Ok(())));
}

#[test]
fn a_head_without_end_is_refused() {
    let stream = [&b"GET /"[..], &[b'a'; MAX_HEAD]].concat();
    assert_eq!(
        inspect(&stream, 4096),
        (Vec::new(), Err(Violation { site: SITE.into(), named: None }))
    );
}

#[test]
fn a_proxy_gets_absolute_requests() {
    let mut inspector = Inspector::for_proxy(SITE.into(), "X: y\r\n".into());
    let mut cleared = Vec::new();
    inspector.feed(b"GET /a HTTP/1.1\r\nHost: example.test\r\n\r\n", &mut cleared).unwrap();
    assert_eq!(
        cleared,
        b"GET http://example.test/a HTTP/1.1\r\nX: y\r\nHost: example.test\r\n\r\n"
    );
    assert!(inspector.feed(b"CONNECT example.test:22 HTTP/1.1\r\n\r\n", &mut cleared).is_err());
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_hello_passes_only_for_its_site(other in "[a-z]{1,20}\\.org", record in 1_usize..200, piece in 1_usize..200) {
        let own = hello("EXAMPLE.test", record);
        prop_assert_eq!(inspect(&own, piece), (own.clone(), Ok(())));
        let (cleared, verdict) = inspect(&hello(&other, record), piece);
        prop_assert!(cleared.len() <= 1);
        prop_assert_eq!(verdict.unwrap_err().named, Some(other));
    }

    #[test]
    fn each_request_of_a_connection_is_checked(bodies in prop::collection::vec(any::<(Vec<u8>, bool)>(), 1..4), piece in 1_usize..300) {
        let own: Vec<u8> = bodies.iter().flat_map(|(body, chunked)| request(SITE, body, *chunked)).collect();
        let (cleared, verdict) = inspect(&[&own[..], &request("other.test", b"", false)].concat(), piece);
        prop_assert_eq!(cleared, own);
        prop_assert_eq!(verdict.unwrap_err().named.unwrap(), "other.test");
    }

    #[test]
    fn damaged_streams_pass_unchanged_or_not_at_all(tls: bool, damage: Vec<(prop::sample::Index, u8)>, piece in 1_usize..100) {
        let mut stream = if tls { hello(SITE, 40) } else { request(SITE, b"body", true) };
        for (index, byte) in damage.into_iter().take(3) {
            *index.get_mut(&mut stream) = byte;
        }
        prop_assert!(stream.starts_with(&inspect(&stream, piece).0));
    }
}
