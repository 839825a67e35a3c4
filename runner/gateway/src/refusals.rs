//! The record of what the guest tried to reach and could not.

use std::fmt;
use std::net::IpAddr;

/// The most distinct refusals that are kept. Later ones are only counted.
const MAX_LISTED: usize = 1024;

/// Why something was refused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// No rule allows it.
    NotAllowed,
    /// This rule denies it.
    Denied(String),
    /// The name is allowed, but leads to an address that is not public.
    PrivateAddress(IpAddr),
    /// The connection asked for this other site, or for one that could not be read.
    WrongSite(Option<String>),
    /// The host's proxy failed in this way.
    Proxy(String),
    /// The host is intercepted, and TLS with the real server failed in this way.
    Unverified(String),
    /// The host is intercepted, and this was not TCP.
    Datagram,
    /// The host has request rules, and servers could read this request in more than one way.
    UnclearRequest(String),
    /// No rule allows this HTTP request.
    Request {
        /// Its method, as inert text.
        method: String,
        /// Its path, as inert text.
        path: String,
    },
}

/// One refused destination. It prints as a sentence of plain ASCII with the way out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// The name or address.
    pub host: String,
    /// The port, unless this was a lookup or a ping.
    pub port: Option<u16>,
    /// Why.
    pub reason: Reason,
}

/// A host and port as a rule and a proxy spell them.
pub fn authority(host: &str, port: Option<u16>) -> String {
    match port {
        None => host.to_owned(),
        Some(port) if host.contains(':') => format!("[{host}]:{port}"),
        Some(port) => format!("{host}:{port}"),
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let target = authority(&self.host, self.port);
        // Shells read brackets as a pattern.
        let flag = |rule: &str| match rule.contains('[') {
            true => format!("--allow-net '{rule}', or while it runs `usrun allow '{rule}'`"),
            false => format!("--allow-net {rule}, or while it runs `usrun allow {rule}`"),
        };
        match &self.reason {
            Reason::NotAllowed => write!(f, "{target} (to allow it: {})", flag(&target)),
            Reason::Denied(rule) => write!(f, "{target} (by --deny-net {rule})"),
            Reason::PrivateAddress(address) => {
                let rule = flag(&authority(&address.to_string(), self.port));
                write!(
                    f,
                    "{target}, which leads to the non-public address {address} (to allow it: {rule})"
                )
            }
            Reason::WrongSite(Some(named)) => {
                write!(f, "{target}, where the connection asked for the site {named}")
            }
            Reason::WrongSite(None) => {
                write!(f, "{target}, where the TLS or HTTP request could not be checked")
            }
            Reason::Unverified(failure) => write!(
                f,
                "{target}, since the server could not be verified: {failure} \
                 (SSL_CERT_FILE names the authorities to trust)"
            ),
            Reason::Datagram => write!(f, "{target} over UDP, since its requests are checked"),
            Reason::UnclearRequest(path) => write!(
                f,
                "a request for {target}{path}, whose method or path no --allow-http rule can check"
            ),
            Reason::Request { method, path } => write!(
                f,
                "{method} {target}{path} (to allow it: --allow-http '{method} {target}{path}')"
            ),
            Reason::Proxy(failure) => write!(f, "{target}, since the host's proxy {failure}"),
        }
    }
}

/// The refusals of a run, in the order of their first occurrence.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Refusals {
    /// Each refusal, with how often it happened.
    pub listed: Vec<(Refusal, u64)>,
    /// How many more there were once the list was full.
    pub unlisted: u64,
}

impl Refusals {
    pub(super) fn add(&mut self, refusal: Refusal) {
        if let Some((_, count)) = self.listed.iter_mut().find(|(known, _)| *known == refusal) {
            *count += 1;
        } else if self.listed.len() < MAX_LISTED {
            self.listed.push((refusal, 1));
        } else {
            self.unlisted += 1;
        }
    }
}
