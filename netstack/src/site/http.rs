//! Reads HTTP/1 requests far enough to know which site each names and where the next begins.

use std::ops::Range;

use httparse::Status;

use super::Malformed;

const MAX_HEADERS: usize = 256;
const MAX_CHUNK_LINE: usize = 4096;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r";
const METHODS: [&[u8]; 9] = [
    b"GET /",
    b"HEAD /",
    b"POST /",
    b"PUT /",
    b"DELETE /",
    b"OPTIONS /",
    b"PATCH /",
    b"TRACE /",
    b"CONNECT ",
];

/// What the first bytes of a stream are.
pub(super) enum Start {
    Request,
    /// Text that has not yet shown what it is. It is safe to pass on, since a web server acts only on
    /// a whole request.
    Unclear,
    Other,
}

/// What some server takes for a space in a request's first line.
fn is_space(byte: &u8) -> bool {
    matches!(byte, b'\t'..=b'\r' | 0x1c..=b' ' | 0x85 | 0xa0)
}

/// Whatever a lenient server might serve counts as a request, so that a faulty one is refused.
pub(super) fn classify(bytes: &[u8]) -> Start {
    // Servers skip empty lines ahead of a request.
    let text = &bytes[bytes.iter().take_while(|byte| is_space(byte)).count()..];
    let line = text.split(|&byte| byte == b'\n').next().unwrap_or(text);
    let mut words = line.split(is_space).filter(|word| !word.is_empty());
    let method = words.next().unwrap_or_default();
    if !method.iter().all(u8::is_ascii_graphic) || line == HTTP2_PREFACE {
        return Start::Other;
    } else if line.len() == text.len() {
        let is_usual = METHODS.iter().any(|start| text.starts_with(start));
        return if is_usual { Start::Request } else { Start::Unclear };
    } else if line.windows(5).any(|word| word.eq_ignore_ascii_case(b"HTTP/")) {
        return Start::Request;
    }
    // Without a version, it is known by its target or by a header after it.
    let (Some(target), version) = (words.next(), words.next()) else { return Start::Other };
    let is_url = version.is_none() && target.windows(3).any(|part| part == b"://");
    let next_line = &text[line.len() + 1..];
    match next_line.iter().find(|byte| !byte.is_ascii_alphanumeric() && **byte != b'-') {
        _ if target.starts_with(b"/") || is_url => Start::Request,
        _ if !method.eq_ignore_ascii_case(b"GET") => Start::Other,
        Some(b':') => Start::Request,
        Some(_) => Start::Other,
        None => Start::Unclear,
    }
}

/// The head of a request.
pub(super) struct Request {
    pub length: usize,
    /// Every host that it names, without ports.
    pub hosts: Vec<Vec<u8>>,
    pub body: Option<Body>,
    /// The connection may carry another protocol afterwards.
    pub may_switch: bool,
    target: Range<usize>,
    is_tunnel: bool,
}

fn without_port(authority: &[u8]) -> Vec<u8> {
    match authority.iter().rposition(|&byte| byte == b':') {
        Some(colon) if authority[colon + 1..].iter().all(u8::is_ascii_digit) => {
            authority[..colon].to_vec()
        }
        _ => authority.to_vec(),
    }
}

fn number(digits: &[u8], radix: u32) -> Result<u64, Malformed> {
    let text =
        str::from_utf8(digits).ok().filter(|text| !text.starts_with('+')).ok_or(Malformed)?;
    u64::from_str_radix(text, radix).map_err(|_| Malformed)
}

