//! The values of `--allow-net`, `--deny-net`, `--add-host` and `--publish`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;

use super::space::{self, Space};

/// Shared hosts that lie deep in a company's domain. A wildcard above one includes it.
const CLOUDS: [&str; 5] = [
    ".s3.amazonaws.com",
    ".blob.core.windows.net",
    ".cloudapp.azure.com",
    ".oss-cn-hangzhou.aliyuncs.com",
    ".objectstorage.oraclecloud.com",
];

/// A value that cannot be read. Its text says what to write instead.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RuleError(String);

fn invalid<T>(message: impl Into<String>) -> Result<T, RuleError> {
    Err(RuleError(message.into()))
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Hosts {
    Name(String),
    /// Every name that ends in this, which is empty or begins with a dot.
    Suffix(String),
    Network(IpNet),
    Loopback,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ports {
    Unstated,
    All,
    One(u16),
}

/// A set of destinations: a name, `*.name`, an address or a CIDR block, with an optional port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    hosts: Hosts,
    ports: Ports,
    had_path: bool,
}

/// Whether the text is a host name in the form that rules and DNS use: lower-case ASCII.
pub(crate) fn is_host_name(name: &str) -> bool {
    let is_label = |label: &str| {
        let is_allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
        (1..=63).contains(&label.len()) && label.bytes().all(is_allowed)
    };
    // Resolvers read names such as 0x7f.1 and 2130706433 as addresses.
    let last = name.rsplit('.').next().unwrap_or(name);
    let is_number = last.bytes().all(|byte| byte.is_ascii_digit())
        || last
            .strip_prefix("0x")
            .is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_hexdigit()));
    name.len() <= 253 && name.split('.').all(is_label) && !is_number
}

fn host_name(text: &str) -> Result<String, RuleError> {
    let ascii = idna::domain_to_ascii(text).unwrap_or_default();
    let name = ascii.strip_suffix('.').unwrap_or(&ascii);
    if is_host_name(name) {
        return Ok(name.to_owned());
    }
    invalid(format!(
        "{text:?} is not a host name, address or CIDR block; write one such as example.org, \
         *.example.org, 192.0.2.1 or 192.0.2.0/24"
    ))
}

fn port(text: &str) -> Result<u16, RuleError> {
    match text.parse() {
        Ok(port @ 1..) if !text.starts_with('+') => Ok(port),
        _ => invalid(format!("{text:?} is not a port; write a number from 1 to 65535")),
    }
}

fn unbracketed(text: &str) -> &str {
    text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text)
}

fn network(text: &str) -> Option<IpNet> {
    let text = unbracketed(text);
    let net = text.parse::<IpAddr>().map(IpNet::from).or_else(|_| text.parse::<IpNet>()).ok()?;
    match (net.addr().to_canonical(), net) {
        (IpAddr::V4(v4), IpNet::V6(_)) => {
            IpNet::new(v4.into(), net.prefix_len().checked_sub(96)?).ok()
        }
        _ => Some(net),
    }
    .map(|net| net.trunc())
}

impl FromStr for Hosts {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Hosts, RuleError> {
        if let Some(net) = network(text) {
            return Ok(Hosts::Network(net));
        }
        if text == "*" {
            return Ok(Hosts::Suffix(String::new()));
        }
        if let Some(parent) = text.strip_prefix("*.").or(text.strip_prefix('.')) {
            return Ok(Hosts::Suffix(format!(".{}", host_name(parent)?)));
        }
        let name = host_name(text)?;
        Ok(if name == "localhost" { Hosts::Loopback } else { Hosts::Name(name) })
    }
}

/// Takes a pasted URL apart: the host with any port, the scheme's port, and whether it had a path.
fn split_url(text: &str) -> (&str, Ports, bool) {
    let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
    let is_cidr = |head: &str| head.trim_start_matches('[').parse::<IpAddr>().is_ok();
    let (authority, path) = match rest.split_once(['/', '?', '#']) {
        Some((head, _)) if scheme.is_empty() && is_cidr(head) => (rest, ""),
        split => split.unwrap_or((rest, "")),
    };
    let ports = match scheme.to_ascii_lowercase().as_str() {
        "http" | "ws" => Ports::One(80),
        "https" | "wss" => Ports::One(443),
        "ssh" | "git+ssh" => Ports::One(22),
        "git" => Ports::One(9418),
        _ => Ports::Unstated,
    };
    let Some((_user, host)) = authority.rsplit_once('@') else {
        return (authority, ports, !path.is_empty());
    };
    match host.split_once(':') {
        // git@example.org:team/project.git
        Some((host, path)) if scheme.is_empty() && port(path).is_err() => {
            (host, Ports::One(22), true)
        }
        _ => (host, ports, !path.is_empty()),
    }
}

impl FromStr for Rule {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Rule, RuleError> {
        let (authority, implied, had_path) = split_url(text.trim());
        let (hosts, ports) =
            match authority.rsplit_once(':').filter(|_| network(authority).is_none()) {
                Some((hosts, "*")) => (hosts, Ports::All),
                Some((hosts, number)) => (hosts, Ports::One(port(number)?)),
                None => (authority, implied),
            };
        Ok(Rule { hosts: hosts.parse()?, ports, had_path })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let hosts = match &self.hosts {
            Hosts::Name(name) => name.clone(),
            Hosts::Suffix(suffix) => format!("*{suffix}"),
            Hosts::Loopback => "localhost".to_owned(),
            Hosts::Network(net) if net.prefix_len() == net.max_prefix_len() => {
                net.addr().to_string()
            }
            Hosts::Network(net) => net.to_string(),
        };
        let port = match self.ports {
            Ports::Unstated => return f.write_str(&hosts),
            Ports::All => "*".to_owned(),
            Ports::One(port) => port.to_string(),
        };
        if hosts.contains(':') {
            write!(f, "[{hosts}]:{port}")
        } else {
            write!(f, "{hosts}:{port}")
        }
    }
}

