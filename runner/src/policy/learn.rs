//! Turns a run's log into the least policy that would have let it through. No I/O.
//!
//! The guest chose every name in the log, so each rule names one host or one path, and what the
//! user withheld on purpose is only mentioned.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use gateway::{Rule, authority, is_public};

use crate::audit::record::{
    Event, FileRefusal, FileRule, NetRefusal, NetRule, Record, Routes, Start,
};
use crate::secrets::{Binding, HttpRule};
use crate::spec::{Key, Pattern, Setting, Spec};
use crate::text::display;

/// A policy file, with the reason for each rule as its comment.
pub(super) fn learn(start: &Start, records: &[Record], home: Option<&Path>) -> String {
    let mut needs = Needs::default();
    records.iter().for_each(|record| needs.note(start, &record.event));
    let mut spec = Spec::default();
    let portable = |path: &Path| match (path.strip_prefix(&start.project.0), home) {
        (Ok(rest), _) => Path::new(".").join(rest),
        (_, Some(home)) => {
            path.strip_prefix(home).map_or(path.into(), |rest| Path::new("~").join(rest))
        }
        _ => path.to_owned(),
    };
    if let Some(image) = &start.rootfs {
        spec.add(Setting::Rootfs(portable(image.0.as_ref())), "the run's image");
    }
    for (path, reason) in needs.narrowest_paths() {
        spec.add(Setting::Show(portable(path)), reason);
    }
    for pattern in &needs.hidden {
        spec.add(
            Setting::Hide(Pattern::new(portable(pattern))),
            "hidden in the run, and asked for",
        );
    }
    needs.add_hosts(&mut spec);
    needs.add_routes(&start.routes, &mut spec);
    for path in &needs.sockets {
        spec.add(Setting::AllowSocket(portable(path)), "connected to");
    }
    if !records.iter().any(|record| record.event == Event::End) {
        needs.remarks.insert("The log has no end, so rules may be missing.".to_owned());
    }
    let remarks: String = needs.remarks.iter().map(|remark| format!("# {remark}\n")).collect();
    format!(
        "# Learned from a run of overlay {}. The command chose these names: read them before use.\n\
         {remarks}{}",
        display(&start.overlay),
        spec.to_toml()
    )
}

#[derive(Default)]
struct Needs<'a> {
    paths: BTreeMap<PathBuf, &'static str>,
    hidden: BTreeSet<PathBuf>,
    sockets: BTreeSet<PathBuf>,
    /// Hosts, each with its ports. It has none if it was only looked up.
    hosts: BTreeMap<String, BTreeMap<u16, &'static str>>,
    requests: BTreeSet<String>,
    /// Every argument of every program, where the port for a refused name may stand.
    arguments: BTreeSet<&'a str>,
    remarks: BTreeSet<String>,
}

impl<'a> Needs<'a> {
    fn note(&mut self, start: &Start, event: &'a Event) {
        match event {
            Event::RefuseFile(refusal) => return self.note_file(refusal),
            Event::RefuseNet(refusal) => self.note_refused_host(refusal),
            Event::Connect { host, port, address, .. } => {
                self.need_host(host, *port, "connected to");
                let is_added = start.routes.add_host.iter().any(|entry| names(entry, host));
                let needs_rule = |&address: &_| !is_public(address) && !is_added;
                if let Some(address) = address.filter(needs_rule) {
                    self.need_host(&address.to_string(), *port, "connected to");
                }
            }
            Event::HostSocket { path } => _ = self.sockets.insert(path.0.clone().into()),
            Event::Exec { args, .. } => {
                self.arguments.extend(args.iter().filter_map(|argument| argument.0.to_str()));
            }
            Event::Omitted { topic, .. } => {
                let topic = topic.name();
                self.remarks.insert(format!("The log lacks some {topic}; so may these rules."));
            }
            _ => {}
        }
        for shown in start.show.iter().map(|path| Path::new(&path.0)) {
            if event.paths().iter().any(|path| path.starts_with(shown)) {
                self.paths.insert(shown.to_owned(), "shown, and used");
            }
        }
    }

