//! Decides which of the user's environment variables a guest inherits.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use vfs::view::credentials::{
    holds_credential, is_secret_setting, is_secret_variable, is_token, redact,
};

/// Names that read like credentials, or whose values do, and are not.
const HARMLESS: &[&str] =
    &["COREPACK_INTEGRITY_KEYS", "FZF_DEFAULT_OPTS", "LS_COLORS", "OLDPWD", "PATH", "PWD"];

/// A name with one of these gives a registry. Without it, a tool would turn to the public one.
const REGISTRY_WORDS: &[&str] = &["GOPROXY", "INDEX", "MIRROR", "REGISTRY"];

/// Vault sessions, whose names end in an account's.
const SECRET_NAME_PREFIXES: &[&str] = &["BW_SESSION", "OP_SESSION_"];

/// Tools that load a folder's variables keep copies of them, packed, under names that start so.
#[rustfmt::skip]
const COPY_PREFIXES: &[&str] = &[
    "DIRENV_BACKUP", "DIRENV_DIFF", "DIRENV_DIR", "DIRENV_FILE", "DIRENV_WATCHES", "__MISE_DIFF",
    "__MISE_SESSION", "__MISE_WATCH", "__RTX_DIFF", "__SHADOWENV_DATA",
];

/// A shorter value may turn up in another by chance.
const MIN_SEARCHED_LENGTH: usize = 12;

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
        let is_named = |name: &OsStr| named.iter().any(|(wanted, _)| wanted == name);
        let mut secrets = Vec::new();
        for (name, value) in inherited {
            match why_left_out(&name, &value).filter(|_| !is_named(&name)) {
                None => drop(environment.variables.insert(name, value)),
                Some(Cause::Host | Cause::Copy) => tracing::debug!(?name, "variable dropped"),
                Some(Cause::Login) => {
                    let kept = redact(value.as_bytes()).unwrap_or_default();
                    environment
                        .variables
                        .insert(name, OsStr::from_bytes(kept.trim_ascii_end()).into());
                }
                Some(Cause::Name | Cause::Value) => {
                    environment.withheld.push(name);
                    secrets.push(value);
                }
            }
        }
        // Paths and addresses are often repeated, and are no secret in themselves.
        secrets.retain(|it| it.len() >= MIN_SEARCHED_LENGTH && is_random(it.as_bytes()));
        let repeats = |name: &OsString, value: &mut OsString| {
            let has =
                |it: &OsString| memchr::memmem::find(value.as_bytes(), it.as_bytes()).is_some();
            !is_named(name) && !HARMLESS.iter().any(|it| name == it) && secrets.iter().any(has)
        };
        let repeating: Vec<_> = environment.variables.extract_if(.., repeats).collect();
        environment.withheld.extend(repeating.into_iter().map(|(name, _)| name));
        environment.renumber_git_settings();
        let values = named.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
        environment.variables.extend(values);
        environment.withheld.sort();
        environment
    }

    /// Git refuses to start if one of its numbered settings lacks a half, so it loses both.
    fn renumber_git_settings(&mut self) {
        let count = self.variables.get(OsStr::new("GIT_CONFIG_COUNT"));
        let Some(count) = count.and_then(|it| it.to_str()?.trim().parse::<usize>().ok()) else {
            return;
        };
        let names =
            |number| ["KEY", "VALUE"].map(|it| OsString::from(format!("GIT_CONFIG_{it}_{number}")));
        let mut kept = 0;
        for number in 0..count.min(self.variables.len() + self.withheld.len()) {
            let [Some(key), Some(value)] = names(number).map(|it| self.variables.remove(&it))
            else {
                continue;
            };
            if is_secret_setting(key.as_bytes())
                && holds_credential(&[key.as_bytes(), value.as_bytes()].join(&b'='))
            {
                self.withheld.extend(names(number).into_iter().last());
            } else {
                self.variables.extend(names(kept).into_iter().zip([key, value]));
                kept += 1;
            }
        }
        self.variables.insert("GIT_CONFIG_COUNT".into(), kept.to_string().into());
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

/// Why a guest does not inherit a variable.
#[derive(Clone, Copy)]
pub(crate) enum Cause {
    Host,
    Copy,
    Name,
    Value,
    /// It inherits the rest of the value.
    Login,
}

impl Cause {
    pub(crate) fn text(self) -> &'static str {
        match self {
            Cause::Host => "it leads to something of the host's that is out of reach",
            Cause::Copy => "it holds copies of other variables",
            Cause::Name => "its name is that of a credential",
            Cause::Value => "its value seems to hold a credential",
            Cause::Login => "without the login in its address",
        }
    }
}

