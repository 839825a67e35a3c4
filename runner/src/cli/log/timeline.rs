//! Puts records into words, a line each. All text that comes out of here is inert.

use std::collections::HashMap;
use std::path::Path;

use anstyle::Style;
use usrun::Result;
use usrun::record::{Event, Record, Topic};
use usrun::text::{Bytes, authority, display, shell_quote, size};

use crate::cli::output::{BOLD, CYAN, DIM, GREEN, Output, PLAIN, RED, YELLOW, pad};

const NAME_WIDTH: usize = 12;

pub(super) struct Timeline<'a> {
    project: &'a Path,
    start_us: u64,
    /// The name of the program that each process is running.
    names: HashMap<i32, String>,
}

impl<'a> Timeline<'a> {
    pub(super) fn new(project: &'a Path, start_us: u64) -> Timeline<'a> {
        Timeline { project, start_us, names: HashMap::new() }
    }

    /// Tracks each process's name. Call it for every record, even one that is not written.
    pub(super) fn follow(&mut self, record: &Record) {
        let name = match &record.event {
            Event::Fork { parent, .. } => self.name_of(*parent).to_owned(),
            // Not the first argument, which a process may choose freely.
            Event::Exec { program, .. } => {
                display(Path::new(&program.0).file_name().unwrap_or_default())
            }
            _ => return,
        };
        self.names.extend(record.pid.map(|pid| (pid, name)));
    }

    pub(super) fn name_of(&self, pid: Option<i32>) -> &str {
        pid.and_then(|pid| self.names.get(&pid)).map_or("", String::as_str)
    }

    /// Whether the record is of a kind so common that it is shown only with `--all`.
    pub(super) fn is_routine(&self, record: &Record) -> bool {
        match &record.event {
            Event::Fork { .. } | Event::Exit { code: Some(0), .. } => true,
            Event::RefuseSyscall { .. } | Event::Unknown => true,
            Event::Read { path, .. } => !Path::new(&path.0).starts_with(self.project),
            Event::Lookup { .. } => record.repeats.is_some(),
            _ => false,
        }
    }

    /// Seconds since the run's start.
    pub(super) fn time(&self, time_us: u64) -> String {
        let millis = time_us.saturating_sub(self.start_us) / 1000;
        format!("{}.{:03}", millis / 1000, millis % 1000)
    }

    pub(super) fn write(&self, output: &mut Output, record: &Record) -> Result<()> {
        let pid = record.pid.map_or(String::new(), |pid| pid.to_string());
        let name = pad(&shortened(self.name_of(record.pid).to_owned(), NAME_WIDTH), NAME_WIDTH + 1);
        let lead = format!("{:>8} {pid:>7} {name} ", self.time(record.time_us));
        let (verb, mut text) = self.words(&record.event);
        if let Some(repeats) = record.repeats {
            text =
                format!("{text}, {repeats} more {}", if repeats == 1 { "time" } else { "times" });
        }
        let gap = " ".repeat(if text.is_empty() { 0 } else { 8 - verb.len() });
        output.line(&[(DIM, &lead), (style(&record.event), verb), (PLAIN, &gap), (PLAIN, &text)])
    }

    /// Relative to the project, if it lies there.
    pub(super) fn path(&self, path: &Bytes) -> String {
        let inside = Path::new(&path.0).strip_prefix(self.project).ok();
        inside.filter(|rest| !rest.as_os_str().is_empty()).map_or_else(|| display(&path.0), display)
    }

    /// A verb of at most seven letters, and the rest.
    pub(super) fn words(&self, event: &Event) -> (&'static str, String) {
        let place = |host: &str, port| display(authority(host, port));
        let traffic = |sent, received| format!("{} sent, {} received", size(sent), size(received));
        match event {
            Event::Start(start) => {
                let overlay = display(&start.overlay);
                let project = display(&start.project.0);
                ("start", format!("overlay {overlay} of {project}"))
            }
            Event::Fork { parent: Some(parent), .. } => ("fork", format!("from {parent}")),
            Event::Fork { parent: None, .. } => ("fork", "from usrun".to_owned()),
            Event::Exec { args, args_cut, .. } => {
                ("run", command_line(args) + if *args_cut { " [cut short]" } else { "" })
            }
            Event::Exit { code, signal, .. } => ("exit", ending(*code, *signal)),
            Event::Read { path, .. } => ("read", self.path(path)),
            Event::Write { path, .. } => ("write", self.path(path)),
            Event::Make { path, .. } => ("make", self.path(path)),
            Event::Remove { path, .. } => ("remove", self.path(path)),
            Event::Adjust { path, .. } => ("adjust", self.path(path)),
            Event::Rename { from, to, .. } => {
                ("rename", format!("{} -> {}", self.path(from), self.path(to)))
            }
            Event::Lookup { name, .. } => ("lookup", display(name)),
            Event::Connect { transport, host, port, error, .. } => {
                let failed = error.as_ref().map(|error| format!(" failed: {}", display(error)));
                let place = place(host, *port);
                let transport = display(transport);
                ("connect", format!("{place} ({transport}){}", failed.unwrap_or_default()))
            }
            Event::Close { host, port, sent, received, .. } => {
                ("close", format!("{}, {}", place(host, *port), traffic(*sent, *received)))
            }
            Event::Inbound { port, sent, received, .. } => {
                ("serve", format!("a visitor to port {port}, {}", traffic(*sent, *received)))
            }
            Event::HostSocket { path, .. } => ("connect", display(&path.0)),
            Event::Ask { host, port, answer, .. } => {
                ("ask", format!("{}: {}", place(host, Some(*port)), display(answer)))
            }
            Event::Allow { rule, .. } => ("allow", display(rule)),
            Event::SshAgent { action, key, host, .. } => {
                let parts = [Some(action), host.as_ref(), key.as_ref()].into_iter().flatten();
                ("ssh-agent", parts.map(display).collect::<Vec<_>>().join(" "))
            }
            Event::RefuseSshAgent { request, .. } => {
                ("refuse", format!("by the ssh agent, {}", display(request)))
            }
            Event::RefuseFile(refusal) => ("refuse", refusal.to_string()),
            Event::RefuseNet(refusal) => ("refuse", display(&refusal.message)),
            Event::RefuseSyscall { name, rule, .. } => {
                ("refuse", format!("the syscall {} ({})", display(name), display(rule)))
            }
            Event::Limit { limit, .. } => ("limit", format!("--{} was reached", display(limit))),
            Event::Omitted { topic, count } => {
                ("omit", format!("{count} more of {}: its share of the log is full", topic.name()))
            }
            Event::End => ("end", String::new()),
            _ => ("unknown", "an event that only a newer usrun knows".to_owned()),
        }
    }
}

fn style(event: &Event) -> Style {
    match event.topic() {
        Some(Topic::Programs) => BOLD,
        Some(Topic::Reads) => PLAIN,
        Some(Topic::Changes) => GREEN,
        Some(Topic::Network) => CYAN,
        Some(Topic::Refusals) => RED,
        _ => YELLOW,
    }
}

pub(super) fn clock(time_us: u64) -> String {
    let time = std::time::UNIX_EPOCH.checked_add(std::time::Duration::from_micros(time_us));
    time.map(usrun::text::clock_time).unwrap_or_default()
}

pub(super) fn ending(code: Option<i32>, signal: Option<i32>) -> String {
    let Some(signal) = signal else { return format!("status {}", code.unwrap_or_default()) };
    let name = nix::sys::signal::Signal::try_from(signal);
    name.map_or_else(|_| format!("signal {signal}"), |name| name.to_string())
}

pub(super) fn command_line(args: &[Bytes]) -> String {
    args.iter().map(|arg| shell_quote(&arg.0)).collect::<Vec<_>>().join(" ")
}

pub(super) fn shortened(mut text: String, characters: usize) -> String {
    if let Some((end, _)) = text.char_indices().nth(characters) {
        text.replace_range(end.., "…");
    }
    text
}
