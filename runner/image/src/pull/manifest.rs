//! Finds this machine's image in an index, and checks what describes it.

use oci_spec::image::{Arch, Descriptor, ImageConfiguration, ImageIndex, ImageManifest, Os};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::digest;
use crate::error::{Error, Result};

/// The most bytes of an index, a manifest or a configuration.
pub(super) const MAX_DOCUMENT: u64 = 4 << 20;
const MAX_LAYERS: usize = 256;
const MAX_NESTED_INDEXES: usize = 4;

/// One image, however its source describes it.
pub(super) struct Manifest {
    /// Its configuration, in JSON.
    pub(super) config: Vec<u8>,
    pub(super) layers: Vec<Blob>,
}

/// A file of a source.
pub(super) struct Blob {
    /// Its path in a layout or archive.
    pub(super) name: String,
    /// Docker's archives give none.
    pub(super) digest: Option<String>,
    pub(super) size: u64,
}

impl Blob {
    fn of(descriptor: &Descriptor) -> Result<Blob> {
        let digest = descriptor.digest().to_string();
        let name = format!("blobs/sha256/{}", digits(&digest)?);
        Ok(Blob { name, digest: Some(digest), size: descriptor.size() })
    }
}

/// What a source is asked for.
#[derive(Clone, Copy)]
pub(super) enum Document {
    Manifest,
    Config,
}

impl Manifest {
    /// Follows `top`, an index or a manifest, to the image for this machine.
    pub(super) fn resolve(
        mut top: Vec<u8>,
        fetch: impl Fn(Document, &Blob) -> Result<Vec<u8>>,
    ) -> Result<Manifest> {
        #[derive(Deserialize)]
        struct Shape {
            manifests: Option<IgnoredAny>,
        }
        let fetch = |kind, descriptor: &Descriptor| {
            check_size(descriptor.size())?;
            let bytes = fetch(kind, &Blob::of(descriptor)?)?;
            check_digest(descriptor.digest().as_ref(), &digest::of(&bytes)).map(|()| bytes)
        };
        for _ in 0..=MAX_NESTED_INDEXES {
            if parse::<Shape>("manifest", &top)?.manifests.is_some() {
                let index: ImageIndex = parse("index", &top)?;
                top = fetch(Document::Manifest, for_this_machine(index.manifests())?)?;
                continue;
            }
            let manifest: ImageManifest = parse("manifest", &top)?;
            let layers = manifest.layers().iter().map(Blob::of).collect::<Result<_>>()?;
            return Ok(Manifest { config: fetch(Document::Config, manifest.config())?, layers });
        }
        Err(Error::TooLarge(format!("the image nests more than {MAX_NESTED_INDEXES} indexes")))
    }

    pub(super) fn configuration(&self) -> Result<ImageConfiguration> {
        let config: ImageConfiguration = parse("configuration", &self.config)?;
        if !runs_here(config.os(), config.architecture()) {
            Err(other_platforms([format!("{}/{}", config.os(), config.architecture())]))
        } else if self.layers.len() > MAX_LAYERS {
            Err(Error::TooLarge(format!("the image has more than {MAX_LAYERS} layers")))
        } else if config.rootfs().diff_ids().len() != self.layers.len() {
            Err(Error::Invalid("the image's manifest and configuration list other layers".into()))
        } else {
            Ok(config)
        }
    }
}

fn runs_here(os: &Os, architecture: &Arch) -> bool {
    *os == Os::Linux && *architecture == Arch::default()
}

/// Of several variants the lowest is taken, which any processor runs.
fn for_this_machine(entries: &[Descriptor]) -> Result<&Descriptor> {
    let fits = |entry: &&Descriptor| {
        entry.platform().as_ref().is_none_or(|it| runs_here(it.os(), it.architecture()))
    };
    let rank = |entry: &&Descriptor| {
        let platform = entry.platform().as_ref();
        (platform.is_none(), platform.and_then(|it| it.variant().clone()))
    };
    entries.iter().filter(fits).min_by_key(rank).ok_or_else(|| {
        let platforms = entries.iter().filter_map(|entry| entry.platform().as_ref());
        other_platforms(platforms.take(16).map(|it| format!("{}/{}", it.os(), it.architecture())))
    })
}

fn other_platforms(offered: impl IntoIterator<Item = String>) -> Error {
    let offered = Vec::from_iter(offered).join(", ");
    let own = Arch::default();
    Error::Invalid(format!(
        "this machine needs an image for linux/{own}; there is only [{offered}]"
    ))
}

pub(super) fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    check_size(bytes.len() as u64)?;
    serde_json::from_slice(bytes).map_err(|error| {
        Error::Invalid(format!(
            "the image's {what} is in neither OCI's nor Docker's format: {error}"
        ))
    })
}

pub(super) fn check_size(size: u64) -> Result<()> {
    let problem = "the image has an index, manifest or configuration of more than 4 MiB";
    if size > MAX_DOCUMENT { Err(Error::TooLarge(problem.to_owned())) } else { Ok(()) }
}

pub(super) fn check_digest(expected: &str, found: &str) -> Result<()> {
    if expected == found {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "a part of the image should have the digest {expected} and has {found}; its source is \
         damaged or has been tampered with"
    )))
}

pub(super) fn digits(digest: &str) -> Result<&str> {
    let unknown =
        || Error::Invalid(format!("the image has the digest {digest}, which is no SHA-256"));
    digest::digits(digest).ok_or_else(unknown)
}
