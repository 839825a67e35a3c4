//! The operator's configuration file, checked and turned into a [`TenantConfig`] for each tenant.

mod policy;

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::num::{IntErrorKind, NonZero, ParseIntError};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use usrun::text::{display, escape_content};
use usrun::{Context, Error, Overlay, Result};

use self::policy::OperatorPolicy;
use super::tenant_config::{Amounts, TenantConfig};

const VERSION: u32 = 1;
/// In a range that neither `useradd` nor systemd hands out.
const FIRST_UID: u32 = 1_900_000_000;
/// Within the 30 seconds that Kubernetes allows by default.
const DRAIN: Duration = Duration::from_secs(20);
const IDLE: Duration = Duration::from_secs(15 * 60);
const QUOTA: Amounts = Amounts { sandboxes: 200, running: 50, commands: 100, storage: 50 << 30 };
const REQUESTS: usize = 256;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: Number<u32>,
    state: PathBuf,
    drain: Option<Time>,
    first_uid: Option<Number<NonZero<u32>>>,
    #[serde(default)]
    metrics_token_sha256: Vec<Digest>,
    tls: Option<Tls>,
    #[serde(default)]
    defaults: TenantSection,
    #[serde(default)]
    tenants: BTreeMap<String, TenantSection>,
}

/// PEM files.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Tls {
    pub(super) certificate: PathBuf,
    pub(super) key: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TenantSection {
    token_sha256: Vec<Digest>,
    policy: Option<PathBuf>,
    images: BTreeMap<String, PathBuf>,
    registries: Option<Vec<String>>,
    templates: BTreeMap<String, PathBuf>,
    idle: Option<Time>,
    keep: Option<Time>,
    max_sandboxes: Option<Number<u16>>,
    max_running: Option<Number<u16>>,
    max_commands: Option<Number<u16>>,
    max_requests: Option<Number<u16>>,
    max_storage: Option<Size>,
}

#[derive(Clone, Copy)]
struct Time(Duration);
#[derive(Clone, Copy)]
struct Size(u64);
#[derive(Clone, Copy)]
struct Number<T>(T);

/// The SHA-256 of a token. The server stores no token.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Digest(pub(super) [u8; 32]);

/// A value as text, so that `50` and `"50"` are the same, as they are in a policy file.
fn scalar<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    match toml::Value::deserialize(from)? {
        toml::Value::String(text) => Ok(text),
        toml::Value::Integer(number) => Ok(number.to_string()),
        other => Err(D::Error::custom(format!(
            "expected a whole number or a string, not this {}",
            other.type_str()
        ))),
    }
}

