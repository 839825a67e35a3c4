//! `usrun log`: what a run did, by command, as a timeline, as JSON or as a page.

mod commands;
mod html;
mod summary;
mod timeline;

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use usrun::record::{Event, Record, Topic, microseconds};
use usrun::text::{self, count, display, inert_json};
use usrun::{Context, Error, Log, Overlay, Result, State};

use self::commands::Commands;
use self::timeline::Timeline;
use super::args::DisplayOptions;
use super::output::{DIM, Output, PLAIN, YELLOW};
use super::selection;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

/// Which run's log is meant.
#[derive(Args)]
pub(super) struct LogChoice {
    /// The run's overlay, even if it is gone (default: this project's newest run)
    name: Option<String>,

    /// Go back this many runs
    #[arg(long, value_name = "N", default_value_t = 0)]
    back: usize,

    /// Read a log from this file, as --audit writes it
    #[arg(long, value_name = "FILE", conflicts_with_all = ["name", "back"])]
    file: Option<PathBuf>,
}

#[derive(Args)]
pub(super) struct LogOptions {
    #[command(flatten)]
    choice: LogChoice,

    /// List the runs that have a log
    #[arg(long, conflicts_with_all = ["file", "back", "only", "pid", "follow", "html", "paths"])]
    list: bool,

    /// Only these topics
    #[arg(long, value_name = "TOPIC", value_delimiter = ',', value_parser = topic_parser())]
    only: Vec<Topic>,

    /// Only this process and its descendants
    #[arg(long)]
    pid: Option<i32>,

    /// Only what came after a checkpoint, or a time ago such as 5m
    #[arg(long, value_name = "POINT", conflicts_with = "list")]
    since: Option<String>,

    /// List every event, a line each
    #[arg(long)]
    all: bool,

    /// Go on until the run ends
    #[arg(long, short)]
    follow: bool,

    /// Print JSON Lines
    #[arg(long)]
    json: bool,

    /// Write one self-contained page, to FILE or else to standard output
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-", conflicts_with_all = ["json", "follow"])]
    html: Option<PathBuf>,

    #[command(flatten)]
    display: DisplayOptions,

    /// Only these files and folders
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

fn topic_parser() -> impl TypedValueParser<Value = Topic> {
    let topics = || Topic::ALL.iter().copied();
    PossibleValuesParser::new(topics().map(Topic::name))
        .try_map(move |name| topics().find(|topic| topic.name() == name).ok_or("no such topic"))
}

impl LogChoice {
    /// The logs of the named overlay, or else of this project, the newest first.
    fn candidates(&self, state: &State) -> Result<impl Iterator<Item = Log>> {
        let name = self.name.clone();
        let project = selection::current_project()?;
        Ok(state.logs()?.into_iter().filter(move |log| match (&name, log.read()) {
            (Some(name), _) => log.overlay() == Some(name),
            (None, Ok(reader)) => reader.start().project.0 == project,
            // A log in a newer format may be this project's. Skipping it would show an older run as
            // the newest.
            (None, Err(error)) => matches!(error, Error::NewerFormat { .. }),
        }))
    }

    pub(super) fn find(&self, state: &State) -> Result<Log> {
        if let Some(file) = &self.file {
            return Ok(Log::at(file));
        }
        self.candidates(state)?.nth(self.back).ok_or_else(|| {
            let of = self.name.as_ref().map_or("this project".to_owned(), display);
            let which = if self.back > 0 { " that far back" } else { "" };
            Error::BadOption(format!(
                "there is no log of a run of {of}{which}; `usrun log --list` shows those there are"
            ))
        })
    }
}

/// The records that the options ask for.
struct Filter<'a> {
    since_us: u64,
    topics: &'a [Topic],
    paths: Vec<PathBuf>,
    /// The chosen process and its descendants so far.
    family: Option<std::collections::HashSet<i32>>,
}

impl Filter<'_> {
    fn passes(&mut self, Record { time_us, pid, event, .. }: &Record) -> bool {
        if let (Some(family), Some(pid), Event::Fork { parent: Some(parent), .. }) =
            (&mut self.family, pid, event)
            && family.contains(parent)
        {
            family.insert(*pid);
        }
        let is_chosen = |topic| self.topics.is_empty() || self.topics.contains(&topic);
        let topic = match event {
            Event::Omitted { topic, .. } => return is_chosen(*topic),
            _ => event.topic(),
        };
        let is_below = |path: &Path| self.paths.iter().any(|folder| path.starts_with(folder));
        topic.is_none_or(|topic| {
            is_chosen(topic)
                && *time_us >= self.since_us
                && (self.paths.is_empty() || event.paths().into_iter().any(is_below))
                && self.family.as_ref().is_none_or(|all| pid.is_some_and(|pid| all.contains(&pid)))
        })
    }
}

