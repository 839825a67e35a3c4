//! `sandboxes/NAME.json`: what it takes to start a sandbox again, beside its overlay.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use usrun::{Context, Error, Result};

use crate::folders::{make_private_folder, names_in};
use crate::server::tenant_config::SandboxRequest;

/// Version 2 has a pulled image. A record without one is still written as version 1.
const VERSION: u32 = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::server) struct Record {
    pub(super) version: u32,
    pub(in crate::server) created: SystemTime,
    /// As of the last stop.
    pub(super) last_used: SystemTime,
    /// The name of its project's folder.
    pub(super) project: String,
    #[serde(rename = "wishes")]
    pub(in crate::server) request: SandboxRequest,
}

impl Record {
    pub(super) fn new(project: String, request: SandboxRequest) -> Record {
        let now = SystemTime::now();
        let version = if request.pulled.is_some() { VERSION } else { 1 };
        Record { version, created: now, last_used: now, project, request }
    }
}

pub(super) struct Records(PathBuf);

impl Records {
    pub(super) fn open(folder: PathBuf) -> Result<Records> {
        make_private_folder(&folder).map(|()| Records(folder))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.join(format!("{name}.json"))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    /// The records, and whether none was damaged. A damaged one is logged and left as it is.
    pub(super) fn all(&self) -> Result<(BTreeMap<String, Record>, bool)> {
        let mut records = BTreeMap::new();
        let mut is_complete = true;
        for name in names_in(&self.0)?.iter().filter_map(|name| name.strip_suffix(".json")) {
            match self.read(name) {
                Err(error @ Error::Damaged { .. }) => {
                    tracing::warn!("{error}");
                    is_complete = false;
                }
                record => _ = records.insert(name.to_owned(), record?),
            }
        }
        Ok((records, is_complete))
    }

    fn read(&self, name: &str) -> Result<Record> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let path = self.path(name);
        let text = fs::read(&path).at("read", &path)?;
        let damaged = |error: serde_json::Error| Error::Damaged {
            path: path.clone(),
            problem: error.to_string(),
        };
        match serde_json::from_slice(&text).map_err(damaged)? {
            Versioned { version } if version > VERSION => Err(Error::NewerFormat { path, version }),
            _ => serde_json::from_slice(&text).map_err(damaged),
        }
    }

    /// Replaces the file in one step.
    pub(super) fn write(&self, name: &str, record: &Record) -> Result<()> {
        let draft = self.0.join(format!("{name}.new"));
        let path = self.path(name);
        fs::write(&draft, serde_json::to_vec(record).at("write", &path)?).at("write", &draft)?;
        fs::rename(&draft, &path).at("write", &path)
    }

    /// Has the record reach the disk soon. Waiting for that would double the time of a start.
    pub(super) fn sync_later(&self, name: &str) {
        let paths = [self.path(name), self.0.clone()];
        tokio::task::spawn_blocking(|| paths.map(|path| File::open(path)?.sync_all()));
    }

    pub(super) fn remove(&self, name: &str) -> Result<()> {
        match fs::remove_file(self.path(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.at("remove", self.path(name)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"created":{"secs_since_epoch":1700000000,"nanos_since_epoch":0},"last_used":{"secs_since_epoch":1700000060,"nanos_since_epoch":5},"project":"app","wishes":{"image":"debian","env":{"CI":"1"},"allow_net":["example.org"],"deny_net":["*.test"],"ask":true,"limits":{"memory":1073741824,"pids":64,"cpus":0.5,"disk":null}}}"#;

    const VERSION_2: &str = r#"{"version":2,"created":{"secs_since_epoch":1700000000,"nanos_since_epoch":0},"last_used":{"secs_since_epoch":1700000060,"nanos_since_epoch":5},"project":"app","wishes":{"image":"debian:12","env":{},"allow_net":null,"deny_net":[],"ask":false,"limits":{"memory":null,"pids":null,"cpus":null,"disk":null},"pulled":{"id":"sha256:0123456789abcdef","has_workdir":true}}}"#;

    fn read(text: &str) -> Result<(BTreeMap<String, Record>, bool)> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("one.json"), text).unwrap();
        Records(folder.path().into()).all()
    }

    #[test]
    fn each_version_reads_and_writes_back_the_same() {
        for text in [VERSION_1, VERSION_2] {
            let (records, is_complete) = read(text).unwrap();
            let record = &records["one"];
            assert!(is_complete);
            assert_eq!(serde_json::to_string(record).unwrap(), text);
            assert_eq!(Record::new(String::new(), record.request.clone()).version, record.version);
        }
    }

    #[test]
    fn a_newer_record_is_refused_and_a_damaged_one_skipped() {
        assert!(matches!(read(r#"{"version":3}"#), Err(Error::NewerFormat { version: 3, .. })));
        assert_eq!(read(&VERSION_1[..40]).unwrap(), (BTreeMap::new(), false));
    }
}
