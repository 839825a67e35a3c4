//! Secrets that stay outside the sandbox, and rules for single HTTP requests.
//!
//! The guest holds a placeholder. For the hosts named here, and no others, the gateway gives the
//! runner both ends of each connection: [`relay`] ends the guest's TLS with a certificate of the
//! run's [`authority`], verifies the real server, and swaps the value into request headers.
//! Values live in this process's memory alone, and no type here prints one.

mod authority;
mod headers;
mod mask;
mod relay;
mod rules;
mod ssh;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::pin::Pin;
use std::sync::{Arc, Once};

use gateway::{Flow, Interceptor};

use self::authority::Authority;
pub use self::rules::{Binding, HttpRule};
pub(crate) use self::rules::{Fetched, Site};
pub(crate) use self::ssh::{SOCKET_NAME as SSH_AGENT_SOCKET, SshAgent};
use crate::error::{Error, Result};
use crate::spec::Spec;

/// How every placeholder begins.
pub(crate) const PLACEHOLDER_START: &str = "usrun-placeholder-";
/// Where the guest finds the host's certificate authorities and the run's.
const BUNDLE_PATH: &str = "/run/usrun-ca-bundle.pem";
/// Settings for wget, which with GnuTLS heeds none of the variables.
const WGETRC_PATH: &str = "/run/usrun-wgetrc";

/// The variables that lead TLS clients to the bundle. The first serves OpenSSL, Go and rustls.
const BUNDLE_VARIABLES: [&str; 9] = [
    "SSL_CERT_FILE",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
];

/// A shorter value may turn up in other text by chance, so it is not searched for there.
const MIN_SEARCHED_LENGTH: usize = 12;

struct Secret {
    binding: Binding,
    placeholder: String,
    value: String,
    /// It is added to git's requests, and takes the place of no placeholder.
    is_for_git: bool,
    git_user: Option<String>,
    /// For the one warning that its placeholder was in another header.
    is_misplaced: Once,
}

/// What a guest holds in place of the variable `name`. It is the same in every run, so that a
/// resumed overlay's copies still work.
pub(crate) fn placeholder(name: &str) -> String {
    format!("{PLACEHOLDER_START}{name}-only")
}

impl Secret {
    fn from_env(binding: &Binding, is_for_git: bool) -> Result<Secret> {
        let name = &binding.variable;
        let value = binding.fetched.as_ref().map(|fetched| fetched.0.clone());
        let value = value.or_else(|| std::env::var(name).ok()).unwrap_or_default();
        let value = value.trim();
        let problem = if value.is_empty() {
            "is not set; export it first"
        } else if value.contains(char::is_control) {
            "holds a line break or a control character, which no HTTP header can"
        } else {
            let login = value.split_once(':').filter(|_| is_for_git);
            return Ok(Secret {
                placeholder: placeholder(name),
                binding: binding.clone(),
                value: login.map_or(value, |(_, token)| token).to_owned(),
                is_for_git,
                git_user: login.map(|(user, _)| user.to_owned()),
                is_misplaced: Once::new(),
            });
        };
        Err(Error::BadOption(format!("the secret {name} {problem}")))
    }
}

/// The secrets and request rules of one sandbox.
pub(crate) struct Vault {
    secrets: Vec<Secret>,
    rules: Vec<HttpRule>,
    authority: Authority,
}

impl Vault {
    /// Takes the values from this process's environment. With nothing to do, there is no vault.
    pub(crate) fn open(spec: &Spec) -> Result<Option<Arc<Vault>>> {
        let for_git = spec.git_credentials().map(|binding| Secret::from_env(binding, true));
        let others = spec.secrets().map(|binding| Secret::from_env(binding, false));
        let secrets: Vec<Secret> = for_git.chain(others).collect::<Result<_>>()?;
        let rules: Vec<HttpRule> = spec.http_rules().cloned().collect();
        if secrets.is_empty() && rules.is_empty() {
            return Ok(None);
        }
        Ok(Some(Arc::new(Vault { secrets, rules, authority: Authority::new()? })))
    }

    /// The hosts that it names, which a guest may therefore reach.
    pub(crate) fn sites(&self) -> impl Iterator<Item = &Site> {
        let of_secrets = self.secrets.iter().map(|secret| &secret.binding.site);
        of_secrets.chain(self.rules.iter().map(|rule| &rule.site))
    }

    /// The files that make a guest trust the run's authority, each with its content.
    pub(crate) fn trust_files(&self) -> Vec<(String, String)> {
        vec![
            (BUNDLE_PATH.to_owned(), self.authority.bundle()),
            (WGETRC_PATH.to_owned(), format!("ca_certificate = {BUNDLE_PATH}\n")),
        ]
    }

    /// Puts the placeholders into a guest's environment, also where other variables repeat a value.
    pub(crate) fn disguise(&self, variables: &mut BTreeMap<OsString, OsString>) {
        variables.values_mut().for_each(|value| self.conceal(value));
        for Secret { binding, placeholder, is_for_git, .. } in &self.secrets {
            let name = OsString::from(&binding.variable);
            if *is_for_git {
                variables.remove(&name)
            } else {
                variables.insert(name, placeholder.into())
            };
        }
        variables.extend(BUNDLE_VARIABLES.map(|name| (name.into(), BUNDLE_PATH.into())));
        variables.insert("SYSTEM_WGETRC".into(), WGETRC_PATH.into());
    }

    /// Replaces the values in a text for the guest, as where the user's shell has expanded `$KEY`.
    pub(crate) fn conceal(&self, text: &mut OsString) {
        for Secret { placeholder, value, .. } in &self.secrets {
            let starts: Vec<usize> = memchr::memmem::find_iter(text.as_bytes(), value).collect();
            for start in starts.into_iter().rev().filter(|_| value.len() >= MIN_SEARCHED_LENGTH) {
                let (before, after) = text.as_bytes().split_at(start);
                let parts = [before, placeholder.as_bytes(), &after[value.len()..]];
                *text = OsString::from_vec(parts.concat());
            }
        }
    }

    /// The site that a connection belongs to. Rules cover all of their host's ports.
    fn site_at(&self, host: &str, port: u16) -> Option<&Site> {
        let ruled = self.rules.iter().map(|rule| &rule.site).find(|site| site.has_host(host));
        ruled.or_else(|| self.sites().find(|site| site.is_at(host, port)))
    }
}

impl fmt::Debug for Vault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries(self.sites()).finish()
    }
}

impl Interceptor for Vault {
    fn wants(&self, host: &str, port: u16) -> bool {
        self.site_at(host, port).is_some()
    }

    fn serve(self: Arc<Self>, flow: Flow) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(relay::serve(self, flow))
    }
}