    fn note_file(&mut self, refusal: &FileRefusal) {
        let reason = match refusal.rule {
            FileRule::NotShown if refusal.folder => "refused; this shows the whole folder",
            FileRule::NotShown => "refused",
            FileRule::EnvFile => "refused; a .env file often holds secrets",
            FileRule::Hide => {
                let pattern = refusal.pattern.as_ref().unwrap_or(&refusal.path);
                return self.hidden.extend([pattern.0.clone().into()]);
            }
            FileRule::Credential | FileRule::Usrun => {
                return self.remarks.extend([format!("Left refused: {refusal}")]);
            }
        };
        self.paths.insert(refusal.path.0.clone().into(), reason);
    }

    fn note_refused_host(&mut self, refusal: &NetRefusal) {
        let NetRefusal { host, port, rule, detail, message } = refusal;
        match (rule, detail) {
            (NetRule::NotAllowed, _) => self.need_host(host, *port, "refused"),
            (NetRule::PrivateAddress, Some(address)) => {
                self.need_host(host, *port, "refused");
                self.need_host(address, *port, "refused; a name leads to this private address");
            }
            (NetRule::Request, Some(request)) if !request.contains('*') => {
                let site = format!(" {}", authority(host, *port));
                self.requests.insert(request.replacen(' ', &site, 1));
            }
            _ => self.remarks.extend([format!("Left refused: {}", display(message))]),
        }
    }

    fn need_host(&mut self, host: &str, port: Option<u16>, reason: &'static str) {
        let host = if host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback()) {
            "localhost"
        } else {
            host
        };
        let rule = authority(host, Some(port.unwrap_or(1))).parse::<Rule>();
        if rule.ok().and_then(|rule| rule.one_host()).is_some_and(|(plain, _)| plain == host) {
            self.hosts.entry(host.to_owned()).or_default().extend(port.map(|port| (port, reason)));
        } else {
            self.remarks.insert(format!("Left refused: {}, which is no host", display(host)));
        }
    }

    /// The needed paths, less each folder that has a needed path below it.
    fn narrowest_paths(&self) -> impl Iterator<Item = (&Path, &'static str)> {
        let next = self.paths.keys().skip(1).map(Some).chain([None]);
        let pairs = self.paths.iter().zip(next);
        pairs
            .filter(|((path, _), next)| !next.is_some_and(|next| next.starts_with(path)))
            .map(|((path, reason), _)| (path.as_path(), *reason))
    }

    fn add_hosts(&self, spec: &mut Spec) {
        for (host, ports) in &self.hosts {
            let mut ports = ports.clone();
            if ports.is_empty() {
                let named = self.arguments.iter().flat_map(|argument| ports_named(argument, host));
                ports.extend(named.map(|port| (port, "refused; a command line names the port")));
            }
            if ports.is_empty() {
                add_logged(
                    spec,
                    Key::AllowNet,
                    host,
                    "refused before it named a port; learn again",
                );
            }
            for (port, reason) in ports {
                add_logged(spec, Key::AllowNet, &authority(host, Some(port)), reason);
            }
        }
    }

    /// Keeps the run's own settings for the hosts that it needs.
    fn add_routes(&self, routes: &Routes, spec: &mut Spec) {
        const KEPT: &str = "as in the run";
        let hosts = || self.hosts.keys();
        for entry in routes.add_host.iter().filter(|entry| hosts().any(|host| names(entry, host))) {
            add_logged(spec, Key::AddHost, entry, KEPT);
        }
        for server in routes.dns.iter().filter(|_| !self.hosts.is_empty()) {
            add_logged(spec, Key::Dns, server, KEPT);
        }
        for binding in routes.secrets.iter().filter_map(|text| text.parse::<Binding>().ok()) {
            if hosts().any(|host| binding.site.has_host(host)) {
                spec.add(Setting::Secrets(binding), KEPT);
            }
        }
        let kept = routes.allow_http.iter().map(|rule| (rule, KEPT));
        for (text, reason) in kept.chain(self.requests.iter().map(|rule| (rule, "refused"))) {
            if let Ok(rule) = text.parse::<HttpRule>()
                && hosts().any(|host| rule.site.has_host(host))
            {
                spec.add(Setting::AllowHttp(rule), reason);
            }
        }
    }
}

