//! A sandbox's network settings, and its gateway from start to closing summary.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use gateway::{Activity, Gateway, Observer, Policy, Proxies, Reason, Settings, Verdict};
use netstack::{FromGateway, ToGateway};
use sentry::protocol::Request;

use crate::ask::Questions;
use crate::audit::Recorder;
use crate::error::{Context, Error, Result};
use crate::policy::Place;
use crate::sandbox::Control;
use crate::secrets::Vault;
use crate::spec::{Key, Spec};
use crate::text::{display, escape};

/// The most refusals that the closing summary names.
const MAX_NAMED: usize = 20;

/// What a sandbox may reach, and who may reach it. The default is nothing and nobody.
///
/// Values are written as on the command line, and are checked when the sandbox starts.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Network {
    values: Vec<(Key, OsString)>,
}

impl Network {
    /// Allows a name, `*.name`, an address or a CIDR block, each with an optional `:PORT`.
    pub fn allow(self, rule: impl Into<String>) -> Self {
        self.with(Key::AllowNet, rule.into())
    }

    /// Refuses what the rule covers, whatever allows it.
    pub fn deny(self, rule: impl Into<String>) -> Self {
        self.with(Key::DenyNet, rule.into())
    }

    /// Given `NAME@HOST`: commands find a placeholder in this process's variable `NAME`, and the
    /// value takes its place in the headers of their requests to `HOST`, which is allowed.
    pub fn secret(self, binding: impl Into<String>) -> Self {
        self.with(Key::Secrets, binding.into())
    }

    /// Allows requests such as `GET,HEAD example.org/v1/*`, and refuses the host all others.
    pub fn allow_http(self, rule: impl Into<String>) -> Self {
        self.with(Key::AllowHttp, rule.into())
    }

    /// Dials `ADDRESS` for `NAME`, given as `NAME:ADDRESS`. It allows nothing by itself.
    pub fn add_host(self, entry: impl Into<String>) -> Self {
        self.with(Key::AddHost, entry.into())
    }

    /// Leads a port of the host to one of the sandbox, given as `[ADDRESS:]HOSTPORT:PORT`.
    pub fn publish(self, ports: impl Into<String>) -> Self {
        self.with(Key::Publish, ports.into())
    }

    /// Lets commands connect to a unix socket of the host.
    pub fn allow_socket(self, path: impl Into<PathBuf>) -> Self {
        self.with(Key::AllowSocket, path.into())
    }

    /// Writes the sandbox's packets to a pcap file.
    pub fn capture(self, path: impl Into<PathBuf>) -> Self {
        self.with(Key::Pcap, path.into())
    }

    /// Looks allowed names up at `ADDRESS[:PORT]` rather than as the host does.
    pub fn name_server(self, address: impl Into<String>) -> Self {
        self.with(Key::Dns, address.into())
    }

    fn with(mut self, key: Key, value: impl Into<OsString>) -> Self {
        self.values.push((key, value.into()));
        self
    }

    /// Checks its values and adds them to `spec`.
    pub(crate) fn add_to(&self, spec: &mut Spec, origin: &str) -> Result<()> {
        for (key, value) in &self.values {
            spec.add(key.parse(value)?, origin);
        }
        Ok(())
    }
}

/// Which connections wait for an answer when no rule decides them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Asking {
    Never,
    /// Only those to public addresses, for a server whose tenants answer and do not own the host.
    PublicOnly,
    Always,
}

fn gateway_settings(
    spec: &Spec,
    place: &Place,
    vault: Option<&Arc<Vault>>,
    asking: Asking,
) -> Result<Settings> {
    let allowed = spec.allowed().map(|rule| rule.parsed.clone());
    let intercepted = vault.iter().flat_map(|vault| vault.sites());
    let sockets = spec.sockets().map(|path| host_socket(&place.absolute(path)));
    let policy = Policy {
        allow: allowed.chain(intercepted.map(|site| site.net_rule().parsed)).collect(),
        deny: spec.denied().map(|rule| rule.parsed.clone()).collect(),
        hosts: spec.added_hosts().map(|entry| entry.parsed.clone()).collect(),
        published: spec.published().map(|ports| ports.parsed.clone()).collect(),
        host_sockets: sockets.collect::<Result<_>>()?,
        asks: asking != Asking::Never,
        asks_only_public: asking == Asking::PublicOnly,
    };
    // A faulty proxy variable must not stop a run that has no use for it.
    let proxies = Proxies::from_variables(|name| std::env::var(name).ok()).or_else(|error| {
        if policy.asks || !policy.allow.is_empty() { Err(error) } else { Ok(Proxies::default()) }
    });
    Ok(Settings {
        policy,
        capture: spec.pcap().map(|path| place.absolute(path)),
        public_addresses: spec.is_on(Key::PublicAddresses),
        name_server: spec.name_server().copied(),
        interceptor: vault.map(|vault| Arc::clone(vault) as _),
        proxies: proxies.map_err(|error| Error::BadOption(error.to_string()))?,
    })
}