impl<'de, T: FromStr<Err = ParseIntError>> Deserialize<'de> for Number<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Number<T>, D::Error> {
        scalar(from)?.trim().parse().map(Number).map_err(|error: ParseIntError| {
            D::Error::custom(match error.kind() {
                IntErrorKind::PosOverflow => "this number is too large",
                IntErrorKind::Zero => "this number cannot be 0",
                _ => "expected a whole number, such as 50",
            })
        })
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Time, D::Error> {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
        let time = usrun::text::parse_duration(&scalar(from)?);
        time.map(|time| Time(time.min(CENTURY))).map_err(D::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Size, D::Error> {
        usrun::text::parse_size(&scalar(from)?).map(Size).map_err(D::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Digest, D::Error> {
        let text = String::deserialize(from)?;
        let byte = |at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok();
        let bytes: Option<Vec<u8>> = (0..text.len()).step_by(2).map(byte).collect();
        bytes.and_then(|bytes| bytes.try_into().ok()).map(Digest).ok_or_else(|| {
            D::Error::custom("expected the 64 digits of `printf %s \"$TOKEN\" | sha256sum`")
        })
    }
}

pub(super) struct Config {
    pub(super) state: PathBuf,
    pub(super) drain: Duration,
    pub(super) first_uid: u32,
    pub(super) metrics_tokens: Vec<Digest>,
    pub(super) tls: Option<Tls>,
    pub(super) tenants: Vec<Account>,
}

/// What the front knows of a tenant.
pub(super) struct Account {
    pub(super) tokens: Vec<Digest>,
    pub(super) max_requests: usize,
    /// The whole environment of its worker.
    pub(super) variables: BTreeMap<OsString, OsString>,
    pub(super) config: TenantConfig,
}

impl Config {
    /// Relative paths in the file start at its folder.
    pub(super) fn read(path: &Path, url: Option<&str>) -> Result<Config> {
        let path = &std::path::absolute(path).at("read", path)?;
        let mut file = parse(path)?;
        let base = path.parent().unwrap_or(path);
        let faulty = |problem: &str| Error::BadOption(format!("{}: {problem}", display(path)));
        file.check().map_err(|problem| faulty(&problem))?;
        file.state = usrun::host::resolve(&base.join(&file.state));
        let tls = file.tls.take().map(|Tls { certificate, key }| Tls {
            certificate: base.join(certificate),
            key: base.join(key),
        });
        let policies =
            file.tenants.values().chain([&file.defaults]).flat_map(|section| &section.policy);
        let mut private: Vec<PathBuf> = policies.map(|policy| base.join(policy)).collect();
        private.extend([path].into_iter().chain(tls.as_ref().map(|tls| &tls.key)).cloned());

        let mut tenants = Vec::new();
        for (name, section) in &file.tenants {
            let account = file.account(name, section, base);
            let mut account =
                account.map_err(|error| faulty(&format!("tenant {name}: {error}")))?;
            private.iter().for_each(|path| policy::hide(&mut account.config.policy, path));
            account.config.url = url.map(|url| url.trim_end_matches('/').to_owned());
            tenants.push(account);
        }
        Ok(Config {
            drain: file.drain(),
            state: file.state,
            first_uid: file.first_uid.map_or(FIRST_UID, |uid| uid.0.get()),
            metrics_tokens: file.metrics_token_sha256,
            tls,
            tenants,
        })
    }
}

fn parse(path: &Path) -> Result<File> {
    #[derive(Deserialize)]
    struct Versioned {
        version: Number<u32>,
    }
    let bytes = std::fs::read(path).at("read the server's configuration", path)?;
    let text = usrun::policy::toml_text(&bytes, &display(path))?;
    // The toml crate's own message quotes the line, where a token may have been pasted by mistake.
    let faulty = |error: toml::de::Error| {
        let start = error.span().unwrap_or_default().start;
        let line = 1 + text.bytes().take(start).filter(|&byte| byte == b'\n').count();
        let problem = match error.message() {
            wrong if wrong.ends_with("expected a sequence") => "expected a list in [ ]".into(),
            other => escape_content(other.as_bytes()),
        };
        Error::BadOption(format!("{}:{line}: {problem}", display(path)))
    };
    match toml::from_str(&text).map_err(faulty)? {
        Versioned { version: Number(version) } if version > VERSION => {
            Err(Error::NewerFormat { path: path.into(), version })
        }
        _ => toml::from_str(&text).map_err(faulty),
    }
}

impl File {
    fn drain(&self) -> Duration {
        self.drain.map_or(DRAIN, |time| time.0)
    }

    fn check(&self) -> Result<(), String> {
        let tokens = self.tenants.values().flat_map(|section| &section.token_sha256);
        let mut seen = HashSet::new();
        let problem = if self.tenants.is_empty() {
            "the server never listens without authentication; add [tenants.NAME] with token_sha256"
        } else if !self.defaults.token_sha256.is_empty() {
            "a token names one tenant, so token_sha256 cannot stand in [defaults]"
        } else if !tokens.chain(&self.metrics_token_sha256).all(|token| seen.insert(token)) {
            "one token is listed twice; give each its own"
        } else {
            return match self.tenants.keys().find(|name| Overlay::check_name(name).is_err()) {
                Some(name) => Err(format!("'{}' cannot name a tenant: {NAME_RULE}", display(name))),
                None => Ok(()),
            };
        };
        Err(problem.to_owned())
    }

    fn account(&self, name: &str, own: &TenantSection, base: &Path) -> Result<Account> {
        let shared = &self.defaults;
        if own.token_sha256.is_empty() {
            return Err(Error::BadOption("token_sha256 is missing".to_owned()));
        }
        let folders = |of: fn(&TenantSection) -> &BTreeMap<String, PathBuf>| {
            let locate = |(name, path): (&String, &PathBuf)| {
                let path = base.join(path);
                path.read_dir().at("list", &path)?;
                Ok((name.clone(), path.canonicalize().at("find", &path)?))
            };
            of(shared).iter().chain(of(own)).map(locate).collect::<Result<BTreeMap<_, _>>>()
        };
        let most = |of: fn(&TenantSection) -> Option<Number<u16>>, usual| {
            of(own).or(of(shared)).map_or(usual, |number| usize::from(number.0))
        };
        let policy = own.policy.as_ref().or(shared.policy.as_ref()).map(|path| base.join(path));
        let OperatorPolicy { spec, env, worker_env: variables } =
            OperatorPolicy::read(policy.as_deref())?;
        let registries = own.registries.clone().or(shared.registries.clone()).unwrap_or_default();
        if let Some(odd) = registries.iter().find(|it| it.is_empty() || it.contains(['/', ' '])) {
            let odd = display(odd);
            let problem =
                format!("registries: write '{odd}' as HOST or HOST:PORT, such as ghcr.io");
            return Err(Error::BadOption(problem));
        }
        let config = TenantConfig {
            tenant: name.to_owned(),
            folder: self.state.join("tenants").join(name),
            url: None,
            images: folders(|section| &section.images)?,
            registries,
            templates: folders(|section| &section.templates)?,
            quota: Amounts {
                sandboxes: most(|section| section.max_sandboxes, QUOTA.sandboxes),
                running: most(|section| section.max_running, QUOTA.running),
                commands: most(|section| section.max_commands, QUOTA.commands),
                storage: own
                    .max_storage
                    .or(shared.max_storage)
                    .map_or(QUOTA.storage, |size| size.0),
            },
            idle: own.idle.or(shared.idle).map_or(IDLE, |time| time.0),
            keep: own.keep.or(shared.keep).map(|time| time.0),
            drain: self.drain(),
            policy: spec,
            env,
        };
        policy::check_state_is_hidden(&self.state, &config)?;
        let max_requests = most(|section| section.max_requests, REQUESTS);
        Ok(Account { tokens: own.token_sha256.clone(), max_requests, variables, config })
    }
}

/// What makes a name of a tenant, a sandbox or a project.
pub(super) const NAME_RULE: &str =
    "use up to 64 letters, digits, '.', '_' and '-', starting with a letter or digit";

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str =
        "version = 1\nstate = 'state'\n[defaults]\nidle = '10m'\nmax_running = 20\n";

    fn read(bytes: &[u8]) -> Result<File, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        parse(file.path()).map_err(|error| error.to_string())
    }

    #[test]
    fn the_file_reads_as_people_save_and_type_it() {
        let utf16 = format!("\u{feff}{SAMPLE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            SAMPLE.replace('\n', "\r"),
            SAMPLE.replace('\n', "\r\n"),
            SAMPLE.replace("= 1", "= '1'").replace("20", "'20'"),
            SAMPLE.replace("'10m'", "600"),
        ];
        for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            let defaults = read(&bytes).unwrap().defaults;
            assert_eq!(defaults.idle.unwrap().0, Duration::from_secs(600));
            assert_eq!(defaults.max_running.unwrap().0, 20);
        }
    }

    #[test]
    fn a_fault_names_its_line_and_cause() {
        for (text, expected) in [
            (format!("```toml\n{SAMPLE}```\n"), [":1: ", "code fence"]),
            (SAMPLE.replace("idle ", "idle\u{a0}"), [":4: ", "no-break space"]),
            (SAMPLE.replace("'10m'", "“10m”"), [":4: ", "curly quotes"]),
            (SAMPLE.replace("20", "''"), [":5: ", "a whole number"]),
            (SAMPLE.replace("20", "70000"), [":5: ", "too large"]),
        ] {
            let error = read(text.as_bytes()).err().unwrap();
            assert!(expected.iter().all(|part| error.contains(part)), "{error}");
        }
    }
}
