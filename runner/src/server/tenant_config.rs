//! What the operator grants a tenant, and how a tenant's requests are checked against it.
//!
//! Only a [`TenantConfig`] puts a path or an allowing rule into a sandbox's [`Builder`].

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use usrun::spec::{Assignment, Key, NetRule};
use usrun::{Builder, Sandbox, Setting, Spec};

use super::problem::{Outcome, Problem};

/// The image of a sandbox that names none. Without one, that is the host's system folders.
const DEFAULT_IMAGE: &str = "default";
const MAX_RULES: usize = 256;
/// The origin of the settings that a tenant chose.
const REQUEST: &str = "the request";

/// All that a worker is told. It holds no token.
#[derive(Serialize, Deserialize)]
pub(super) struct TenantConfig {
    pub(super) tenant: String,
    pub(super) folder: PathBuf,
    /// Where clients reach this very server.
    pub(super) url: Option<String>,
    pub(super) images: BTreeMap<String, PathBuf>,
    pub(super) registries: Vec<String>,
    pub(super) templates: BTreeMap<String, PathBuf>,
    pub(super) quota: Amounts,
    pub(super) idle: Duration,
    pub(super) keep: Option<Duration>,
    pub(super) drain: Duration,
    /// The operator's policy for each sandbox, less its variables.
    pub(super) policy: Spec,
    /// The policy's variables. A [`Spec`] would lose their values on the way to the worker.
    pub(super) env: BTreeMap<String, String>,
}

/// What a tenant's quota counts.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub(super) struct Amounts {
    /// Sandboxes, running or stopped. Named projects and images each have the same quota.
    pub(super) sandboxes: usize,
    /// Running sandboxes.
    pub(super) running: usize,
    /// Commands, file operations and connections to ports under way.
    pub(super) commands: usize,
    /// Bytes in overlays, projects, images and audit logs.
    pub(super) storage: u64,
}

/// Bounds on all of a sandbox's processes together. Each is the operator's unless it is set lower.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Limits {
    /// Bytes of resident memory. Past it, the largest process is killed.
    #[schemars(range(min = 1048576))]
    pub(super) memory: Option<u64>,
    /// Processes and threads.
    #[schemars(range(min = 1))]
    pub(super) pids: Option<u32>,
    /// Processors' worth of time.
    #[schemars(range(min = 0.01, max = 1000000))]
    pub(super) cpus: Option<f64>,
    /// Bytes in the overlay. Past it, every process is killed.
    pub(super) disk: Option<u64>,
}

impl Limits {
    pub(super) fn of(spec: &Spec) -> Limits {
        let usrun::Limits { memory, pids, cpus, disk, .. } = spec.limits();
        Limits { memory, pids, cpus, disk }
    }

    /// The settings that say the same, if they are in range.
    pub(super) fn to_spec(self, origin: &str) -> usrun::Result<Spec> {
        let Limits { memory, pids, cpus, disk } = self;
        let settings = [
            memory.map(Setting::Memory),
            pids.map(Setting::Pids),
            cpus.map(Setting::Cpus),
            disk.map(Setting::Disk),
        ];
        let mut spec = Spec::default();
        settings.into_iter().flatten().for_each(|setting| spec.add(setting, origin));
        spec.limits().check().map(|()| spec)
    }
}

/// What a tenant chose for a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct SandboxRequest {
    pub(super) image: Option<String>,
    /// Set on each command, and never on the builder, where a variable such as PATH would show a
    /// path of the host.
    pub(super) env: BTreeMap<String, String>,
    pub(super) allow_net: Option<Vec<String>>,
    pub(super) deny_net: Vec<String>,
    pub(super) ask: bool,
    pub(super) limits: Limits,
    /// What `image` was found to be, unless that is one of the operator's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) pulled: Option<PulledImage>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct PulledImage {
    /// Unlike a tag, it does not move.
    pub(super) id: String,
    pub(super) has_workdir: bool,
}

fn parse_rules(rules: &[String]) -> Outcome<Vec<NetRule>> {
    if rules.len() > MAX_RULES {
        return Err(Problem::invalid(format!("a list may hold {MAX_RULES} rules at most")));
    }
    rules.iter().map(|rule| rule.parse().map_err(Problem::invalid)).collect()
}