fn host_socket(path: &Path) -> Result<PathBuf> {
    let real = path.canonicalize().at("allow the socket", path)?;
    if !real.metadata().at("allow the socket", path)?.file_type().is_socket() {
        let message = format!("{} is not a socket; --show shows other files", display(path));
        return Err(Error::BadOption(message));
    }
    Ok(real)
}

struct AuditObserver {
    recorder: Arc<Recorder>,
    questions: Option<Arc<Questions>>,
}

impl Observer for AuditObserver {
    fn note(&self, activity: Activity<'_>, pid: Option<i32>) {
        self.recorder.take_activity(activity, pid);
    }

    fn ask(&self, host: &str, port: u16) -> Verdict {
        let host = host.to_owned();
        let recorder = Arc::clone(&self.recorder);
        match self.questions.clone() {
            Some(questions) => {
                Box::pin(async move { questions.decide(host, port, &recorder).await })
            }
            None => Box::pin(std::future::ready(false)),
        }
    }
}

/// The gateway of one sandbox, with the channel on which it answers the sentry.
pub(crate) struct Uplink {
    gateway: Gateway,
    sentry: Arc<OnceLock<Arc<Control>>>,
    pub(crate) warnings: Vec<String>,
    pub(crate) vault: Option<Arc<Vault>>,
}

impl Uplink {
    /// Starts the gateway, which opens the published ports.
    pub(crate) fn open(spec: &Spec, place: &Place, asking: Asking) -> Result<Uplink> {
        let vault = Vault::open(spec)?;
        let settings = gateway_settings(spec, place, vault.as_ref(), asking)?;
        let warnings = settings
            .policy
            .warnings()
            .iter()
            .map(|text| escape(text.as_bytes()).into_owned())
            .collect();
        let sentry = Arc::<OnceLock<Arc<Control>>>::default();
        let way = Arc::clone(&sentry);
        let gateway = Gateway::start(settings, move |message, fd| {
            // Before the sentry is set up, the only possible message is a connection to a published
            // port, which is dropped.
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
        let trust_files = self.vault.as_ref().map(|vault| vault.trust_files()).unwrap_or_default();
        netstack::Config { trust_files, ..self.gateway.config() }
    }

    /// Starts to talk to a sentry that has been set up.
    pub(crate) fn attach(&self, control: &Arc<Control>) {
        self.sentry.get_or_init(|| Arc::clone(control));
    }

    /// Has the gateway report to `recorder`, and put what no rule decides to `questions`.
    pub(crate) fn set_observer(&self, recorder: Arc<Recorder>, questions: Option<Questions>) {
        self.gateway.set_observer(AuditObserver { recorder, questions: questions.map(Arc::new) });
    }

    pub(crate) fn allow(&self, rule: gateway::Rule) {
        self.gateway.allow(rule);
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

    /// For each destination that no rule allowed, the rule that would.
    pub(crate) fn missing_rules(&self) -> Vec<String> {
        let listed = self.gateway.refusals().listed;
        let rules = listed.into_iter().filter_map(|(refusal, _)| {
            let host = match refusal.reason {
                Reason::NotAllowed => refusal.host,
                Reason::PrivateAddress(address) => address.to_string(),
                _ => return None,
            };
            Some(gateway::authority(&host, refusal.port))
        });
        rules.collect()
    }

    /// Why the packet capture is incomplete, if it is.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.gateway.capture_failure().map(|error| Error::Sandbox(error.to_string()))
    }
}
