//! The values of `--secret` and `--allow-http`, and the decisions on them. No I/O.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use gateway::{Rule, authority};
use percent_encoding::percent_decode_str;

use crate::spec::NetRule;

const METHODS: [&str; 8] = ["*", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT"];

/// One server: `HOST`, `HOST:PORT`, or either after `http://` for one that speaks no TLS.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Site {
    pub(crate) host: String,
    /// Without one: every port that is allowed.
    port: Option<u16>,
    pub(super) is_plain: bool,
    net_rule: NetRule,
}

impl Site {
    /// The server of an `http` or `https` URL.
    pub(crate) fn of_url(url: &str) -> Option<Site> {
        let (scheme, _) = url.trim().split_once("://")?;
        let is_web = ["http", "https"].iter().any(|web| scheme.eq_ignore_ascii_case(web));
        url.parse().ok().filter(|_| is_web)
    }

    /// The network rule that lets a guest reach it.
    pub(crate) fn net_rule(&self) -> NetRule {
        self.net_rule.clone()
    }

    /// Whether `host`, a name or address as the gateway or a request spells it, is this one.
    pub(crate) fn has_host(&self, host: &str) -> bool {
        let host = host.trim_matches(['[', ']']).trim_end_matches('.');
        let is_loopback = || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        host.eq_ignore_ascii_case(&self.host) || self.host == "localhost" && is_loopback()
    }

    pub(super) fn is_at(&self, host: &str, port: u16) -> bool {
        self.has_host(host) && self.port.is_none_or(|own| own == port)
    }
}

impl FromStr for Site {
    type Err = String;

    fn from_str(text: &str) -> Result<Site, String> {
        let rule = text.parse::<Rule>().map_err(|error| error.to_string())?;
        let (host, port) = rule.one_host().ok_or("name one host, not a pattern or a block")?;
        let is_plain = text.trim().to_ascii_lowercase().starts_with("http://");
        let net_rule = authority(&host, Some(port.unwrap_or(443))).parse()?;
        Ok(Site { host, port, is_plain, net_rule })
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scheme = if self.is_plain { "http://" } else { "" };
        match self.port {
            None if self.host.contains(':') => write!(f, "{scheme}[{}]", self.host),
            port => write!(f, "{scheme}{}", authority(&self.host, port)),
        }
    }
}

/// `NAME@HOST`: a variable whose value only that host receives. Each `#HEADER` or `?PARAMETER` after
/// it names a place for the value, in place of the usual headers.
#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    pub(crate) variable: String,
    pub(crate) site: Site,
    pub(super) slots: Vec<Slot>,
    /// The value, if a profile has fetched it since the variable is unset.
    pub(crate) fetched: Option<Fetched>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Slot {
    Header(String),
    Query(String),
}

#[derive(Clone, PartialEq)]
pub(crate) struct Fetched(pub(crate) String);

impl fmt::Debug for Fetched {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("..")
    }
}

impl Binding {
    /// The variable's name.
    pub fn variable(&self) -> &str {
        &self.variable
    }

    pub(super) fn takes_query(&self, parameter: &str) -> bool {
        let is_named = |slot: &Slot| matches!(slot, Slot::Query(name) if name == parameter);
        // Google's clients put the key there.
        self.slots.iter().any(is_named)
            || self.slots.is_empty()
                && parameter == "key"
                && self.site.host.ends_with(".googleapis.com")
    }
}

/// Takes the slots off the end of `text`.
fn split_slots(mut text: &str) -> (&str, Vec<Slot>) {
    let mut slots = Vec::new();
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    while let Some(at) = text.rfind(['#', '?']).filter(|&at| is_name(&text[at + 1..])) {
        slots.insert(
            0,
            match text[at..].split_at(1) {
                ("#", header) => Slot::Header(header.to_ascii_lowercase()),
                (_, parameter) => Slot::Query(parameter.to_owned()),
            },
        );
        text = &text[..at];
    }
    (text, slots)
}

impl FromStr for Binding {
    type Err = String;

