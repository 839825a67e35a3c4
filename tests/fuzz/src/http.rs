//! HTTP requests. A server that reads what the inspector lets through must find no other site.
//!
//! An input is the size of the pieces in one byte, and then the client's stream.

use httparse::Status;
use netstack::Inspector;

use crate::inspect::{SITE, feed, is_site};

pub fn check(input: &[u8]) -> bool {
    let [piece, stream @ ..] = input else { return false };
    let (cleared, is_allowed) = feed(Inspector::new(SITE.into()), stream, *piece);
    assert!(stream.starts_with(&cleared), "the stream was changed");
    let served = serve(&cleared, |_| {});

    let inspector = Inspector::for_proxy(SITE.into(), "Via: test\r\n".into());
    let (for_proxy, _) = feed(inspector, stream, *piece);
    let prefix = format!("http://{SITE}/");
    serve(&for_proxy, |target| assert!(target.starts_with(&prefix), "the proxy gets {target:?}"));
    is_allowed && served > 0
}

/// Reads requests as a server would, up to one that is incomplete or bad. Returns their number.
fn serve(mut stream: &[u8], check_target: impl Fn(&str)) -> usize {
    let mut served = 0;
    loop {
        let mut headers = [httparse::EMPTY_HEADER; 512];
        let mut request = httparse::Request::new(&mut headers);
        let Ok(Status::Complete(length)) = request.parse(stream) else { return served };
        let values = |name: &'static str| {
            let all = request.headers.iter();
            all.filter(move |it| it.name.eq_ignore_ascii_case(name)).map(|it| it.value.trim_ascii())
        };
        let target = request.path.unwrap();
        let absolute = target.strip_prefix("http://").and_then(|rest| rest.split('/').next());
        for authority in values("host").chain(absolute.map(str::as_bytes)) {
            let host = authority.split(|&byte| byte == b':').next().unwrap();
            assert!(is_site(host), "a request for {} passed", authority.escape_ascii());
        }
        check_target(target);
        served += 1;

        let body = &stream[length..];
        let rest = match (values("transfer-encoding").next(), values("content-length").next()) {
            (Some(_), _) => after_chunks(body),
            (None, Some(count)) => body.get(str::from_utf8(count).unwrap().parse().unwrap()..),
            (None, None) => Some(body),
        };
        let Some(rest) = rest else { return served };
        stream = rest;
    }
}

fn after_chunks(mut body: &[u8]) -> Option<&[u8]> {
    loop {
        let Ok(Status::Complete((line, size))) = httparse::parse_chunk_size(body) else {
            return None;
        };
        body = body[line..].get(usize::try_from(size).ok()?..)?;
        if size == 0 {
            let mut trailers = [httparse::EMPTY_HEADER; 512];
            let Ok(Status::Complete((length, _))) = httparse::parse_headers(body, &mut trailers)
            else {
                return None;
            };
            return Some(&body[length..]);
        }
        body = body.strip_prefix(b"\r\n")?;
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let get = format!("GET /a HTTP/1.1\r\nHost: {SITE}:80\r\n\r\n");
    let post = format!("POST http://{SITE}/ HTTP/1.1\r\nHost: {SITE}\r\n");
    let streams = [
        format!("\0{get}\r\n{get}"),
        format!("\x01{post}Content-Length: 4\r\n\r\nbody{get}"),
        format!(
            "\x07{post}Transfer-Encoding: chunked\r\n\r\n2;a=b\r\nhi\r\n0\r\nA: b\r\n\r\n{get}"
        ),
        format!("\x03{post}Upgrade: h2c\r\n\r\nPRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
        format!("\0CONNECT {SITE}:443 HTTP/1.0\n\n{get}"),
    ];
    streams.map(String::into_bytes).into()
}