/// Adds a value as the log spells it. One that is not valid can have had no effect in the run.
fn add_logged(spec: &mut Spec, key: Key, text: &str, reason: &str) {
    if let Ok(setting) = key.parse(text) {
        spec.add(setting, reason);
    }
}

/// Whether `entry`, a `NAME:ADDRESS`, is for `host`.
fn names(entry: &str, host: &str) -> bool {
    entry.parse::<gateway::HostEntry>().is_ok_and(|entry| entry.name() == host)
}

/// The ports that `text` gives for `host`, after a colon or by a URL's scheme.
fn ports_named(text: &str, host: &str) -> Vec<u16> {
    let text = text.to_ascii_lowercase();
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    let port_at = |(at, _): (usize, &str)| {
        let before = &text[..at];
        let after = &text[at + host.len()..];
        let digits = after.strip_prefix(':').and_then(|rest| rest.split(|c| !is_in_name(c)).next());
        match digits.and_then(|digits| digits.parse().ok()) {
            _ if before.ends_with(is_in_name) || after.starts_with(is_in_name) => None,
            Some(port @ 1..) => Some(port),
            _ if before.ends_with("https://") || before.ends_with("wss://") => Some(443),
            _ if before.ends_with("http://") || before.ends_with("ws://") => Some(80),
            _ => None,
        }
    };
    text.match_indices(host).filter_map(port_at).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_taken_only_from_the_host_itself() {
        assert_eq!(ports_named("curl HTTPS://a.test/x http://a.test:81", "a.test"), [443, 81]);
        assert_eq!(ports_named("ba.test:1 a.test.b:2 a.test:3x a.test", "a.test"), [0; 0]);
    }

    #[test]
    fn a_guests_name_never_becomes_a_pattern() {
        let mut needs = Needs::default();
        for name in ["*", "*.test", "192.0.2.0/24", "http://a.test", "a.test\n]"] {
            needs.need_host(name, None, "");
        }
        assert_eq!((needs.hosts.len(), needs.remarks.len()), (0, 5));
    }

    #[test]
    fn a_private_address_behind_a_name_gets_its_own_rule() {
        let log = r#"{"time_us":1,"event":"start","version":1,"overlay":"o","project":"/p","command":[],"show":["/used","/unused"],"add_host":[],"dns":null,"secrets":["A@db.test","B@b.test"],"allow_http":["GET db.test:81/a"]}
            {"time_us":2,"event":"connect","id":1,"transport":"tcp","host":"db.test","port":81,"address":"10.0.0.7","error":null}
            {"time_us":3,"event":"refuse_net","host":"db.test","port":81,"rule":"request","detail":"PUT /b","message":""}
            {"time_us":4,"event":"read","path":"/used/file"}"#;
        let records: Vec<Record> = log.lines().map(|l| serde_json::from_str(l).unwrap()).collect();
        let Event::Start(start) = &records[0].event else { panic!() };
        let policy = super::super::file::parse(learn(start, &records, None).as_bytes(), "", false);
        let values: Vec<_> = policy.unwrap().spec.settings().map(Setting::text).collect();
        assert_eq!(
            values,
            [
                "/used",
                "10.0.0.7:81",
                "db.test:81",
                "GET db.test:81/a",
                "PUT db.test:81/b",
                "A@db.test"
            ]
        );
    }
}
