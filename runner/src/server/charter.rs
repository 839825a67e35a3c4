//! What the operator grants a tenant, and how a tenant's wishes are held to it.
//!
//! Only a charter puts a path or an allowing rule into a sandbox's [`Builder`].

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use netstack::Rule;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::problem::{Outcome, Problem};
use crate::{Builder, Network, Sandbox};

/// The image of a sandbox that names none. Without one, that is the host's system folders.
const DEFAULT_IMAGE: &str = "default";
const MAX_RULES: usize = 256;

/// All that a worker is told. It holds no token.
#[derive(Serialize, Deserialize)]
pub(super) struct Charter {
    pub(super) tenant: String,
    pub(super) folder: PathBuf,
    /// Where clients reach this very server.
    pub(super) url: Option<String>,
    pub(super) images: BTreeMap<String, PathBuf>,
    pub(super) templates: BTreeMap<String, PathBuf>,
    pub(super) quota: Amounts,
    pub(super) idle: Duration,
    pub(super) keep: Option<Duration>,
    pub(super) drain: Duration,
    pub(super) grant: Grant,
}

/// What a tenant's quota counts.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub(super) struct Amounts {
    /// Sandboxes, running or stopped. Named projects have the same quota.
    pub(super) sandboxes: usize,
    /// Running sandboxes.
    pub(super) running: usize,
    /// Commands and file operations under way.
    pub(super) commands: usize,
    /// Bytes in overlays, projects and audit logs.
    pub(super) storage: u64,
}

/// The operator's policy for each sandbox.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Grant {
    pub(super) root: bool,
    pub(super) show: Vec<PathBuf>,
    pub(super) hide: Vec<PathBuf>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) allow: Vec<String>,
    pub(super) deny: Vec<String>,
    pub(super) allow_http: Vec<String>,
    pub(super) secrets: Vec<String>,
    pub(super) add_host: Vec<String>,
    pub(super) dns: Option<String>,
    pub(super) ask: bool,
    pub(super) limits: Limits,
    /// How long a sandbox may run before it is stopped.
    pub(super) timeout: Option<Duration>,
    pub(super) require_landlock: bool,
    pub(super) require_cgroups: bool,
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
    /// The tighter of each pair.
    pub(super) fn within(self, outer: Limits) -> Limits {
        fn least<T: PartialOrd>(own: Option<T>, outer: Option<T>) -> Option<T> {
            if own.is_none() || outer.is_some() && outer < own { outer } else { own }
        }
        Limits {
            memory: least(self.memory, outer.memory),
            pids: least(self.pids, outer.pids),
            cpus: least(self.cpus, outer.cpus),
            disk: least(self.disk, outer.disk),
        }
    }

    fn exceeds(self, outer: Limits) -> bool {
        fn is_over<T: PartialOrd>(own: Option<T>, outer: Option<T>) -> bool {
            outer.is_some() && own > outer
        }
        is_over(self.memory, outer.memory)
            || is_over(self.pids, outer.pids)
            || is_over(self.cpus, outer.cpus)
            || is_over(self.disk, outer.disk)
    }

    pub(super) fn for_library(self) -> crate::Limits {
        let Limits { memory, pids, cpus, disk } = self;
        crate::Limits { memory, pids, cpus, disk, ..crate::Limits::default() }
    }
}

/// What a tenant chose for a sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Wishes {
    pub(super) image: Option<String>,
    /// For each command. Given to the builder, a variable could name a path to show.
    pub(super) env: BTreeMap<String, String>,
    pub(super) allow_net: Option<Vec<String>>,
    pub(super) deny_net: Vec<String>,
    pub(super) ask: bool,
    pub(super) limits: Limits,
}

fn is_among(rule: &str, rules: &[String]) -> bool {
    rule.parse()
        .is_ok_and(|rule: Rule| rules.iter().any(|one| one.parse().ok().as_ref() == Some(&rule)))
}

fn pick<'a>(kind: &str, name: &str, from: &'a BTreeMap<String, PathBuf>) -> Outcome<&'a Path> {
    from.get(name).map(PathBuf::as_path).ok_or_else(|| {
        Problem::not_found(format!("there is no {kind} {name:?}; GET /v1/tenant lists them"))
    })
}

impl Charter {
    pub(super) fn template(&self, name: &str) -> Outcome<&Path> {
        pick("template", name, &self.templates)
    }

    /// Refuses wishes that go beyond the grant, and settles the image.
    pub(super) fn admit(&self, mut wishes: Wishes) -> Outcome<Wishes> {
        let beyond = |what: &str| {
            Err(Problem::forbidden(format!(
                "{what} goes beyond the operator's policy, which GET /v1/tenant shows"
            )))
        };
        if wishes.image.is_none() && self.images.contains_key(DEFAULT_IMAGE) {
            wishes.image = Some(DEFAULT_IMAGE.to_owned());
        }
        wishes.image.as_ref().map(|name| pick("image", name, &self.images)).transpose()?;
        let allowed = wishes.allow_net.as_deref().unwrap_or_default();
        if allowed.len().max(wishes.deny_net.len()) > MAX_RULES {
            return Err(Problem::invalid(format!("a list may hold {MAX_RULES} rules at most")));
        }
        for rule in allowed.iter().chain(&wishes.deny_net) {
            rule.parse::<Rule>().map_err(Problem::invalid)?;
        }
        wishes.limits.for_library().check()?;
        if let Some(rule) = allowed.iter().find(|rule| !is_among(rule, &self.grant.allow)) {
            return beyond(&format!("the rule {rule:?}"));
        } else if wishes.ask && !self.grant.ask {
            return beyond("`ask`");
        } else if wishes.limits.exceeds(self.grant.limits) {
            return beyond("a limit");
        }
        Ok(wishes)
    }

    /// The grant, narrowed by `wishes`. They may be older than the grant, and then give way.
    pub(super) fn builder(&self, wishes: &Wishes) -> Outcome<Builder> {
        let grant = &self.grant;
        let mut builder = Sandbox::builder().anonymous().root(grant.root);
        match &wishes.image {
            Some(name) => builder = builder.rootfs(pick("image", name, &self.images)?),
            None if self.images.contains_key(DEFAULT_IMAGE) => {
                return Err(Problem::conflict("the operator no longer offers the host's system"));
            }
            None => {}
        }
        builder = grant.show.iter().fold(builder, Builder::show);
        builder = grant.hide.iter().fold(builder, Builder::hide);
        builder = grant.env.iter().fold(builder, |builder, (name, value)| builder.env(name, value));
        if grant.require_landlock {
            builder = builder.require_landlock();
        }
        let mut limits = wishes.limits.within(grant.limits).for_library();
        limits.require_cgroups = grant.require_cgroups;
        Ok(builder.limits(limits).network(self.network(wishes)))
    }

    fn network(&self, wishes: &Wishes) -> Network {
        let grant = &self.grant;
        let is_wanted =
            |rule: &&String| wishes.allow_net.as_ref().is_none_or(|own| is_among(rule, own));
        let mut network =
            grant.allow.iter().filter(is_wanted).fold(Network::default(), Network::allow);
        network = grant.deny.iter().chain(&wishes.deny_net).fold(network, Network::deny);
        network = grant.allow_http.iter().fold(network, Network::allow_http);
        network = grant.secrets.iter().fold(network, Network::secret);
        network = grant.add_host.iter().fold(network, Network::add_host);
        network = grant.dns.iter().fold(network, Network::name_server);
        network.asks_only_public = true;
        network
    }
}
