//! Gathers a log's records by what they are about: processes, files, hosts and refusals. All its
//! text is inert, and none is HTML yet.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use usrun::record::{Event, Record, Topic};
use usrun::text::{authority, display};

use super::timeline::{Timeline, ending};

#[derive(Default)]
pub(super) struct Process {
    pub(super) pid: i32,
    pub(super) time: String,
    /// What it executed, in turn.
    pub(super) commands: Vec<String>,
    /// How it ended, and whether well.
    pub(super) ending: Option<(String, bool)>,
    /// Indices into [`Summary::processes`], all greater than its own.
    pub(super) children: Vec<usize>,
}

/// What was done with a file, and by which programs.
#[derive(Default)]
pub(super) struct Uses {
    pub(super) verbs: Vec<&'static str>,
    pub(super) programs: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct Destination {
    pub(super) connections: u64,
    pub(super) sent: u64,
    pub(super) received: u64,
    pub(super) remarks: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct Refusal {
    pub(super) count: u64,
    pub(super) programs: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct Summary {
    pub(super) processes: Vec<Process>,
    pub(super) roots: Vec<usize>,
    pub(super) changed: BTreeMap<String, Uses>,
    pub(super) read: BTreeMap<String, Uses>,
    pub(super) destinations: BTreeMap<String, Destination>,
    pub(super) lookups: BTreeSet<String>,
    /// By kind and text.
    pub(super) refusals: BTreeMap<(&'static str, String), Refusal>,
    pub(super) warnings: Vec<String>,
    pub(super) duration: Option<String>,
    /// The process that holds each id at this point of the log.
    living: HashMap<i32, usize>,
}

impl Summary {
    pub(super) fn of(mut timeline: Timeline, records: &[Record]) -> Summary {
        let mut summary = Summary::default();
        let mut omitted = BTreeMap::<Topic, u64>::new();
        for record in records {
            timeline.follow(record);
            match (&record.event, record.event.topic()) {
                (_, Some(Topic::Programs)) => summary.add_to_tree(&timeline, record),
                (_, Some(Topic::Reads | Topic::Changes)) => summary.add_use(&timeline, record),
                (event, Some(Topic::Network)) => summary.add_traffic(event),
                (_, Some(Topic::Refusals)) => summary.add_refusal(&timeline, record),
                (Event::Omitted { topic, count }, _) => {
                    let sum = omitted.entry(*topic).or_default();
                    *sum = sum.saturating_add(*count);
                }
                (Event::Limit { .. }, _) => summary.warnings.push(timeline.words(&record.event).1),
                (Event::End, _) => summary.duration = Some(timeline.time(record.time_us)),
                _ => {}
            }
        }
        for (topic, count) in omitted {
            summary.warnings.push(timeline.words(&Event::Omitted { topic, count }).1);
        }
        if summary.duration.is_none() {
            summary.warnings.push("The log has no end: the run goes on, or was killed.".to_owned());
        }
        summary
    }

    fn add_to_tree(&mut self, timeline: &Timeline, record: &Record) {
        let Some(pid) = record.pid else { return };
        let parent =
            if let Event::Fork { parent, .. } = record.event { Some(parent) } else { None };
        if parent.is_some() || !self.living.contains_key(&pid) {
            let index = self.processes.len();
            match parent.flatten().and_then(|parent| self.living.get(&parent)) {
                Some(&parent) => self.processes[parent].children.push(index),
                None => self.roots.push(index),
            }
            let time = timeline.time(record.time_us);
            self.processes.push(Process { pid, time, ..Process::default() });
            self.living.insert(pid, index);
        }
        let process = &mut self.processes[self.living[&pid]];
        match record.event {
            Event::Exec { .. } => process.commands.push(timeline.words(&record.event).1),
            Event::Exit { code, signal, .. } => {
                process.ending = Some((ending(code, signal), code == Some(0)));
            }
            _ => {}
        }
    }

    fn add_use(&mut self, timeline: &Timeline, record: &Record) {
        let uses = match &record.event {
            Event::Rename { from, to, .. } => {
                vec![("rename away", timeline.path(from)), ("rename to", timeline.path(to))]
            }
            event => vec![timeline.words(event)],
        };
        let is_read = matches!(record.event, Event::Read { .. });
        let files = if is_read { &mut self.read } else { &mut self.changed };
        for (verb, path) in uses {
            let uses = files.entry(path).or_default();
            if !uses.verbs.contains(&verb) {
                uses.verbs.push(verb);
            }
            uses.programs.extend(who(timeline, record));
        }
    }

    fn add_traffic(&mut self, event: &Event) {
        let (place, connections, [sent, received], remark) = match event {
            Event::Lookup { name, .. } => return self.lookups.extend([display(name)]),
            Event::Connect { host, port, error, .. } => {
                (authority(host, *port), error.is_none().into(), [0; 2], error.clone())
            }
            Event::Close { host, port, sent, received, .. } => {
                (authority(host, *port), 0, [*sent, *received], None)
            }
            Event::Inbound { port, sent, received, .. } => {
                (format!("visitors to port {port}"), 1, [*sent, *received], None)
            }
            Event::HostSocket { path, .. } => {
                (display(&path.0), 1, [0; 2], Some("bytes are not counted".to_owned()))
            }
            Event::SshAgent { action, host, .. } => {
                let remark = format!("{action} {}", host.as_deref().unwrap_or_default());
                ("your ssh agent".to_owned(), 1, [0; 2], Some(remark))
            }
            Event::Ask { host, port, answer, .. } => {
                (authority(host, Some(*port)), 0, [0; 2], Some(format!("asked: {answer}")))
            }
            _ => return,
        };
        let destination = self.destinations.entry(display(place)).or_default();
        destination.connections += connections;
        destination.sent = destination.sent.saturating_add(sent);
        destination.received = destination.received.saturating_add(received);
        destination.remarks.extend(remark.map(display));
    }

    fn add_refusal(&mut self, timeline: &Timeline, record: &Record) {
        let kind = match record.event {
            Event::RefuseFile(_) => "file",
            Event::RefuseNet(_) | Event::RefuseSshAgent { .. } => "network",
            _ => "syscall",
        };
        let refusal = self.refusals.entry((kind, timeline.words(&record.event).1)).or_default();
        refusal.count = refusal.count.saturating_add(record.count());
        refusal.programs.extend(who(timeline, record));
    }
}

fn who(timeline: &Timeline, record: &Record) -> Option<String> {
    record.pid.map(|pid| format!("{} ({pid})", timeline.name_of(Some(pid))))
}
