//! Reads images from the host: an OCI layout, or a tar archive of one or from `docker save`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use oci_spec::image::{ANNOTATION_REF_NAME, Descriptor, ImageIndex};
use serde::Deserialize;

use super::manifest::{Blob, MAX_DOCUMENT, Manifest, check_digest, check_size, parse};
use crate::error::{Context, Error, Result};
use crate::source::in_full;
use crate::{Format, digest};

const MAX_MEMBERS: usize = 100_000;

pub(super) struct Local {
    format: Format,
    path: PathBuf,
    tag: Option<String>,
    members: HashMap<PathBuf, Member>,
}

/// A file in an archive.
enum Member {
    Data {
        offset: u64,
        size: u64,
    },
    /// `docker save` links a layer that it has written already.
    Link(PathBuf),
}

/// An entry of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

impl Local {
    pub(super) fn open(format: Format, path: &Path, tag: Option<&str>) -> Result<Local> {
        let members = match format {
            Format::Oci => HashMap::new(),
            _ => members(open_regular(path)?).map_err(|error| {
                Error::Invalid(format!(
                    "{} is no plain tar archive ({error}); if it is compressed, decompress it first",
                    path.display()
                ))
            })?,
        };
        Ok(Local { format, path: path.into(), tag: tag.map(Into::into), members })
    }

    pub(super) fn manifest(&self) -> Result<Manifest> {
        if self.format == Format::DockerArchive {
            return self.saved_manifest();
        }
        let mut index: ImageIndex = parse("index", &self.document("index.json")?)?;
        let tags = |entry: &Descriptor| {
            let tag = entry.annotations().as_ref().and_then(|it| it.get(ANNOTATION_REF_NAME));
            Vec::from_iter(tag.cloned())
        };
        index.set_manifests(self.choose(index.manifests().clone(), tags)?);
        let index = serde_json::to_vec(&index).map_err(io::Error::from).at("read", &self.path)?;
        Manifest::resolve(index, |_, blob| self.document(&blob.name))
    }

    fn saved_manifest(&self) -> Result<Manifest> {
        let saved: Vec<Saved> = parse("manifest.json", &self.document("manifest.json")?)?;
        let saved = self.choose(saved, |it| it.repo_tags.clone().unwrap_or_default())?.remove(0);
        let config = self.document(&saved.config)?;
        // The file is named after its digest, which covers those of the layers.
        let stem = Path::new(&saved.config).file_stem().unwrap_or_default().to_string_lossy();
        let named = format!("sha256:{}", stem.trim_start_matches("sha256:"));
        if digest::digits(&named).is_some() {
            check_digest(&named, &digest::of(&config))?;
        }
        let blob = |name: String| Ok(Blob { size: self.member(&name)?.1, name, digest: None });
        Ok(Manifest { config, layers: saved.layers.into_iter().map(blob).collect::<Result<_>>()? })
    }

    /// The entries with the wanted tag, or all if they do not differ in their tags. It is never empty.
    fn choose<T>(&self, mut entries: Vec<T>, tags: impl Fn(&T) -> Vec<String>) -> Result<Vec<T>> {
        let offered = Vec::from_iter(entries.iter().flat_map(&tags).take(16)).join(", ");
        let is_clear = match &self.tag {
            None => entries.iter().all(|entry| tags(entry) == tags(&entries[0])),
            Some(wanted) => {
                entries.retain(|it| tags(it).iter().any(|tag| in_full(tag) == in_full(wanted)));
                true
            }
        };
        if is_clear && !entries.is_empty() {
            return Ok(entries);
        }
        let path = self.path.display();
        Err(Error::NotFound(format!("{path} has the tags [{offered}]; name one, as in {path}:TAG")))
    }

    fn document(&self, name: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read(name)?.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes).at("read", &self.path)?;
        check_size(bytes.len() as u64).map(|()| bytes)
    }

    pub(super) fn read(&self, name: &str) -> Result<Box<dyn Read>> {
        if self.format == Format::Oci {
            return Ok(Box::new(open_regular(&self.path.join(name))?));
        }
        let (offset, size) = self.member(name)?;
        let mut archive = open_regular(&self.path)?;
        archive.seek(SeekFrom::Start(offset)).at("read", &self.path)?;
        Ok(Box::new(archive.take(size)))
    }

    fn member(&self, name: &str) -> Result<(u64, u64)> {
        let mut member = self.members.get(&normal(name.as_ref()));
        if let Some(Member::Link(target)) = member {
            member = self.members.get(target);
        }
        match member {
            Some(&Member::Data { offset, size }) => Ok((offset, size)),
            _ => Err(Error::Invalid(format!(
                "{} lacks {name}; `docker save` makes a docker-archive:, and other tools may make \
                 an oci-archive:",
                self.path.display()
            ))),
        }
    }
}

/// A pipe or a device in a file's place would never end.
fn open_regular(path: &Path) -> Result<File> {
    let file = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path);
    let check = |file: File| match file.metadata()?.is_file() {
        true => Ok(file),
        false => Err(io::Error::other("it is not a regular file")),
    };
    file.and_then(check).at("read", path)
}

fn members(archive: File) -> io::Result<HashMap<PathBuf, Member>> {
    let mut members = HashMap::new();
    for entry in tar::Archive::new(archive).entries_with_seek()?.take(MAX_MEMBERS) {
        let entry = entry?;
        let path = normal(&entry.path()?);
        let member = match entry.link_name()? {
            Some(target) if entry.header().entry_type().is_symlink() => {
                Member::Link(normal(&path.with_file_name("").join(target)))
            }
            Some(target) => Member::Link(normal(&target)),
            None => Member::Data { offset: entry.raw_file_position(), size: entry.size() },
        };
        members.insert(path, member);
    }
    Ok(members)
}

/// The one spelling of a member's name.
fn normal(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => _ = normal.pop(),
            _ => {}
        }
    }
    normal
}
