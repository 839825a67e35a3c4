//! Decides which of the user's environment variables a guest inherits.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

/// A name with one of these words, between underscores, holds a credential.
const SECRET_WORDS: &[&str] = &[
    "AUTH",
    "AUTHORIZATION",
    "BEARER",
    "COOKIE",
    "CREDS",
    "DSN",
    "JWT",
    "KEY",
    "KEYS",
    "PASS",
    "PAT",
    "PW",
    "PWD",
    "WEBHOOK",
];

/// So does a name with a word that ends in one of these, as `PGPASSWORD` does.
const SECRET_ENDINGS: &[&str] = &[
    "ACCESSKEY",
    "APIKEY",
    "CREDENTIAL",
    "CREDENTIALS",
    "PASSPHRASE",
    "PASSWD",
    "PASSWORD",
    "PRIVATEKEY",
    "SECRET",
    "SECRETKEY",
    "SECRETS",
    "TOKEN",
];

/// Names that read like credentials and are not.
const HARMLESS: &[&str] = &["PWD", "COREPACK_INTEGRITY_KEYS"];

/// Vault sessions, whose names end in an account's.
const SECRET_NAME_PREFIXES: &[&str] = &["BW_SESSION", "OP_SESSION_"];

/// How well-known kinds of token begin.
const TOKEN_PREFIXES: &[&str] = &[
    "AIza",
    "AKIA",
    "ASIA",
    "eyJ",
    "gho_",
    "ghp_",
    "ghs_",
    "ghu_",
    "github_pat_",
    "glpat-",
    "hf_",
    "npm_",
    "pypi-",
    "sk-",
    "sk_live_",
    "xoxb-",
    "xoxp-",
];
const MIN_TOKEN_LENGTH: usize = 20;

/// Variables that lead to a service of the host. None is reachable from inside, and programs do
/// better to find the variable unset than the service gone.
const HOST_SERVICES: &[&str] = &[
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "GPG_AGENT_INFO",
    "GPG_TTY",
    "NOTIFY_SOCKET",
    "SSH_AGENT_PID",
    "SSH_AUTH_SOCK",
    "SSH_TTY",
    "STY",
    "TMUX",
    "TMUX_PANE",
    "WAYLAND_DISPLAY",
    "XAUTHORITY",
    "XDG_RUNTIME_DIR",
];

/// Variables that name the host's temporary folder, where the guest has its own `/tmp`.
const TEMPORARY_FOLDERS: &[&str] = &["TEMP", "TMP", "TMPDIR"];

const STANDARD_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A guest's environment.
#[derive(Clone, Debug, Default)]
pub(crate) struct Environment {
    pub(crate) variables: BTreeMap<OsString, OsString>,
    /// The variables left out because they look like credentials.
    pub(crate) withheld: Vec<OsString>,
}

impl Environment {
    /// Filters `inherited`, then applies `named`: a value to set, or none to pass the user's.
    pub(crate) fn new(
        inherited: impl IntoIterator<Item = (OsString, OsString)>,
        named: &[(OsString, Option<OsString>)],
    ) -> Self {
        let mut environment = Self::default();
        for (name, value) in inherited {
            let upper = name.to_string_lossy().to_ascii_uppercase();
            if named.iter().any(|(wanted, _)| *wanted == name) {
                environment.variables.insert(name, value);
            } else if refers_to_host(&upper) {
                tracing::debug!(?name, "variable refers to the host; dropped");
            } else if is_secret_name(&upper) || is_secret_value(&value) {
                environment.withheld.push(name);
            } else {
                environment.variables.insert(name, value);
            }
        }
        let values = named.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
        environment.variables.extend(values);
        environment.withheld.sort();
        environment
    }

    /// Only `named` and the `kept` ones, on top of a standard `PATH` and of `home`.
    pub(crate) fn fresh(
        home: &Path,
        kept: &[&str],
        inherited: impl IntoIterator<Item = (OsString, OsString)>,
        named: &[(OsString, Option<OsString>)],
    ) -> Self {
        let standard =
            [("PATH", STANDARD_PATH.into()), ("HOME", home.into()), ("LANG", "C.UTF-8".into())];
        let standard = standard.map(|(name, value)| (name.into(), value));
        let passed = inherited.into_iter().filter(|(name, _)| {
            kept.iter().any(|kept| name == kept) || named.iter().any(|(wanted, _)| wanted == name)
        });
        Self::new(standard.into_iter().chain(passed), named)
    }
}