/// Reads a head, or gives `None` while it is incomplete. Whatever two readers could frame in
/// different ways is malformed, since a second request could hide in it.
pub(super) fn parse(bytes: &[u8]) -> Result<Option<Request>, Malformed> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Request::new(&mut headers);
    let Status::Complete(length) = head.parse(bytes).map_err(|_| Malformed)? else {
        return Ok(None);
    };
    let (method, target) = head.method.zip(head.path).ok_or(Malformed)?;
    let values = |name: &str| -> Vec<&[u8]> {
        let named = head.headers.iter().filter(|header| header.name.eq_ignore_ascii_case(name));
        named.map(|header| header.value.trim_ascii()).collect()
    };
    let mut hosts: Vec<Vec<u8>> = values("host").into_iter().map(without_port).collect();
    if !target.starts_with('/') && target != "*" {
        let rest = target.split_once("://").map_or(target, |(_, rest)| rest);
        hosts.push(without_port(rest.split('/').next().unwrap_or(rest).as_bytes()));
    }
    let body = match (&values("content-length")[..], &values("transfer-encoding")[..]) {
        ([], []) => None,
        ([length], []) => Some(number(length, 10)?).filter(|&length| length > 0).map(Body::Counted),
        ([], [coding]) if coding.eq_ignore_ascii_case(b"chunked") => {
            Some(Body::ChunkSize(Vec::new()))
        }
        _ => return Err(Malformed),
    };
    let is_tunnel = method.eq_ignore_ascii_case("CONNECT");
    let start = target.as_ptr().addr() - bytes.as_ptr().addr();
    let may_switch = is_tunnel || !values("upgrade").is_empty();
    Ok(Some(Request {
        length,
        hosts,
        body,
        may_switch,
        target: start..start + target.len(),
        is_tunnel,
    }))
}

impl Request {
    /// The head as a proxy wants it. A request that could make the proxy do more than fetch from
    /// the site has no such form.
    pub fn for_proxy(&self, head: &[u8], site: &str, headers: &str) -> Option<Vec<u8>> {
        let (before, rest) = head.split_at(self.target.start);
        if self.is_tunnel || self.may_switch || !rest.starts_with(b"/") {
            return None;
        }
        let (line, fields) = rest.split_at(rest.iter().position(|&byte| byte == b'\n')? + 1);
        Some([before, b"http://", site.as_bytes(), line, headers.as_bytes(), fields].concat())
    }
}

/// What is left of a request's body.
pub(super) enum Body {
    Counted(u64),
    ChunkSize(Vec<u8>),
    Chunk(u64),
    AfterChunk(Vec<u8>),
    Trailer(Vec<u8>),
}

impl Body {
    /// Passes over some of the bytes. Returns how many, and whether they ended the body.
    pub fn skip(&mut self, bytes: &[u8]) -> Result<(usize, bool), Malformed> {
        let line = match self {
            Body::Counted(left) | Body::Chunk(left) => {
                let used = usize::try_from(*left).map_or(bytes.len(), |left| left.min(bytes.len()));
                *left -= used as u64;
                if matches!(self, Body::Chunk(0)) {
                    *self = Body::AfterChunk(Vec::new());
                }
                return Ok((used, matches!(self, Body::Counted(0))));
            }
            Body::ChunkSize(line) | Body::AfterChunk(line) | Body::Trailer(line) => line,
        };
        let used = bytes.iter().position(|&byte| byte == b'\n').map_or(bytes.len(), |end| end + 1);
        line.extend_from_slice(&bytes[..used]);
        if line.len() > MAX_CHUNK_LINE {
            return Err(Malformed);
        }
        if !line.ends_with(b"\n") {
            return Ok((used, false));
        }
        let line = std::mem::take(line);
        let text =
            line.strip_suffix(b"\r\n").filter(|text| !text.contains(&b'\r')).ok_or(Malformed)?;
        match self {
            Body::Trailer(_) => return Ok((used, text.is_empty())),
            Body::AfterChunk(_) if text.is_empty() => *self = Body::ChunkSize(Vec::new()),
            Body::ChunkSize(_) => {
                let size = number(text.split(|&byte| byte == b';').next().unwrap_or(text), 16)?;
                *self = if size == 0 { Body::Trailer(Vec::new()) } else { Body::Chunk(size) };
            }
            _ => return Err(Malformed),
        }
        Ok((used, false))
    }
}
