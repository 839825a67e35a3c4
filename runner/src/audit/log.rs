//! Finds and reads audit logs.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Deserialize;

use super::record::{Event, Record, Start, VERSION, microseconds};
use crate::error::{Context, Error, Result};
use crate::lock::Lock;
use crate::state::{State, make_private_folder, names_in};

/// More than the longest command line takes as JSON.
const MAX_LINE: u64 = 64 << 20;

/// The audit log of one run. It outlives the run's overlay, until [`State::collect_garbage`].
#[derive(Clone, Debug)]
pub struct Log {
    path: PathBuf,
}

impl Log {
    /// The log in this file, such as a copy from another machine.
    pub fn at(path: impl Into<PathBuf>) -> Log {
        Log { path: path.into() }
    }

    /// A new, empty log, with the lock that marks it as running.
    pub(super) fn create(state: &State, overlay: &str) -> Result<(Log, Lock)> {
        let folder = state.logs_folder();
        make_private_folder(&folder)?;
        let now = microseconds(SystemTime::now());
        let path = folder.join(format!("{now:016}-{overlay}.jsonl"));
        let lock = Lock::take(&path).at("create the audit log", &path)?;
        Ok((Log { path }, lock))
    }

    /// Its file, of JSON Lines.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The name of the run's overlay, for a log of the state folder.
    pub fn overlay(&self) -> Option<&str> {
        Some(self.path.file_stem()?.to_str()?.split_once('-')?.1)
    }

    /// Whether more lines may come.
    pub fn is_running(&self) -> bool {
        // Opening a pipe a second time could block.
        self.path.is_file() && Lock::is_taken(&self.path)
    }

    /// Starts to read it. A log in a newer format is refused.
    pub fn read(&self) -> Result<LogReader> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let path = self.path.clone();
        let mut file = BufReader::new(File::open(&path).at("read", &path)?);
        let mut line = Vec::new();
        file.by_ref().take(MAX_LINE).read_until(b'\n', &mut line).at("read", &path)?;
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).to_vec();
        match (serde_json::from_slice(&line), serde_json::from_slice(&line)) {
            (Ok(Versioned { version }), _) if version > VERSION => {
                Err(Error::NewerFormat { path, version })
            }
            (_, Ok(Record { event: Event::Start(start), time_us, .. })) => {
                Ok(LogReader { path, file, line, number: 0, start: *start, start_us: time_us })
            }
            _ => {
                let problem = "its first line is not the start of an audit log".to_owned();
                Err(Error::Damaged { path, problem })
            }
        }
    }
}

/// Reads a [`Log`] from its first line on.
#[derive(Debug)]
pub struct LogReader {
    path: PathBuf,
    file: BufReader<File>,
    /// As much of the next line as has been read.
    line: Vec<u8>,
    number: u64,
    pub(crate) start: Start,
    pub(crate) start_us: u64,
}

impl LogReader {
    /// What the first line says of the run.
    pub fn start(&self) -> &Start {
        &self.start
    }

    /// When the run started, in microseconds since 1970.
    pub fn start_us(&self) -> u64 {
        self.start_us
    }

    /// The next line, a JSON object. `None` means that no more has been written so far: to follow
    /// a log, ask again until [`Log::is_running`] has been false before a `None`.
    pub fn next_line(&mut self) -> Result<Option<String>> {
        if !self.line.ends_with(b"\n") {
            let room = MAX_LINE.saturating_sub(self.line.len() as u64);
            if room == 0 {
                return Err(self.damaged("too long"));
            }
            let read = self.file.by_ref().take(room).read_until(b'\n', &mut self.line);
            if read.at("read", &self.path)? == 0 {
                return Ok(None);
            }
            return self.next_line();
        }
        let line = String::from_utf8(std::mem::take(&mut self.line));
        let line = line.map_err(|_| self.damaged("not UTF-8"))?;
        self.number += 1;
        Ok(Some(line.trim_end().to_owned()))
    }

    /// All records that have been written since the last call, in the order of their times.
    pub fn records(&mut self) -> Result<Vec<Record>> {
        let mut records: Vec<Record> = Vec::new();
        while let Some(line) = self.next_line()? {
            match serde_json::from_str(&line) {
                Ok(record) => records.push(record),
                Err(_) if line.is_empty() => {}
                Err(error) => {
                    self.number -= 1;
                    return Err(self.damaged(&crate::text::display(error.to_string())));
                }
            }
        }
        records.sort_by_key(|record| record.time_us);
        Ok(records)
    }

    fn damaged(&self, problem: &str) -> Error {
        let problem = format!("line {}: {problem}", self.number + 1);
        Error::Damaged { path: self.path.clone(), problem }
    }
}

impl State {
    /// The logs of all runs, the newest first.
    pub fn logs(&self) -> Result<Vec<Log>> {
        let folder = self.logs_folder();
        let names = names_in(&folder)?.into_iter().rev().filter(|name| name.ends_with(".jsonl"));
        Ok(names.map(|name| Log::at(folder.join(name))).collect())
    }

    /// Removes the logs that ended before `limit`, except those of overlays that still exist.
    pub fn forget_logs_before(&self, limit: SystemTime) -> Result<usize> {
        let overlays = self.overlays()?;
        let mut removed = 0;
        for log in self.logs()? {
            let Ok(ended) = log.path.metadata().and_then(|file| file.modified()) else { continue };
            let is_needed = overlays.iter().any(|overlay| Some(overlay.name()) == log.overlay());
            if ended <= limit && !is_needed && !log.is_running() {
                match std::fs::remove_file(&log.path) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    result => removed += result.at("remove", &log.path).map(|()| 1)?,
                }
            }
        }
        Ok(removed)
    }

    pub(crate) fn logs_folder(&self) -> PathBuf {
        self.path().join("logs")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("version-1.jsonl");

    fn read(text: &str) -> Result<Vec<Record>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Log::at(file.path()).read()?.records()
    }

    #[test]
    fn version_1_reads_and_is_written_back_the_same() {
        let records = read(VERSION_1).unwrap();
        let lines = records.iter().map(|record| serde_json::to_string(record).unwrap() + "\n");
        assert_eq!(lines.collect::<String>(), VERSION_1);
    }

    #[test]
    fn a_copy_saved_in_another_way_reads_the_same() {
        let saved = format!("\u{feff}{}\r\n", VERSION_1.replace('\n', "\r\n"));
        assert_eq!(read(&saved).unwrap(), read(VERSION_1).unwrap());
    }

    #[test]
    fn a_newer_version_is_refused() {
        let error = read("{\"version\":2,\"all\":\"else differs\"}\n").unwrap_err().to_string();
        assert!(error.contains("newer usrun (format 2)"), "{error}");
    }

    #[test]
    fn a_torn_last_line_is_left_and_a_damaged_one_named() {
        let whole = VERSION_1.lines().count();
        assert_eq!(read(&VERSION_1[..VERSION_1.len() - 5]).unwrap().len(), whole - 1);
        let error = read(&format!("{VERSION_1}nonsense\n")).unwrap_err().to_string();
        assert!(error.contains(&format!("damaged: line {}:", whole + 1)), "{error}");
    }
}
