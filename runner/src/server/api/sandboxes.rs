//! The tenant, its projects, and its sandboxes as wholes.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use usrun::spec::Key;

use super::commands::check_variables;
use super::extract::{LastParam, Object, TheSandbox};
use super::{Shared, timestamp};
use crate::server::problem::Outcome;
use crate::server::tenant::{RegistryAuth, Slot, Tenant};
use crate::server::tenant_config::{Amounts, Limits, SandboxRequest};

const NAME: &str = "^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$";

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Tenant")]
pub(in crate::server) struct TenantInfo {
    name: String,
    quota: Amounts,
    pub(in crate::server) usage: Amounts,
    /// The most that each sandbox may have.
    limits: Limits,
    images: Vec<String>,
    /// Where you may pull other images from.
    registries: Vec<String>,
    templates: Vec<String>,
    /// The network rules that a sandbox may keep.
    allow_net: Vec<String>,
    /// Whether a sandbox may set `ask`.
    ask: bool,
    /// How long a sandbox may go unused before it is stopped.
    idle_seconds: u64,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct ProjectList {
    projects: Vec<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct NewSandbox {
    /// By default a random one.
    #[schemars(pattern(NAME))]
    name: Option<String>,
    /// A project of yours, made if it is new. By default one that goes with the sandbox.
    #[schemars(pattern(NAME))]
    project: Option<String>,
    /// The operator's template that fills the project, if that is new.
    template: Option<String>,
    /// One of the operator's images, or a reference, which is pulled unless you have it. By default
    /// `default`, or else the server's own system.
    image: Option<String>,
    registry_auth: Option<RegistryAuth>,
    /// Variables for every command.
    env: BTreeMap<String, String>,
    /// Which of the operator's allowing rules to keep. By default all.
    #[schemars(length(max = 256))]
    allow_net: Option<Vec<String>>,
    /// More destinations to refuse.
    #[schemars(length(max = 256))]
    deny_net: Vec<String>,
    /// Make a connection that no rule decides wait for an answer.
    ask: bool,
    limits: Limits,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Fork {
    /// The copy's name; by default a random one.
    #[schemars(pattern(NAME))]
    name: Option<String>,
    /// Only pause it meanwhile, so that its processes live on. The copy has none.
    #[serde(default)]
    keep_running: bool,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum SandboxState {
    Running,
    Stopped,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Sandbox")]
pub(super) struct SandboxInfo {
    name: String,
    /// Where to send every later request about it. A bare path unless there are several servers.
    url: String,
    state: SandboxState,
    project: Option<String>,
    /// The project's path inside, to which `/workspace` leads. Commands and relative paths start
    /// there, unless a pulled image has a WORKDIR.
    workdir: String,
    image: Option<String>,
    limits: Limits,
    /// Those of `memory`, `pids` and `disk` that its latest run has reached.
    limits_reached: Vec<String>,
    #[schemars(extend("format" = "date-time"))]
    created: String,
    #[schemars(extend("format" = "date-time"))]
    last_used: String,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct SandboxList {
    sandboxes: Vec<SandboxInfo>,
}

fn describe(tenant: &Tenant, slot: &Slot) -> SandboxInfo {
    let config = &tenant.config;
    let request = &slot.record.request;
    let reached = slot.limits_reached();
    SandboxInfo {
        name: slot.name.clone(),
        url: format!("{}/v1/sandboxes/{}", config.url.as_deref().unwrap_or_default(), slot.name),
        state: slot.uptime().map_or(SandboxState::Stopped, |_| SandboxState::Running),
        project: slot.project().map(String::from),
        workdir: tenant.project_path(slot).to_string_lossy().into_owned(),
        image: request.image.clone(),
        limits: config.limits(request),
        limits_reached: reached.iter().map(|limit| format!("{limit:?}").to_lowercase()).collect(),
        created: timestamp(slot.record.created),
        last_used: timestamp(slot.last_used()),
    }
}

pub(super) async fn tenant(State(tenant): Shared) -> Json<TenantInfo> {
    let config = &tenant.config;
    Json(TenantInfo {
        name: config.tenant.clone(),
        quota: config.quota,
        usage: tenant.usage(),
        limits: Limits::of(&config.policy),
        images: config.images.keys().cloned().collect(),
        registries: config.registries.clone(),
        templates: config.templates.keys().cloned().collect(),
        allow_net: config.policy.allowed().map(ToString::to_string).collect(),
        ask: config.policy.is_on(Key::Ask),
        idle_seconds: config.idle.as_secs(),
    })
}

pub(super) async fn projects(State(tenant): Shared) -> Outcome<Json<ProjectList>> {
    Ok(Json(ProjectList { projects: tenant.projects.named()? }))
}

pub(super) async fn delete_project(
    State(tenant): Shared,
    LastParam(name): LastParam,
) -> Outcome<StatusCode> {
    tenant.delete_project(name).await.map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn list(State(tenant): Shared) -> Json<SandboxList> {
    let sandboxes = tenant.slots().iter().map(|slot| describe(&tenant, slot)).collect();
    Json(SandboxList { sandboxes })
}

pub(super) async fn create(
    State(tenant): Shared,
    Object(new): Object<NewSandbox>,
) -> Outcome<(StatusCode, Json<SandboxInfo>)> {
    let NewSandbox {
        name, project, template, image, env, allow_net, deny_net, ask, limits, ..
    } = new;
    check_variables(&env)?;
    let request = SandboxRequest { image, env, allow_net, deny_net, ask, limits, pulled: None };
    let slot =
        Arc::clone(&tenant).create(name, project, template, request, new.registry_auth).await?;
    Ok((StatusCode::CREATED, Json(describe(&tenant, &slot))))
}

pub(super) async fn get(State(tenant): Shared, TheSandbox(slot): TheSandbox) -> Json<SandboxInfo> {
    Json(describe(&tenant, &slot))
}

pub(super) async fn delete(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
) -> Outcome<StatusCode> {
    tenant.delete(slot).await.map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn stop(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
) -> Outcome<Json<SandboxInfo>> {
    Arc::clone(&tenant).stop(Arc::clone(&slot)).await?;
    Ok(Json(describe(&tenant, &slot)))
}

pub(super) async fn fork(
    State(tenant): Shared,
    TheSandbox(slot): TheSandbox,
    Object(Fork { name, keep_running }): Object<Fork>,
) -> Outcome<(StatusCode, Json<SandboxInfo>)> {
    let copy = Arc::clone(&tenant).fork(slot, name, keep_running).await?;
    Ok((StatusCode::CREATED, Json(describe(&tenant, &copy))))
}