pub(crate) fn why_left_out(name: &OsStr, value: &OsStr) -> Option<Cause> {
    let (name, value) = (&*name.to_string_lossy().to_ascii_uppercase(), value.as_bytes());
    let starts_with_any = |prefixes: &[&str]| prefixes.iter().any(|it| name.starts_with(it));
    // Bundler has a login for each host, and OpenTelemetry its key in a header of any name.
    let is_login = name.starts_with("BUNDLE_") && name.contains("__") && is_random(value)
        || name.starts_with("OTEL_") && name.ends_with("_HEADERS");
    let is_secret_name = starts_with_any(SECRET_NAME_PREFIXES)
        || is_secret_variable(name.as_bytes()) && !name.starts_with("GIT_CONFIG_KEY_");
    // Proxies have many spellings, such as `PIP_PROXY` and `npm_config_https_proxy`.
    if HOST_SERVICES.contains(&name)
        || TEMPORARY_FOLDERS.contains(&name)
        || name.ends_with("_PROXY")
    {
        Some(Cause::Host)
    } else if starts_with_any(COPY_PREFIXES) {
        Some(Cause::Copy)
    } else if HARMLESS.contains(&name) {
        None
    } else if is_secret_name || is_login {
        Some(Cause::Name)
    } else if value.starts_with(b"http") && REGISTRY_WORDS.iter().any(|word| name.contains(word)) {
        holds_credential(value).then_some(Cause::Login)
    } else {
        (is_token(value) || holds_credential(value)).then_some(Cause::Value)
    }
}

/// Whether `value` could be a token or a login, and is no path, address, option or switch.
fn is_random(value: &[u8]) -> bool {
    value.len() > "false".len()
        && !value.starts_with(b"/")
        && !value.starts_with(b"-")
        && memchr::memmem::find(value, b"://").is_none()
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
            "SSHPASS",
            "DIRENV_DIFF",
            "__MISE_DIFF",
            "OTEL_EXPORTER_OTLP_HEADERS",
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
        for value in
            ["Server=a;Pwd=dummy", "AccountName=a;AccountKey=dummy", "https://dummy@a.test"]
        {
            assert!(!passes("X", value), "{value}");
        }
        assert!(!passes("BUNDLE_GEMS__TEST", "me:dummy") && passes("BUNDLE_BUILD__A", "--with-b"));
    }

    #[test]
    fn a_repeated_credential_and_a_git_setting_with_one_are_withheld() {
        let inherited = [
            ("A_KEY", "dummy-0123456789"),
            ("OPTIONS", "-k dummy-0123456789"),
            ("GIT_CONFIG_COUNT", "3"),
            ("GIT_CONFIG_KEY_0", "http.extraHeader"),
            ("GIT_CONFIG_VALUE_0", "X-Any: dummy"),
            ("GIT_CONFIG_KEY_1", "url.https://me:dummy@a.test/.insteadOf"),
            ("GIT_CONFIG_VALUE_1", "https://a.test/"),
            ("GIT_CONFIG_KEY_2", "user.name"),
            ("GIT_CONFIG_VALUE_2", "Ada"),
        ];
        let pair = |(name, value): (&str, &str)| (OsString::from(name), OsString::from(value));
        let kept = [
            ("GIT_CONFIG_COUNT", "1"),
            ("GIT_CONFIG_KEY_0", "user.name"),
            ("GIT_CONFIG_VALUE_0", "Ada"),
        ];
        assert_eq!(Environment::new(inherited.map(pair), &[]).variables, kept.map(pair).into());
    }

    #[test]
    fn a_registry_passes_without_its_login() {
        let inherited = [("GOPROXY".into(), "https://me:dummy@a.test,direct".into())];
        let variables = Environment::new(inherited, &[]).variables;
        assert_eq!(variables[OsStr::new("GOPROXY")], "https://a.test,direct");
    }

    #[test]
    fn ordinary_variables_pass() {
        assert!(passes("RUST_LOG", "info,auth=debug") && passes("CFLAGS", "-DUSE_AUTH=ldap -O2"));
        for name in [
            "PATH",
            "PWD",
            "OLDPWD",
            "GIT_AUTHOR_NAME",
            "KEYTIMEOUT",
            "TOKENIZERS_PARALLELISM",
            "MAX_TOKENS",
            "GIT_ASKPASS",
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