impl SandboxRequest {
    /// Its rules and limits as settings.
    fn to_spec(&self) -> Outcome<Spec> {
        let allowed = parse_rules(self.allow_net.as_deref().unwrap_or_default())?;
        let denied = parse_rules(&self.deny_net)?;
        let mut spec = Spec::default();
        allowed.into_iter().for_each(|rule| spec.add(Setting::AllowNet(rule), REQUEST));
        denied.into_iter().for_each(|rule| spec.add(Setting::DenyNet(rule), REQUEST));
        if self.ask {
            spec.add(Setting::Ask(true), REQUEST);
        }
        spec.extend(self.limits.to_spec(REQUEST)?);
        Ok(spec)
    }
}

fn pick<'a>(kind: &str, name: &str, from: &'a BTreeMap<String, PathBuf>) -> Outcome<&'a Path> {
    from.get(name).map(PathBuf::as_path).ok_or_else(|| {
        Problem::not_found(format!("there is no {kind} {name:?}; GET /v1/tenant lists them"))
    })
}

impl TenantConfig {
    pub(super) fn template(&self, name: &str) -> Outcome<&Path> {
        pick("template", name, &self.templates)
    }

    /// Refuses a request that goes beyond the operator's policy, and fills in the default image.
    pub(super) fn admit(&self, mut request: SandboxRequest) -> Outcome<SandboxRequest> {
        if request.image.is_none() && self.images.contains_key(DEFAULT_IMAGE) {
            request.image = Some(DEFAULT_IMAGE.to_owned());
        }
        if let Some(name) = request.image.as_ref().filter(|_| self.registries.is_empty()) {
            pick("image", name, &self.images)?;
        }
        let granted = self.spec(&request)?;
        let what = match request.to_spec()?.settings().find(|setting| !granted.contains(setting)) {
            None => return Ok(request),
            Some(Setting::AllowNet(rule)) => format!("the rule {:?}", rule.to_string()),
            Some(Setting::Ask(_)) => "`ask`".to_owned(),
            Some(_) => "a limit".to_owned(),
        };
        Err(Problem::forbidden(format!(
            "{what} goes beyond the operator's policy, which GET /v1/tenant shows"
        )))
    }

    /// The operator's policy, narrowed by `request`. A stored request may ask for more than a
    /// policy that has since been tightened, and the policy then wins.
    pub(super) fn spec(&self, request: &SandboxRequest) -> Outcome<Spec> {
        let requested = request.to_spec()?;
        let mut spec = self.policy.clone();
        spec.retain(|setting| match setting.key() {
            Key::AllowNet => request.allow_net.is_none() || requested.contains(setting),
            Key::Ask => request.ask,
            // The worker keeps this time itself, and stops the sandbox so that it can start again.
            Key::Timeout => false,
            // An image runs as root anyway, unless it has a USER.
            Key::Root => request.pulled.is_none() || *setting == Setting::Root(false),
            _ => true,
        });
        spec.narrow(&requested);
        Ok(spec)
    }

    /// The limits of a sandbox that was made with this request.
    pub(super) fn limits(&self, request: &SandboxRequest) -> Limits {
        // Only a damaged record can fail, and then the sandbox does not start.
        Limits::of(self.spec(request).as_ref().unwrap_or(&self.policy))
    }

    pub(super) fn builder(&self, request: &SandboxRequest) -> Outcome<Builder> {
        let mut spec = self.spec(request)?;
        for (name, value) in &self.env {
            spec.add(Setting::SetEnv(Assignment::new(name, value)), "the operator's policy");
        }
        let builder = Sandbox::builder().anonymous().ask_only_public().spec(spec);
        if let Some(PulledImage { id, .. }) = &request.pulled {
            return Ok(builder.image(id.parse().map_err(usrun::Error::Image)?));
        }
        match &request.image {
            Some(name) => Ok(builder.rootfs(pick("image", name, &self.images)?)),
            None if self.images.contains_key(DEFAULT_IMAGE) => {
                Err(Problem::conflict("the operator no longer offers the host's system"))
            }
            None => Ok(builder),
        }
    }
}
