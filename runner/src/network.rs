//! A sandbox's network settings, and its gateway from start to closing summary.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use netstack::{
    Activity, FromGateway, Gateway, Overseer, Policy, Proxies, Reason, Rule, RuleError, ToGateway,
    Verdict,
};
use sentry::protocol::Request;

use crate::ask::Questions;
use crate::audit::Recorder;
use crate::audit::record::Routes;
use crate::error::{Context, Error, Result};
use crate::sandbox::Control;
use crate::secrets::{Site, Vault};
use crate::text::{display, escape};

/// The most refusals that the closing summary names.
const MAX_NAMED: usize = 20;

/// What a sandbox may reach, and who may reach it. The default is nothing and nobody.
///
/// Values are written as on the command line, and are checked when the sandbox starts.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Network {
    allowed: Vec<String>,
    denied: Vec<String>,
    secrets: Vec<String>,
    requests: Vec<String>,
    hosts: Vec<String>,
    published: Vec<String>,
    sockets: Vec<PathBuf>,
    capture: Option<PathBuf>,
    name_server: Option<String>,
    /// For where those who answer questions do not own the host.
    pub(crate) asks_only_public: bool,
}

impl Network {
    /// Allows a name, `*.name`, an address or a CIDR block, each with an optional `:PORT`.
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.allowed.push(rule.into());
        self
    }

    /// Refuses what the rule covers, whatever allows it.
    pub fn deny(mut self, rule: impl Into<String>) -> Self {
        self.denied.push(rule.into());
        self
    }

    /// Given `NAME@HOST`: commands find a placeholder in this process's variable `NAME`, and the
    /// value takes its place in the headers of their requests to `HOST`, which is allowed.
    pub fn secret(mut self, binding: impl Into<String>) -> Self {
        self.secrets.push(binding.into());
        self
    }

    /// Allows requests such as `GET,HEAD example.org/v1/*`, and refuses the host all others.
    pub fn allow_http(mut self, rule: impl Into<String>) -> Self {
        self.requests.push(rule.into());
        self
    }

    /// Dials `ADDRESS` for `NAME`, given as `NAME:ADDRESS`. It allows nothing by itself.
    pub fn add_host(mut self, entry: impl Into<String>) -> Self {
        self.hosts.push(entry.into());
        self
    }

    /// Leads a port of the host to one of the sandbox, given as `[ADDRESS:]HOSTPORT:PORT`.
    pub fn publish(mut self, ports: impl Into<String>) -> Self {
        self.published.push(ports.into());
        self
    }

    /// Lets commands connect to a unix socket of the host.
    pub fn allow_socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.sockets.push(path.into());
        self
    }

    /// Writes the sandbox's packets to a pcap file.
    pub fn capture(mut self, path: impl Into<PathBuf>) -> Self {
        self.capture = Some(path.into());
        self
    }

    /// Looks allowed names up at `ADDRESS[:PORT]` rather than as the host does.
    pub fn name_server(mut self, address: impl Into<String>) -> Self {
        self.name_server = Some(address.into());
        self
    }

    /// The host's sockets as they were named, which the view must show.
    pub(crate) fn socket_paths(&self) -> &[PathBuf] {
        &self.sockets
    }

    /// The rules that allow, and those that deny.
    pub(crate) fn rules(&self) -> (&[String], &[String]) {
        (&self.allowed, &self.denied)
    }

    pub(crate) fn routes(&self) -> Routes {
        Routes {
            add_host: self.hosts.clone(),
            dns: self.name_server.clone(),
            secrets: self.secrets.clone(),
            allow_http: self.requests.clone(),
        }
    }

    fn policy(&self, folder: &Path, vault: Option<&Arc<Vault>>, asks: bool) -> Result<Policy> {
        let mut policy = Policy::default();
        policy.allow = parse_all("--allow-net", &self.allowed)?;
        if let Some(vault) = vault {
            let sites: Vec<String> = vault.sites().map(Site::net_rule).collect();
            policy.allow.extend(parse_all::<Rule>("--secret", &sites)?);
            policy.trust_files = vault.trust_files();
            policy.interceptor = Some(Arc::<Vault>::clone(vault));
        }
        policy.deny = parse_all("--deny-net", &self.denied)?;
        policy.hosts = parse_all("--add-host", &self.hosts)?;
        policy.published = parse_all("--publish", &self.published)?;
        policy.capture = self.capture.as_ref().map(|path| folder.join(path));
        policy.name_server = self.name_server.as_deref().map(name_server).transpose()?;
        for path in &self.sockets {
            policy.host_sockets.push(host_socket(&folder.join(path))?);
        }
        (policy.asks, policy.asks_only_public) = (asks, self.asks_only_public);
        if asks || !policy.allow.is_empty() {
            let proxies = Proxies::from_variables(|name| std::env::var(name).ok());
            policy.proxies = proxies.map_err(|error| Error::BadOption(error.to_string()))?;
        }
        Ok(policy)
    }
}

