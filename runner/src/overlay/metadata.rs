//! `overlay.json`: what the runner records about an overlay.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::run::{self, Run};
use super::spec;
use crate::error::{Context, Error, Result};

pub(super) const FILE_NAME: &str = "overlay.json";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Metadata {
    version: u32,
    pub(crate) project: Bytes,
    /// The image that its changes were made to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) rootfs: Option<Bytes>,
    /// What was checked out when it was made, or last committed from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) branch: Option<Bytes>,
    /// The last command run in it.
    pub(crate) command: Vec<Bytes>,
    /// Where that started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) folder: Option<Bytes>,
    pub(crate) created: SystemTime,
    pub(crate) last_used: SystemTime,
    /// The `--persist` paths of a run that has not yet copied them out for the last time.
    pub(crate) persisted: Vec<Bytes>,
    /// Where those are screened.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) screened: Vec<Bytes>,
    /// It has a file of its own, which is read and written with this one.
    #[serde(skip)]
    pub(crate) run: Option<Arc<Run>>,
    /// Likewise the text of `spec.json`. Review does not parse it, so damage there loses no work.
    #[serde(skip)]
    pub(super) spec: Option<Arc<[u8]>>,
}

impl Metadata {
    pub(crate) fn new(project: &Path, rootfs: Option<&Path>) -> Metadata {
        let now = SystemTime::now();
        Metadata {
            version: VERSION,
            project: Bytes::new(project),
            rootfs: rootfs.map(Bytes::new),
            branch: None,
            command: Vec::new(),
            folder: None,
            created: now,
            last_used: now,
            persisted: Vec::new(),
            screened: Vec::new(),
            run: None,
            spec: None,
        }
    }

    pub(crate) fn note_branch(&mut self, is_users: bool) {
        let name = review::repository::checked_out(Path::new(&self.project.0), is_users);
        self.branch = name.map(|name| Bytes(OsString::from_vec(name)));
    }

    pub(super) fn with_run(self, run: impl Into<Option<Run>>) -> Metadata {
        Metadata { run: run.into().map(Arc::new), ..self }
    }

    /// Adds the settings that are recorded in `folder`, if any are.
    pub(super) fn with_spec_in(self, folder: &Path) -> Result<Metadata> {
        let path = folder.join(spec::FILE_NAME);
        match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(self),
            text => Ok(Metadata { spec: Some(text.at("read", &path)?.into()), ..self }),
        }
    }

    pub(crate) fn read(folder: &Path) -> Result<Option<Metadata>> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let path = folder.join(FILE_NAME);
        let text = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.at("read", &path)?,
        };
        let damaged = |error: serde_json::Error| Error::Damaged {
            path: path.clone(),
            problem: error.to_string(),
        };
        match serde_json::from_slice(&text).map_err(damaged)? {
            Versioned { version } if version > VERSION => Err(Error::NewerFormat { path, version }),
            _ => {
                let metadata: Metadata = serde_json::from_slice(&text).map_err(damaged)?;
                metadata.with_run(Run::read(folder)?).with_spec_in(folder).map(Some)
            }
        }
    }

    /// Makes `folder` debris in one step, ahead of its slower removal.
    pub(crate) fn remove(folder: &Path) -> Result<()> {
        match std::fs::remove_file(folder.join(FILE_NAME)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.at("remove", folder),
        }
    }

    /// Replaces each file in one step. None is synced, which would slow every start.
    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        if let Some(run) = &self.run {
            replace(&folder.join(run::FILE_NAME), &run.to_bytes())?;
        }
        if let Some(text) = &self.spec {
            replace(&folder.join(spec::FILE_NAME), text)?;
        }
        let path = folder.join(FILE_NAME);
        replace(&path, &serde_json::to_vec(self).at("write", &path)?)
    }

    /// Makes the files in `folder` outlast a power cut.
    pub(super) fn sync(folder: &Path) -> std::io::Result<()> {
        let paths = [run::FILE_NAME, spec::FILE_NAME, FILE_NAME, "."].map(|name| folder.join(name));
        paths.iter().try_for_each(|path| File::open(path)?.sync_all())
    }
}

/// A file that would stay the same is left alone, so that it needs no room on a full disk.
fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    if std::fs::read(path).is_ok_and(|old| old == bytes) {
        return Ok(());
    }
    let draft = path.with_added_extension("new");
    File::create(&draft).and_then(|mut file| file.write_all(bytes)).at("write", &draft)?;
    std::fs::rename(&draft, path).at("write", path)
}

/// A path or argument. In JSON it is a string, or an array of bytes if it is not UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Bytes(pub OsString);

impl Bytes {
    /// Copies `value`.
    pub fn new(value: impl AsRef<OsStr>) -> Bytes {
        Bytes(value.as_ref().to_owned())
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self.0.to_str() {
            Some(text) => text.serialize(to),
            None => self.0.as_bytes().serialize(to),
        }
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Bytes, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Stored {
            Text(String),
            Raw(Vec<u8>),
        }
        Ok(Bytes(match Stored::deserialize(from)? {
            Stored::Text(text) => text.into(),
            Stored::Raw(bytes) => OsString::from_vec(bytes),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"project":"/srv/app","command":["cat",[97,255]],"created":{"secs_since_epoch":1700000000,"nanos_since_epoch":0},"last_used":{"secs_since_epoch":1700000060,"nanos_since_epoch":5},"persisted":["/srv/login"]}"#;

    fn read(text: &str) -> Result<Option<Metadata>> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(FILE_NAME), text).unwrap();
        Metadata::read(folder.path())
    }

    #[test]
    fn version_1_reads_and_writes_back_the_same() {
        let metadata = read(VERSION_1).unwrap().unwrap();
        assert_eq!(metadata.command[1].0.as_bytes(), b"a\xff");
        assert_eq!(serde_json::to_string(&metadata).unwrap(), VERSION_1);
    }

    #[test]
    fn newer_and_damaged_files_are_told_apart() {
        assert!(matches!(read(r#"{"version":2}"#), Err(Error::NewerFormat { version: 2, .. })));
        assert!(matches!(read(&VERSION_1[..40]), Err(Error::Damaged { .. })));
    }
}
