//! Reads a tenant's policy file: the command line's format, less what would reach the host.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use vfs::view::defaults::{Surroundings, anonymous_view};

use crate::error::{Error, Result};
use crate::limits::parse_size;
use crate::policy::{Entry, Key, Place, Reader};
use crate::secrets::Binding;
use crate::server::charter::{Charter, Grant, Limits};
use crate::text::{display, parse_duration};

/// Unlike a user's own run, a tenant's is bounded where the policy is silent.
const LIMITS: Limits =
    Limits { memory: Some(2 << 30), pids: Some(1024), cpus: None, disk: Some(4 << 30) };

/// What a worker keeps of the server's environment. None of it reaches a guest.
#[rustfmt::skip]
const WORKER_VARIABLES: [&str; 12] = [
    "HOME", "USRUN_LOG", "USRUN_WITHOUT", "RUST_BACKTRACE", "SSL_CERT_FILE", "SSL_CERT_DIR",
    "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy",
];

type Variables = BTreeMap<OsString, OsString>;

/// The grant, and the environment that its worker needs.
pub(super) fn read(path: Option<&Path>) -> Result<(Grant, Variables)> {
    let mut grant = Grant { root: true, limits: LIMITS, ..Grant::default() };
    let kept = |name: &&str| Some((name.into(), std::env::var_os(name)?));
    let mut variables: Variables = WORKER_VARIABLES.iter().filter_map(kept).collect();
    let Some(path) = path else { return Ok((grant, variables)) };
    let place = Place::here()?;
    let mut reader = Reader::new(&place);
    for entry in reader.read(path)?.entries() {
        add(&mut grant, &mut variables, entry).map_err(|problem| {
            Error::BadOption(format!("{}: {}: {problem}", entry.origin, entry.key.full_name()))
        })?;
    }
    grant.limits.for_library().check()?;
    grant.hide.extend(reader.files.into_iter().map(|(path, _)| path));
    Ok((grant, variables))
}

fn add(grant: &mut Grant, variables: &mut Variables, entry: &Entry) -> Result<(), String> {
    let text = entry.value.to_string_lossy().into_owned();
    let is_on = text == "true";
    let value_of = |name: &str| {
        let value = std::env::var(name).ok().filter(|value| !value.is_empty());
        value.ok_or_else(|| format!("{} is not set in the server's environment", display(name)))
    };
    match entry.key {
        Key::Version => {}
        Key::Root => grant.root = is_on,
        // A relative path would start in the project, where a tenant can put a symlink.
        Key::Show if !text.starts_with('/') => return Err("give an absolute path".to_owned()),
        Key::Show => grant.show.push(text.into()),
        Key::Hide => grant.hide.push(text.into()),
        Key::PassEnv => _ = grant.env.insert(text.clone(), value_of(&text)?),
        Key::SetEnv => grant.env.extend(text.split_once('=').map(|(n, v)| (n.into(), v.into()))),
        Key::AllowNet => grant.allow.push(text),
        Key::DenyNet => grant.deny.push(text),
        Key::AllowHttp => grant.allow_http.push(text),
        Key::Secrets => {
            let name = text.parse::<Binding>().map_err(|error| error.to_string())?.variable;
            variables.insert(name.clone().into(), value_of(&name)?.into());
            grant.secrets.push(text);
        }
        Key::AddHost => grant.add_host.push(text),
        Key::Dns => grant.dns = Some(text),
        Key::Ask => grant.ask = is_on,
        Key::Memory => grant.limits.memory = Some(parse_size(&text)?),
        Key::Pids => grant.limits.pids = text.parse().ok(),
        Key::Cpus => grant.limits.cpus = text.parse().ok(),
        Key::Disk => grant.limits.disk = Some(parse_size(&text)?),
        Key::Timeout => grant.timeout = Some(parse_duration(&text)?),
        Key::RequireLandlock => grant.require_landlock = is_on,
        Key::RequireCgroups => grant.require_cgroups = is_on,
        _ => return Err("a server's policy cannot hold this key; remove it".to_owned()),
    }
    Ok(())
}

/// Refuses a layout in which one tenant's guests would see the files of all.
pub(super) fn check_out_of_sight(state: &Path, charter: &Charter) -> Result<()> {
    let nowhere = Path::new("/nonexistent");
    let surroundings = Surroundings {
        project: nowhere,
        home: None,
        variables: &BTreeMap::new(),
        programs: &[],
        shown: &charter.grant.show,
    };
    let mut visible: Vec<PathBuf> = anonymous_view(&surroundings, nowhere).readable_roots();
    visible.extend(charter.images.values().chain(charter.templates.values()).cloned());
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