/// Proxies have many spellings, such as `PIP_PROXY` and `npm_config_https_proxy`.
fn refers_to_host(name: &str) -> bool {
    HOST_SERVICES.contains(&name) || TEMPORARY_FOLDERS.contains(&name) || name.ends_with("_PROXY")
}

fn is_secret_name(name: &str) -> bool {
    // Git refuses to start when GIT_CONFIG_COUNT promises a key that is missing.
    if HARMLESS.contains(&name) || name.starts_with("GIT_CONFIG_KEY_") {
        return false;
    }
    SECRET_NAME_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || name.split(|c: char| !c.is_ascii_alphabetic()).any(|word| {
            SECRET_WORDS.contains(&word) || SECRET_ENDINGS.iter().any(|end| word.ends_with(end))
        })
}

fn is_secret_value(value: &OsStr) -> bool {
    let value = value.to_string_lossy();
    let is_token = value.len() >= MIN_TOKEN_LENGTH
        && TOKEN_PREFIXES.iter().any(|prefix| value.starts_with(prefix))
        && value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.=".contains(c));
    let has_url_password = value.split("://").skip(1).any(|rest| {
        let authority = rest.split(['/', ' ']).next().unwrap_or_default();
        authority.rsplit_once('@').is_some_and(|(user, _)| user.contains(':'))
    });
    let lower = value.to_ascii_lowercase();
    is_token
        || has_url_password
        || ["private key-----", "password=", "authorization:"].iter().any(|s| lower.contains(s))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(name: &str, value: &str) -> bool {
        !Environment::new([(name.into(), value.into())], &[]).variables.is_empty()
    }

    #[test]
    fn credentials_are_known_by_name() {
        for name in [
            "ANTHROPIC_API_KEY",
            "AWS_SECRET_ACCESS_KEY",
            "GITHUB_TOKEN",
            "PGPASSWORD",
            "MYSQL_PWD",
            "npm_config__authToken",
            "SENTRY_DSN",
            "OP_SESSION_me",
            "TOKEN2",
            "SSH_AUTH_SOCK",
        ] {
            assert!(!passes(name, "x"), "{name}");
        }
    }

    #[test]
    fn credentials_are_known_by_value() {
        assert!(!passes("DATABASE_URL", "postgres://me:dummy@db/app"));
        assert!(!passes("X", "ghp_dummydummydummydummydummy"));
        assert!(!passes("X", "-----BEGIN RSA PRIVATE KEY-----\ndummy"));
        assert!(passes("DATABASE_URL", "postgres://me@db:5432/app"));
    }

    #[test]
    fn ordinary_variables_pass() {
        for name in [
            "PATH",
            "PWD",
            "OLDPWD",
            "GIT_AUTHOR_NAME",
            "KEYTIMEOUT",
            "TOKENIZERS_PARALLELISM",
            "MAX_TOKENS",
        ] {
            assert!(passes(name, "x"), "{name}");
        }
    }

    #[test]
    fn named_variables_pass_or_are_set() {
        let inherited = [("A_KEY", "1"), ("B_KEY", "2"), ("C", "3")];
        let environment = Environment::new(
            inherited.map(|(name, value)| (name.into(), value.into())),
            &[("A_KEY".into(), None), ("C".into(), Some("4".into())), ("UNSET".into(), None)],
        );
        let expected = [("A_KEY", "1"), ("C", "4")].map(|(n, v)| (n.into(), v.into()));
        assert_eq!(environment.variables, BTreeMap::from(expected));
        assert_eq!(environment.withheld, ["B_KEY"]);
    }

    #[test]
    fn the_hosts_proxies_are_dropped() {
        for name in ["https_proxy", "PIP_PROXY", "npm_config_https_proxy"] {
            assert!(!passes(name, "value"), "{name}");
        }
        assert!(passes("GOPROXY", "direct"));
    }
}
