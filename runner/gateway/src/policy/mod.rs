//! What the guest may reach. Everything here is a pure decision: no lookup, no packet.

mod rule;
mod space;

use std::net::IpAddr;
use std::path::PathBuf;

pub(crate) use self::rule::is_host_name;
pub use self::rule::{HostEntry, Publication, Rule, RuleError};
use self::space::Space;
pub use self::space::is_public;
use crate::refusals::Reason;

/// Sockets whose servers run commands or start containers for whoever connects.
const PRIVILEGED_SOCKETS: [&str; 12] = [
    "docker",
    "containerd",
    "podman",
    "crio",
    "buildkit",
    "lxd",
    "incus",
    "libvirt",
    "snapd",
    "systemd",
    "bus",
    "tmux",
];

/// The network's rules. The default lets nothing out and nothing in.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// The destinations that may be reached.
    pub allow: Vec<Rule>,
    /// The destinations that may not, whatever else allows them.
    pub deny: Vec<Rule>,
    /// Addresses for names, used in place of a lookup.
    pub hosts: Vec<HostEntry>,
    /// The ports of the host that lead into the guest.
    pub published: Vec<Publication>,
    /// The absolute paths of the host's unix sockets that may be reached.
    pub host_sockets: Vec<PathBuf>,
    /// Whether the [`Observer`](crate::Observer) is asked about what no rule decides.
    pub asks: bool,
    /// Whether it is never asked about the host's own addresses or private ones.
    pub asks_only_public: bool,
}

impl Policy {
    /// A sentence for each rule that allows more than its author may think.
    pub fn warnings(&self) -> Vec<String> {
        let is_privileged = |path: &&PathBuf| {
            let path = path.to_string_lossy();
            path.split(|c: char| !c.is_ascii_alphanumeric())
                .any(|word| PRIVILEGED_SOCKETS.contains(&word))
        };
        let sockets = self.host_sockets.iter().filter(is_privileged);
        let sockets = sockets.map(|path| {
            format!("{} can run anything on the host, outside the sandbox", path.display())
        });
        self.allow.iter().filter_map(Rule::warning).chain(sockets).collect()
    }

    fn check_denied(
        &self,
        port: Option<u16>,
        applies: impl Fn(&Rule) -> bool,
    ) -> Result<(), Reason> {
        match self.deny.iter().find(|rule| applies(rule) && rule.covers_port(port)) {
            Some(rule) => Err(Reason::Denied(rule.to_string())),
            None => Ok(()),
        }
    }

    fn check(
        &self,
        port: Option<u16>,
        denies: impl Fn(&Rule) -> bool,
        allows: impl Fn(&Rule) -> bool,
    ) -> Result<(), Reason> {
        self.check_denied(port, denies)?;
        let is_allowed = self
            .allow
            .iter()
            .any(|rule| allows(rule) && port.is_none_or(|port| rule.allows_port(port)));
        if is_allowed { Ok(()) } else { Err(Reason::NotAllowed) }
    }

    /// Whether a name may be reached on a port. A lookup or a ping has no port, and then any
    /// allowed port will do.
    pub(crate) fn check_name(&self, name: &str, port: Option<u16>) -> Result<(), Reason> {
        self.check(port, |rule| rule.names(name), |rule| rule.names(name))
    }

    /// Whether the guest may dial an address itself.
    pub(crate) fn check_address(&self, address: IpAddr, port: Option<u16>) -> Result<(), Reason> {
        self.check(port, |rule| rule.contains(address), |rule| rule.opens(address))
    }

    /// Whether an allowed name may lead to this address.
    pub(crate) fn check_resolved(
        &self,
        name: &str,
        address: IpAddr,
        port: Option<u16>,
    ) -> Result<(), Reason> {
        let is_vouched_for = is_public(address) || self.added(name).contains(&address);
        match self.check_address(address, port) {
            Err(Reason::NotAllowed) if is_vouched_for => Ok(()),
            Err(Reason::NotAllowed) => Err(Reason::PrivateAddress(address)),
            verdict => verdict,
        }
    }

    /// Whether the user may be asked about an address. Link-local ones are never offered, so that a
    /// careless answer cannot open a cloud's metadata service.
    pub(crate) fn may_ask_about(&self, address: IpAddr) -> bool {
        self.asks
            && match self.asks_only_public {
                true => Space::of(address) == Space::Public,
                false => address.is_loopback() || Space::of(address) != Space::Host,
            }
    }

    /// The addresses that the user gave for a name.
    pub(crate) fn added(&self, name: &str) -> Vec<IpAddr> {
        self.hosts.iter().filter(|entry| entry.name == name).map(|entry| entry.address).collect()
    }
}

#[cfg(test)]
mod tests;