fn parse_all<T: FromStr<Err = RuleError>>(flag: &str, values: &[String]) -> Result<Vec<T>> {
    let explain = |value, error| Error::BadOption(format!("{flag} {}: {error}", display(value)));
    values.iter().map(|value| value.parse().map_err(|error| explain(value, error))).collect()
}

pub(crate) fn name_server(text: &str) -> Result<SocketAddr> {
    text.parse().or_else(|_| text.parse().map(|address: IpAddr| (address, 53).into())).map_err(
        |_| {
            Error::BadOption(format!(
                "--dns {}: write an address, such as 192.0.2.53",
                display(text)
            ))
        },
    )
}

fn host_socket(path: &Path) -> Result<PathBuf> {
    let real = path.canonicalize().at("allow the socket", path)?;
    if !real.metadata().at("allow the socket", path)?.file_type().is_socket() {
        let message = format!("{} is not a socket; --show shows other files", display(path));
        return Err(Error::BadOption(message));
    }
    Ok(real)
}

struct Oversight {
    recorder: Arc<Recorder>,
    questions: Option<Arc<Questions>>,
}

impl Overseer for Oversight {
    fn note(&self, activity: Activity<'_>, pid: Option<i32>) {
        self.recorder.take_activity(activity, pid);
    }

    fn ask(&self, host: &str, port: u16) -> Verdict {
        let (host, recorder) = (host.to_owned(), Arc::clone(&self.recorder));
        match self.questions.clone() {
            Some(questions) => {
                Box::pin(async move { questions.decide(host, port, &recorder).await })
            }
            None => Box::pin(std::future::ready(false)),
        }
    }
}

/// The gateway of one sandbox, with its way to the sentry.
pub(crate) struct Uplink {
    gateway: Gateway,
    sentry: Arc<OnceLock<Arc<Control>>>,
    pub(crate) warnings: Vec<String>,
    pub(crate) vault: Option<Arc<Vault>>,
}

impl Uplink {
    /// Checks the settings and opens the published ports. Relative paths start at `folder`.
    pub(crate) fn open(network: &Network, folder: &Path, asks: bool) -> Result<Uplink> {
        let vault = Vault::open(&network.secrets, &network.requests)?;
        let policy = network.policy(folder, vault.as_ref(), asks)?;
        let warnings =
            policy.warnings().iter().map(|text| escape(text.as_bytes()).into_owned()).collect();
        let sentry = Arc::<OnceLock<Arc<Control>>>::default();
        let way = Arc::clone(&sentry);
        let gateway = Gateway::start(policy, move |message, fd| {
            // Before the sentry is set up, only a visitor to a published port can be turned away.
            let Some(control) = way.get() else { return };
            let fd = fd.as_ref().map(AsFd::as_fd);
            let sent = control.send(&Request::Net(message.clone()), fd.as_slice());
            // The kernel limits the descriptors in flight, and the guest must not wait for ever.
            if let (Err(_), FromGateway::Connected { id, .. }) = (sent, message) {
                let failed = FromGateway::Failed { id, errno: libc::ENOBUFS };
                let _ = control.send(&Request::Net(failed), &[]);
            }
        });
        let gateway = gateway.map_err(|error| Error::BadOption(error.to_string()))?;
        Ok(Uplink { gateway, sentry, warnings, vault })
    }

    pub(crate) fn config(&self) -> netstack::Config {
        self.gateway.config()
    }

    /// Starts to talk to a sentry that has been set up.
    pub(crate) fn attach(&self, control: &Arc<Control>) {
        self.sentry.get_or_init(|| Arc::clone(control));
    }

    /// Has the gateway report to `recorder`, and put what no rule decides to `questions`.
    pub(crate) fn oversee(&self, recorder: Arc<Recorder>, questions: Option<Questions>) {
        self.gateway.oversee(Oversight { recorder, questions: questions.map(Arc::new) });
    }

    pub(crate) fn handle(&self, message: ToGateway, descriptors: Vec<OwnedFd>) {
        self.gateway.handle(message, descriptors.into_iter().next());
    }

    /// What was refused, a line each, with the way to allow it.
    pub(crate) fn refusals(&self) -> Vec<String> {
        let refusals = self.gateway.refusals();
        let (named, rest) = refusals.listed.split_at(refusals.listed.len().min(MAX_NAMED));
        let mut lines: Vec<String> = named.iter().map(|(refusal, _)| refusal.to_string()).collect();
        let others = refusals.unlisted + rest.iter().map(|(_, count)| count).sum::<u64>();
        if others > 0 {
            lines.push(format!("{others} more lookups and connections"));
        }
        lines
    }

    /// The rules that would have allowed what was refused for want of one.
    pub(crate) fn missing_rules(&self) -> Vec<String> {
        let listed = self.gateway.refusals().listed;
        let rules = listed.into_iter().filter_map(|(refusal, _)| {
            let host = match refusal.reason {
                Reason::NotAllowed => refusal.host,
                Reason::PrivateAddress(address) => address.to_string(),
                _ => return None,
            };
            Some(netstack::authority(&host, refusal.port))
        });
        rules.collect()
    }

    /// Why the packet capture is incomplete, if it is.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.gateway.capture_failure().map(|error| Error::Sandbox(error.to_string()))
    }
}
