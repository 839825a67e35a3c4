//! The log as a person reads it: each command, with what it changed, reached and was refused.

use std::collections::HashMap;
use std::path::Path;

use usrun::Result;
use usrun::record::{Event, Record, Topic};
use usrun::text::{command_text, count, display, is_shell_script};

use super::timeline::{Timeline, clock, ending};
use crate::cli::output::{BOLD, DIM, Output, PLAIN, RED};

/// The most lines of changed files under one command.
const MAX_FILES: usize = 12;

/// A process that the run's own has started, or a shell's script, with all that it ran in turn.
#[derive(Default)]
struct Command {
    pid: i32,
    time_us: u64,
    text: Option<String>,
    is_root: bool,
    is_script: bool,
    failure: Option<String>,
    lines: Vec<(&'static str, String)>,
    files: usize,
    /// Changes that get no line: in git's folder, and outside the project.
    folded: [usize; 2],
}

pub(super) struct Commands<'a> {
    project: &'a Path,
    all: Vec<Command>,
    /// The command that each process belongs to.
    owners: HashMap<i32, usize>,
}

impl<'a> Commands<'a> {
    pub(super) fn new(project: &'a Path) -> Commands<'a> {
        // The first takes what no process did.
        Commands { project, all: vec![Command::default()], owners: HashMap::new() }
    }

    fn begin(&mut self, pid: i32, command: Command) {
        self.owners.insert(pid, self.all.len());
        self.all.push(Command { pid, ..command });
    }

    /// Call it for every record. Only one that `is_wanted` adds to what is written.
    pub(super) fn follow(&mut self, timeline: &Timeline, record: &Record, is_wanted: bool) {
        let (time_us, pid) = (record.time_us, record.pid.unwrap_or(0));
        let owner = self.owners.get(&pid).copied().unwrap_or(0);
        match &record.event {
            Event::Fork { parent, .. } => {
                match parent.and_then(|parent| self.owners.get(&parent)) {
                    Some(&above) if !self.all[above].is_root => _ = self.owners.insert(pid, above),
                    above => self.begin(
                        pid,
                        Command { time_us, is_root: above.is_none(), ..Command::default() },
                    ),
                }
            }
            Event::Exec { args, .. } => {
                let (is_script, own) = (is_shell_script(args), &self.all[owner]);
                if own.pid != pid && is_script && !own.is_script {
                    self.begin(pid, Command { time_us, ..Command::default() });
                }
                let command = &mut self.all[self.owners.get(&pid).copied().unwrap_or(0)];
                if command.pid == pid && command.text.is_none() {
                    (command.text, command.is_script) =
                        (Some(display(command_text(args))), is_script);
                }
            }
            &Event::Exit { code, signal, .. } if self.all[owner].pid == pid && code != Some(0) => {
                self.all[owner].failure = Some(ending(code, signal));
            }
            event if is_wanted => self.add(owner, timeline, event),
            _ => {}
        }
    }

    fn add(&mut self, owner: usize, timeline: &Timeline, event: &Event) {
        let command = &mut self.all[owner];
        let is_file = event.topic() == Some(Topic::Changes);
        if is_file {
            let mut paths = event
                .paths()
                .into_iter()
                .filter_map(|it| it.strip_prefix(self.project).ok())
                .peekable();
            if paths.peek().is_none() {
                return command.folded[1] += 1;
            } else if paths.all(|it| it.iter().any(|name| name == ".git")) {
                return command.folded[0] += 1;
            }
            command.files += 1;
        }
        let is_told = match event {
            _ if is_file => command.files <= MAX_FILES,
            Event::RefuseSyscall { .. } | Event::Lookup { .. } | Event::Close { .. } => false,
            Event::Limit { .. } | Event::Omitted { .. } => true,
            _ => matches!(event.topic(), Some(Topic::Network | Topic::Refusals)),
        };
        if let Some((verb, text)) = is_told.then(|| timeline.words(event)) {
            let line = (verb, text);
            // Near repeats are the common ones, and a search of all would take long.
            if !command.lines.iter().rev().take(64).any(|known| *known == line) {
                command.lines.push(line);
            }
        }
    }

    pub(super) fn write(&self, output: &mut Output, since_us: u64) -> Result<()> {
        for command in &self.all {
            let has_news = !command.lines.is_empty() || command.folded != [0; 2];
            if !has_news && (command.text.is_none() || command.time_us < since_us) {
                continue;
            }
            let (time, text) = match &command.text {
                _ if command.pid == 0 => (String::new(), "usrun"),
                text => (clock(command.time_us), text.as_deref().unwrap_or("(a subshell)")),
            };
            let failure = command.failure.as_ref().map(|it| format!("  {it}")).unwrap_or_default();
            output.line(&[(DIM, &format!("{time:8} ")), (BOLD, text), (RED, &failure)])?;
            for (verb, text) in &command.lines {
                let style = if *verb == "refuse" { RED } else { PLAIN };
                output.line(&[(style, &format!("{:11}{verb:7} ", "")), (PLAIN, text)])?;
            }
            let more = [
                (command.files.saturating_sub(MAX_FILES), "more in the project"),
                (command.folded[0], "in .git"),
                (command.folded[1], "outside the project"),
            ];
            let more: Vec<String> = more
                .iter()
                .filter(|it| it.0 > 0)
                .map(|(number, place)| format!("{} {place}", count(*number, "change")))
                .collect();
            if !more.is_empty() {
                output.line(&[(DIM, &format!("{:11}{}", "", more.join(", ")))])?;
            }
        }
        Ok(())
    }
}
