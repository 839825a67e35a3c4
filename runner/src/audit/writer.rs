//! Writes records out, folding those that repeat and counting those that no longer fit.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use super::record::{Event, Record, Topic};
use crate::error::{Context, Error};
use crate::text::inert_json;

/// The bytes that each of the five topics may take.
const TOPIC_SHARE: usize = 24 << 20;
/// The most distinct lookups and refusals whose repeats are counted at a time.
const MAX_FOLDED: usize = 4096;

#[derive(Default)]
struct Share {
    used: usize,
    omitted: u64,
    /// How many of those have been counted in `omitted` lines.
    reported: u64,
}

pub(super) struct Writer {
    files: Vec<(PathBuf, File)>,
    buffer: Vec<u8>,
    share_size: usize,
    shares: BTreeMap<Topic, Share>,
    /// The events that have been written, each with its latest repeat.
    folded: HashMap<Event, Option<Record>>,
    pub(super) failure: Option<Error>,
}

impl Writer {
    pub(super) fn new(files: Vec<(PathBuf, File)>) -> Writer {
        let (buffer, shares, folded) = Default::default();
        Writer { files, buffer, share_size: TOPIC_SHARE, shares, folded, failure: None }
    }

    pub(super) fn add(&mut self, record: Record) {
        let folds = matches!(record.event, Event::Lookup { .. } | Event::HostSocket { .. })
            || record.event.topic() == Some(Topic::Refusals);
        if !folds {
            return self.append(&record);
        }
        if let Some(latest) = self.folded.get_mut(&record.event) {
            let repeats = latest.as_ref().map_or(0, Record::count).saturating_add(record.count());
            *latest = Some(Record { repeats: Some(repeats), ..record });
            return;
        }
        self.append(&record);
        self.folded.insert(record.event, None);
        if self.folded.len() >= MAX_FOLDED {
            self.append_repeats();
        }
    }

    fn append_repeats(&mut self) {
        let mut repeats: Vec<_> = self.folded.drain().filter_map(|(_, latest)| latest).collect();
        repeats.sort_by_key(|record| record.time_us);
        repeats.iter().for_each(|record| self.append(record));
    }

    fn append(&mut self, record: &Record) {
        let Some(topic) = record.event.topic() else {
            return self.buffer.extend(line(record).bytes());
        };
        let share = self.shares.entry(topic).or_default();
        if share.omitted == 0 {
            let line = line(record);
            share.used += line.len();
            if share.used <= self.share_size {
                return self.buffer.extend(line.bytes());
            }
        }
        share.omitted = share.omitted.saturating_add(record.count().max(1));
        // An `omitted` line is written each time the count doubles, so the log has one even if the
        // run is killed.
        if share.omitted / 2 >= share.reported {
            self.write_omitted(topic);
        }
    }

    fn write_omitted(&mut self, topic: Topic) {
        let share = self.shares.entry(topic).or_default();
        let count = share.omitted - std::mem::replace(&mut share.reported, share.omitted);
        if count > 0 {
            self.append(&Record::now(Event::Omitted { topic, count }));
        }
    }

    /// A file that fails is given up, so that no line follows a torn one.
    pub(super) fn flush(&mut self) {
        self.files.retain_mut(|(path, file)| {
            let written = file.write_all(&self.buffer).at("write the audit log", path);
            written.map_err(|error| self.failure = Some(error)).is_ok()
        });
        self.buffer.clear();
    }

    /// Writes the counts and the last line, and closes the files.
    pub(super) fn finish(&mut self) {
        self.append_repeats();
        let topics: Vec<Topic> = self.shares.keys().copied().collect();
        topics.into_iter().for_each(|topic| self.write_omitted(topic));
        self.append(&Record::now(Event::End));
        self.flush();
        self.files.clear();
    }
}

fn line(record: &Record) -> String {
    // Only a map with odd keys or a failing writer makes serde_json fail.
    inert_json(serde_json::to_string(record).unwrap_or_default()) + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::overlay::Bytes;

    fn written(events: impl IntoIterator<Item = Event>) -> Vec<Record> {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut writer = Writer::new(vec![(file.path().into(), file.reopen().unwrap())]);
        writer.share_size = 1000;
        events.into_iter().for_each(|event| writer.add(Record::now(event)));
        writer.finish();
        let text = std::fs::read_to_string(file.path()).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[test]
    fn repeats_are_folded_into_a_count() {
        let records = written(vec![Event::Lookup { name: "a.test".into() }; 500]);
        let repeats: Vec<_> = records.iter().map(|record| record.repeats).collect();
        assert_eq!(repeats, [None, Some(499), None]);
    }

    #[test]
    fn a_flood_is_counted_and_crowds_nothing_else_out() {
        let reads = (0..5000).map(|n| Event::Read { path: Bytes::new(format!("/{n}")) });
        let write = Event::Write { path: Bytes::new("/late") };
        let records = written(reads.chain([write.clone()]));
        let reads = records.iter().map(|record| match record.event {
            Event::Read { .. } => 1,
            Event::Omitted { topic: Topic::Reads, count } => count,
            _ => 0,
        });
        assert_eq!(reads.sum::<u64>(), 5000);
        assert!(records.len() < 50 && records.iter().any(|record| record.event == write));
    }

    #[test]
    fn a_full_disk_is_reported() {
        let full = File::options().write(true).open("/dev/full").unwrap();
        let mut writer = Writer::new(vec![("/dev/full".into(), full)]);
        writer.finish();
        assert!(writer.failure.unwrap().to_string().contains("No space left"));
    }
}