pub(super) fn log(state: &State, options: &LogOptions) -> Result<()> {
    if options.list {
        return list(state, options);
    }
    let log = options.choice.find(state)?;
    let mut reader = log.read()?;
    let project = PathBuf::from(&reader.start().project.0);
    // Its name may have been used again since.
    let is_its_own =
        |it: &Overlay| it.project() == project && microseconds(it.created()) <= reader.start_us();
    let overlay = state.overlay(&reader.start().overlay).ok().filter(is_its_own);
    let since_us =
        options.since.as_ref().map_or(Ok(0), |point| time_of(point, overlay.as_ref()))?;
    let mut filter = Filter {
        since_us,
        topics: &options.only,
        paths: selection::absolute(&options.paths, &project)?,
        family: options.pid.map(|pid| [pid].into()),
    };
    if let Some(target) = &options.html {
        let mut records = reader.records()?;
        records.retain(|record| filter.passes(record));
        let changes = overlay.and_then(|it| selection::changes(&it, options.since.as_deref()).ok());
        let entries = changes.as_ref().map(|it| (it, selection::entries(it, &filter.paths, false)));
        let diffs = entries.map(|(changes, entries)| html::diffs(changes, &entries));
        return write_page(target, &html::page(reader.start(), reader.start_us(), &records, diffs));
    }

    let no_pager = options.display.no_pager || options.follow || options.json;
    let mut output = Output::open(DisplayOptions { no_pager, ..options.display }, &project);
    let is_narrowed = !options.only.is_empty() || !options.paths.is_empty();
    let mut timeline = Timeline::new(&project, reader.start_us());
    let is_by_event =
        options.all || options.json || options.follow || is_narrowed || options.pid.is_some();
    let mut commands = (!is_by_event).then(|| Commands::new(&project));
    let mut left_out = 0;
    let mut has_ended = false;
    let is_running = loop {
        let is_running = log.is_running();
        for record in reader.records()? {
            timeline.follow(&record);
            has_ended |= record.event == Event::End;
            let is_wanted = filter.passes(&record);
            if let Some(commands) = &mut commands {
                commands.follow(&timeline, &record, is_wanted);
            } else if !is_wanted {
            } else if options.json {
                let json = serde_json::to_string(&record).to("write JSON")?;
                output.line(&[(PLAIN, &inert_json(json))])?;
            } else if options.all || is_narrowed || !timeline.is_routine(&record) {
                timeline.write(&mut output, &record)?;
            } else {
                left_out += 1;
            }
        }
        if !options.follow || !is_running {
            break is_running;
        }
        output.raw(|out| out.flush())?;
        std::thread::sleep(FOLLOW_INTERVAL);
    };
    commands.map_or(Ok(()), |commands| commands.write(&mut output, since_us))?;
    if left_out > 0 {
        output.note(
            DIM,
            &format!("{} left out; --all shows them", count(left_out, "routine event")),
        )?;
    }
    match (has_ended, is_running) {
        (true, _) => {}
        (false, true) => output.note(DIM, "the run goes on; --follow waits for more")?,
        (false, false) => {
            output.note(YELLOW, "the log has no end: its last moments are missing")?
        }
    }
    output.finish()
}

/// When a checkpoint was taken, or a time ago.
fn time_of(point: &str, overlay: Option<&Overlay>) -> Result<u64> {
    let history = overlay.map(Overlay::history).transpose()?.unwrap_or_default();
    let checkpoint =
        history.iter().rfind(|it| it.id.to_string() == point || it.name.as_deref() == Some(point));
    let ago = text::parse_duration(point).ok().filter(|_| point.parse::<u64>().is_err());
    match (checkpoint, ago) {
        _ if point == "start" => Ok(0),
        (Some(checkpoint), _) => Ok(microseconds(checkpoint.time)),
        (None, Some(ago)) => Ok(SystemTime::now().checked_sub(ago).map_or(0, microseconds)),
        (None, None) => Err(Error::BadOption(format!(
            "there is no checkpoint {}; give one from `usrun history`, or a time ago such as 5m",
            display(point)
        ))),
    }
}

fn write_page(target: &Path, page: &str) -> Result<()> {
    if target != Path::new("-") {
        return std::fs::write(target, page).at("write", target);
    }
    let mut output = Output::short();
    output.raw(|out| out.write_all(page.as_bytes()))?;
    output.finish()
}

fn list(state: &State, options: &LogOptions) -> Result<()> {
    let mut rows = vec![["BACK", "AGE", "OVERLAY", "COMMAND"].map(str::to_owned)];
    let mut json = Vec::new();
    for (back, log) in options.choice.candidates(state)?.enumerate() {
        let reader = log.read()?;
        let age = microseconds(SystemTime::now()).saturating_sub(reader.start_us());
        let age = match log.is_running() {
            true => "running".to_owned(),
            false => text::age(Duration::from_micros(age)),
        };
        let command = timeline::shortened(timeline::command_line(&reader.start().command), 60);
        rows.push([back.to_string(), age, display(&reader.start().overlay), command]);
        json.push(serde_json::json!({
            "file": usrun::text::Bytes::new(log.path()),
            "time_us": reader.start_us(),
            "overlay": reader.start().overlay,
            "command": reader.start().command,
            "running": log.is_running(),
        }));
    }
    let mut output = Output::short();
    if options.json {
        return output.json(&json);
    }
    output.table(&rows)?;
    output.finish()
}
