//! Reads a tenant's policy file: the command line's format, less what would reach the host.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use usrun::policy::{Place, PolicyFile};
use usrun::spec::{Entry, Key, Pattern};
use usrun::text::display;
use usrun::{Error, Result, Setting, Spec};

use crate::server::tenant_config::{Limits, TenantConfig};

const DEFAULTS: &str = "the server's defaults";

/// The limits where the operator's policy sets none.
const LIMITS: Limits =
    Limits { memory: Some(2 << 30), pids: Some(1024), cpus: None, disk: Some(4 << 30) };

/// What a worker keeps of the server's environment. None of it reaches a guest.
#[rustfmt::skip]
const WORKER_VARIABLES: [&str; 12] = [
    "HOME", "USRUN_LOG", "USRUN_WITHOUT", "RUST_BACKTRACE", "SSL_CERT_FILE", "SSL_CERT_DIR",
    "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy",
];

/// The keys that a tenant's policy may hold. The others reach the host, or mean nothing here.
#[rustfmt::skip]
const KEYS: [Key; 20] = [
    Key::Root, Key::Isolate, Key::Show, Key::Hide, Key::PassEnv, Key::SetEnv,
    Key::AllowNet, Key::DenyNet, Key::AllowHttp, Key::Secrets, Key::AddHost, Key::Dns, Key::Ask,
    Key::Memory, Key::Pids, Key::Cpus, Key::Disk, Key::Timeout,
    Key::RequireLandlock, Key::RequireCgroups,
];

/// What the operator's policy gives a tenant.
pub(super) struct OperatorPolicy {
    /// The settings of each sandbox, less its variables.
    pub(super) spec: Spec,
    /// The variables of each sandbox.
    pub(super) env: BTreeMap<String, String>,
    /// The whole environment of the worker.
    pub(super) worker_env: BTreeMap<OsString, OsString>,
}

impl OperatorPolicy {
    pub(super) fn read(path: Option<&Path>) -> Result<OperatorPolicy> {
        let kept = |name: &&str| Some((name.into(), std::env::var_os(name)?));
        let mut policy = OperatorPolicy {
            spec: LIMITS.to_spec(DEFAULTS)?,
            env: BTreeMap::new(),
            worker_env: WORKER_VARIABLES.iter().filter_map(kept).collect(),
        };
        policy.spec.add(Setting::Root(true), DEFAULTS);
        let Some(path) = path else { return Ok(policy) };
        let file = PolicyFile::read(&Place::here()?, path)?;
        for entry in file.spec.entries() {
            policy.add(entry).map_err(|problem| {
                let key = entry.setting.key().full_name();
                Error::BadOption(format!("{}: {key}: {problem}", entry.origin))
            })?;
        }
        let mut limits = policy.spec.limits();
        limits.timeout = None;
        limits.check()?;
        file.paths().for_each(|path| hide(&mut policy.spec, path));
        Ok(policy)
    }

    fn add(&mut self, Entry { setting, origin, .. }: &Entry) -> Result<(), String> {
        let text = |text: &OsString| text.to_string_lossy().into_owned();
        match setting {
            _ if !KEYS.contains(&setting.key()) => {
                return Err("a server's policy cannot hold this key; remove it".to_owned());
            }
            // A relative path would start in the project, where a tenant can put a symlink.
            Setting::Show(path) if path.is_relative() => {
                return Err("give an absolute path".to_owned());
            }
            Setting::PassEnv(name) => _ = self.env.insert(text(name), own_variable(&text(name))?),
            Setting::SetEnv(set) => {
                self.env.extend(set.value.as_ref().map(|value| (text(&set.name), text(value))));
            }
            Setting::Secrets(binding) => {
                let name = binding.variable();
                self.worker_env.insert(name.into(), own_variable(name)?.into());
                self.spec.add(setting.clone(), origin);
            }
            _ => self.spec.add(setting.clone(), origin),
        }
        Ok(())
    }
}

fn own_variable(name: &str) -> Result<String, String> {
    let value = std::env::var(name).ok().filter(|value| !value.is_empty());
    value.ok_or_else(|| format!("{} is not set in the server's environment", display(name)))
}

/// Keeps one of the server's own files from every guest.
pub(super) fn hide(spec: &mut Spec, path: &Path) {
    spec.add(Setting::Hide(Pattern::new(path)), "the server's own file");
}

/// Refuses a layout in which one tenant's guests would see the files of all.
pub(super) fn check_state_is_hidden(state: &Path, config: &TenantConfig) -> Result<()> {
    let shown: Vec<PathBuf> = config.policy.shown().cloned().collect();
    let mut visible = usrun::host::anonymous_roots(&shown);
    visible.extend(config.images.values().chain(config.templates.values()).cloned());
    let tenants = state.join("tenants");
    match visible.iter().find(|top| tenants.starts_with(top) || top.starts_with(&tenants)) {
        Some(top) => Err(Error::BadOption(format!(
            "its sandboxes would see the state folder {} through {}; move it, as to /var/lib/usrun",
            display(state),
            display(top)
        ))),
        None => Ok(()),
    }
}
