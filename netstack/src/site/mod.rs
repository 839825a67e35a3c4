//! Checks that a connection to an allowed name asks for that site and no other.
//!
//! One address often serves many sites, and the client picks among them with the TLS server name
//! or the HTTP `Host`. The inspector reads the client's bytes, and holds some back only when they
//! are plainly the unfinished start of one of those two protocols, so that no other is delayed.

mod http;
mod tls;

use self::http::{Body, Start};

/// The longest TLS hello or HTTP request head.
const MAX_HEAD: usize = 64 << 10;
/// How much of each end of a long first line is remembered.
const KEPT: usize = 64;

/// The client asked for a site other than the one that it dialled.
#[derive(Debug, PartialEq, Eq)]
pub struct Violation {
    /// The name that was dialled.
    pub site: String,
    /// What it named instead, or `None` if its request could not be read.
    pub named: Option<String>,
}

/// Bytes that claim to be TLS or HTTP and are not.
#[derive(Debug, PartialEq, Eq)]
struct Malformed;

enum Phase {
    /// Before a hello or a request.
    Head,
    Body(Body),
    /// Encrypted, or a protocol that names no site.
    Opaque,
}

/// Reads one client's stream.
pub struct Inspector {
    site: String,
    phase: Phase,
    head: Vec<u8>,
    /// How much of `head` has been passed on.
    released: usize,
    /// The middle of `head` has been forgotten.
    is_abridged: bool,
    /// The server expects another HTTP request here, so nothing else may come.
    expects_request: bool,
    /// The lines to add to each request, when they go to a proxy in absolute form.
    proxy_headers: Option<String>,
}

impl Inspector {
    /// An inspector of a connection that was dialled for the name `site`.
    pub fn new(site: String) -> Inspector {
        Inspector {
            site,
            phase: Phase::Head,
            head: Vec::new(),
            released: 0,
            is_abridged: false,
            expects_request: false,
            proxy_headers: None,
        }
    }

    /// An inspector that also rewrites requests for an HTTP proxy, and lets nothing else pass.
    pub fn for_proxy(site: String, headers: String) -> Inspector {
        Inspector { expects_request: true, proxy_headers: Some(headers), ..Inspector::new(site) }
    }

    /// Whether all that follows may pass unseen.
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Opaque)
    }

    /// Takes the client's next bytes, and appends those that may go on to `cleared`.
    pub fn feed(&mut self, mut bytes: &[u8], cleared: &mut Vec<u8>) -> Result<(), Violation> {
        while !bytes.is_empty() {
            let used = match &mut self.phase {
                Phase::Head => self.read_head(bytes, cleared)?,
                Phase::Opaque => {
                    cleared.extend_from_slice(bytes);
                    bytes.len()
                }
                Phase::Body(body) => {
                    let Ok((used, is_complete)) = body.skip(bytes) else {
                        return Err(self.violation(None));
                    };
                    cleared.extend_from_slice(&bytes[..used]);
                    if is_complete {
                        self.phase = Phase::Head;
                    }
                    used
                }
            };
            bytes = &bytes[used..];
        }
        Ok(())
    }

    fn violation(&self, named: Option<&[u8]>) -> Violation {
        let named = named.map(|name| name[..name.len().min(255)].escape_ascii().to_string());
        Violation { site: self.site.clone(), named }
    }

    fn check(&self, name: &[u8]) -> Result<(), Violation> {
        let bare = name.strip_suffix(b".").unwrap_or(name);
        if bare.eq_ignore_ascii_case(self.site.as_bytes()) {
            Ok(())
        } else {
            Err(self.violation(Some(name)))
        }
    }

    /// Adds to the head, and returns how many of the bytes belong to it.
    fn read_head(&mut self, bytes: &[u8], cleared: &mut Vec<u8>) -> Result<usize, Violation> {
        let known = self.head.len();
        let taken = bytes.len().min(MAX_HEAD - known);
        if taken == 0 {
            return Err(self.violation(None));
        }
        self.head.extend_from_slice(&bytes[..taken]);
        let is_tls = if self.expects_request { Some(false) } else { tls::is_tls(&self.head) };
        if is_tls == Some(true) {
            match tls::server_names(&self.head).map_err(|Malformed| self.violation(None))? {
                Some(names) => names.iter().try_for_each(|name| self.check(name))?,
                None => return Ok(taken),
            }
            self.enter(Phase::Opaque, cleared);
            return Ok(taken);
        }
        let start = match is_tls {
            None => Start::Unclear,
            _ if self.expects_request => Start::Request,
            _ => http::classify(&self.head),
        };
        match start {
            Start::Other => self.enter(Phase::Opaque, cleared),
            Start::Unclear => {
                cleared.extend_from_slice(&self.head[self.released..]);
                // A line of any length may pass, so only its two ends are remembered.
                if self.head.len() > MAX_HEAD / 4 {
                    self.head.drain(KEPT..self.head.len() - KEPT);
                    self.is_abridged = true;
                }
                self.released = self.head.len();
            }
            Start::Request if self.is_abridged => return Err(self.violation(None)),
            Start::Request => {
                return Ok(self.read_request(known, cleared)?.map_or(taken, |end| end - known));
            }
        }
        Ok(taken)
    }

    /// Checks the request if its head is complete, and then returns the head's length.
    fn read_request(
        &mut self,
        known: usize,
        cleared: &mut Vec<u8>,
    ) -> Result<Option<usize>, Violation> {
        if !self.head[known..].contains(&b'\n') {
            return Ok(None);
        }
        let Some(request) = http::parse(&self.head).map_err(|Malformed| self.violation(None))?
        else {
            return Ok(None);
        };
        request.hosts.iter().try_for_each(|host| self.check(host))?;
        self.head.truncate(request.length);
        if let Some(headers) = &self.proxy_headers {
            self.head = request
                .for_proxy(&self.head, &self.site, headers)
                .ok_or_else(|| self.violation(None))?;
        }
        // Only the server knows whether it took up an upgrade, so the protocol of what follows one
        // is detected again.
        self.expects_request = !request.may_switch;
        self.enter(request.body.map_or(Phase::Head, Phase::Body), cleared);
        Ok(Some(request.length))
    }

    fn enter(&mut self, phase: Phase, cleared: &mut Vec<u8>) {
        cleared.extend_from_slice(&std::mem::take(&mut self.head)[self.released..]);
        self.released = 0;
        self.phase = phase;
    }
}

#[cfg(test)]
mod tests;