    /// The error never repeats the text, which may be the value given by mistake.
    fn from_str(text: &str) -> Result<Binding, String> {
        let is_name = |name: &str| {
            name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        match text.trim().split_once('@') {
            Some((variable, site)) if is_name(variable) => {
                let (site, slots) = split_slots(site);
                Ok(Binding {
                    variable: variable.to_owned(),
                    site: site.parse()?,
                    slots,
                    fetched: None,
                })
            }
            _ => Err("write NAME@HOST with the name of a variable, as in API_KEY@api.example.org"
                .to_owned()),
        }
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}@{}", self.variable, self.site)?;
        self.slots.iter().try_for_each(|slot| match slot {
            Slot::Header(name) => write!(f, "#{name}"),
            Slot::Query(name) => write!(f, "?{name}"),
        })
    }
}

/// `METHODS HOST/PATH`: requests that a host may receive. `*` in the path stands for any text.
#[derive(Clone, Debug, PartialEq)]
pub struct HttpRule {
    methods: Vec<String>,
    pub(crate) site: Site,
    path: String,
}

impl HttpRule {
    pub(super) fn allows(&self, method: &str, path: &str) -> bool {
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy();
        self.methods.iter().any(|own| own == "*" || own == method)
            && !is_unclear(path)
            && matches(&decoded(&self.path), &decoded(path))
    }
}

/// Servers differ on such a path, and some would take it out of a rule's folder.
pub(super) fn is_unclear(path: &str) -> bool {
    let path = percent_decode_str(path).decode_utf8_lossy();
    path.contains(['\\', '%', '\0'])
        || path.split(['/', ';']).any(|step| step == "." || step == "..")
}

fn matches(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    let find_all =
        |text| middle.split('*').try_fold(text, |text: &str, part| Some(text.split_once(part)?.1));
    between.and_then(find_all).is_some()
}

impl FromStr for HttpRule {
    type Err = String;

    fn from_str(text: &str) -> Result<HttpRule, String> {
        let Some((methods, target)) = text.trim().rsplit_once(char::is_whitespace) else {
            return Err("write methods, a host and a path, as in 'GET example.org/v1/*'".to_owned());
        };
        let methods = methods.split([',', ' ', '\t']).filter(|method| !method.is_empty());
        let methods: Vec<String> = methods.map(str::to_ascii_uppercase).collect();
        if let Some(unknown) = methods.iter().find(|method| !METHODS.contains(&method.as_str())) {
            return Err(format!("{unknown:?} is not one of {}", METHODS.join(", ")));
        } else if target.contains(['?', '#']) {
            return Err("a rule limits the path, not the query; leave that out".to_owned());
        }
        let start = target.find("://").map_or(0, |scheme| scheme + "://".len());
        let (site, path) = match target[start..].find('/') {
            Some(length) => target.split_at(start + length),
            None => (target, "/*"),
        };
        Ok(HttpRule { methods, site: site.parse()?, path: path.to_owned() })
    }
}

impl fmt::Display for HttpRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}{}", self.methods.join(","), self.site, self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_goes_to_one_host() {
        let clean = |text: &str| text.parse::<Binding>().map(|binding| binding.to_string());
        assert_eq!(clean("KEY@API.Example.test.").unwrap(), "KEY@api.example.test");
        assert_eq!(clean("KEY@https://a.test/v1").unwrap(), "KEY@a.test:443");
        assert_eq!(clean("KEY@http://[::1]:81").unwrap(), "KEY@http://[::1]:81");
        assert_eq!(clean("KEY@a.test#X-Mine?key").unwrap(), "KEY@a.test#x-mine?key");
        for text in ["KEY", "@a.test", "KEY@*.a.test", "KEY@192.0.2.0/24", "KEY=dummy@a.test"] {
            assert!(!clean(text).unwrap_err().contains("dummy"), "{text}");
        }
    }

    #[test]
    fn requests_stay_within_their_rule() {
        let rule: HttpRule = "get, post A.test/v1/*/items*".parse().unwrap();
        assert_eq!(rule.to_string(), "GET,POST a.test/v1/*/items*");
        assert!(rule.allows("GET", "/v1/x/items") && rule.allows("POST", "/v1/a%2Fb/items/3"));
        assert!(!rule.allows("DELETE", "/v1/x/items"));
        for path in [
            "/v1/items",
            "/v2/x/items",
            "/v1/../admin/items",
            "/v1/%2e%2E/admin/items",
            "/v1/%252e%252e/items",
            "/v1/..;/admin/items",
            "/v1/..\\admin/items",
        ] {
            assert!(!rule.allows("GET", path), "{path}");
        }
    }
}