impl Rule {
    /// The name or address, and the port if one is stated, unless the rule covers several hosts.
    pub fn one_host(&self) -> Option<(String, Option<u16>)> {
        let host = match &self.hosts {
            Hosts::Name(name) => name.clone(),
            Hosts::Loopback => "localhost".to_owned(),
            Hosts::Network(net) if net.network() == net.broadcast() => net.addr().to_string(),
            Hosts::Network(_) | Hosts::Suffix(_) => return None,
        };
        Some((host, if let Ports::One(port) = self.ports { Some(port) } else { None }))
    }

    pub(crate) fn names(&self, name: &str) -> bool {
        match &self.hosts {
            Hosts::Name(own) => own == name,
            Hosts::Suffix(suffix) => name.ends_with(suffix),
            Hosts::Network(_) | Hosts::Loopback => false,
        }
    }

    /// Whether the rule holds the address or another spelling of it.
    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        match &self.hosts {
            Hosts::Network(net) => net.contains(&address) || net.contains(&space::unwrap(address)),
            Hosts::Loopback => address.is_loopback() || address.is_unspecified(),
            Hosts::Name(_) | Hosts::Suffix(_) => false,
        }
    }

    /// Whether the rule allows the address. A wide block such as `0.0.0.0/1` is not taken to mean
    /// the host itself or its metadata service.
    pub(super) fn opens(&self, address: IpAddr) -> bool {
        let is_host = |address| Space::of(address) == Space::Host;
        let is_wide = matches!(self.hosts, Hosts::Network(net) if {
            let ends = [net.network(), net.broadcast()];
            // Both ends of a block can be the host's, with all of the internet between them.
            let is_split = matches!(ends.map(space::unwrap), [IpAddr::V4(first), IpAddr::V4(last)]
                if first.octets()[0] != last.octets()[0]);
            is_split || !ends.into_iter().all(is_host)
        });
        self.contains(address) && !(is_wide && is_host(address))
    }

    pub(super) fn allows_port(&self, port: u16) -> bool {
        match self.ports {
            Ports::Unstated => matches!(self.hosts, Hosts::Network(_)) || port == 80 || port == 443,
            Ports::All => true,
            Ports::One(own) => own == port,
        }
    }

    /// Whether a denying rule covers `port`, or for `None` every port. One that states no port
    /// covers all.
    pub(crate) fn covers_port(&self, port: Option<u16>) -> bool {
        !matches!(self.ports, Ports::One(own) if Some(own) != port)
    }

    /// What a user who allows this may not expect.
    pub(super) fn warning(&self) -> Option<String> {
        let is_shared = |suffix: &str| {
            let sample = format!("any{suffix}");
            let is_public = psl::suffix(sample.as_bytes()).is_some_and(|public| {
                public.is_known() && public.as_bytes().len() + 1 >= suffix.len()
            });
            is_public || CLOUDS.iter().any(|cloud| cloud.ends_with(suffix))
        };
        match &self.hosts {
            Hosts::Suffix(suffix) if suffix.is_empty() => {
                Some(format!("{self} allows every site on the internet"))
            }
            Hosts::Suffix(suffix) if is_shared(suffix) => Some(format!(
                "{self} allows anyone's site: strangers can get a name under {}",
                &suffix[1..]
            )),
            _ => {
                self.had_path.then(|| format!("rules do not limit paths: all of {self} is allowed"))
            }
        }
    }
}

/// `NAME:ADDRESS`: what the gateway dials for a name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostEntry {
    pub(super) name: String,
    pub(super) address: IpAddr,
}

impl HostEntry {
    /// The name, in the spelling that the gateway reports.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl FromStr for HostEntry {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<HostEntry, RuleError> {
        let parts = text.trim().split_once([':', '=']);
        match parts.map(|(name, address)| (name, unbracketed(address).parse::<IpAddr>())) {
            Some((name, Ok(address))) => {
                Ok(HostEntry { name: host_name(name)?, address: address.to_canonical() })
            }
            _ => invalid("write a name and an address, such as db.test:192.0.2.1"),
        }
    }
}

/// `[ADDRESS:]HOSTPORT:PORT`: a port of the host that leads to a port of the guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Publication {
    pub(crate) host: SocketAddr,
    pub(crate) port: u16,
}

impl FromStr for Publication {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Publication, RuleError> {
        let text = text.trim();
        let (host, guest) = text.rsplit_once(':').unwrap_or((text, text));
        let (address, host_port) = host.rsplit_once(':').unwrap_or(("localhost", host));
        let address = match unbracketed(address).parse() {
            Ok(address) => address,
            Err(_) if address == "localhost" => IpAddr::from(Ipv4Addr::LOCALHOST),
            Err(_) => {
                return invalid(format!(
                    "{address:?} is not an address; write 8080:80 or 0.0.0.0:8080:80"
                ));
            }
        };
        Ok(Publication { host: (address, port(host_port)?).into(), port: port(guest)? })
    }
}
