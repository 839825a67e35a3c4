//! How an image is named.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::digest;
use crate::error::{Error, Result};

pub(crate) const DOCKER_HUB: &str = "docker.io";
/// The fewest digits that name a stored image.
const SHORT_ID: usize = 12;
const MAX_LENGTH: usize = 4096;

/// Where an image comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// A reference in full, as in `docker.io/library/debian:latest`.
    Registry(String),
    /// A folder or archive on the host.
    #[non_exhaustive]
    Local {
        /// How it is laid out.
        format: Format,
        /// Where it is.
        path: PathBuf,
        /// Which of its images, if it has several.
        tag: Option<String>,
    },
    /// The first digits of a stored image's id.
    Id(String),
}

/// The layout of images on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A folder in OCI's layout.
    Oci,
    /// A tar archive of one.
    OciArchive,
    /// What `docker save` writes.
    DockerArchive,
}

impl Format {
    fn prefix(self) -> &'static str {
        match self {
            Format::Oci => "oci:",
            Format::OciArchive => "oci-archive:",
            Format::DockerArchive => "docker-archive:",
        }
    }
}

impl Source {
    /// The registry's host, with its port if one is named.
    pub fn registry(&self) -> Option<&str> {
        let Source::Registry(reference) = self else { return None };
        reference.split('/').next()
    }
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Source> {
        if text.len() > MAX_LENGTH {
            return Err(bad_reference());
        }
        for format in [Format::Oci, Format::OciArchive, Format::DockerArchive] {
            if let Some(rest) = text.strip_prefix(format.prefix()) {
                let (path, tag) =
                    rest.split_once(':').map_or((rest, None), |it| (it.0, Some(it.1)));
                let source = Source::Local { format, path: path.into(), tag: tag.map(Into::into) };
                return if path.is_empty() { Err(bad_reference()) } else { Ok(source) };
            }
        }
        let digits = text.strip_prefix("sha256:").unwrap_or(text);
        if (SHORT_ID..=64).contains(&digits.len()) && digest::is_hex(digits) {
            return Ok(Source::Id(digits.to_owned()));
        }
        let text = text.strip_prefix("docker://").unwrap_or(text);
        let is_allowed = |it: char| it.is_ascii_alphanumeric() || "._-/:@".contains(it);
        let is_path = text.starts_with(['.', '/']) || text.contains("//");
        if text.is_empty() || is_path || !text.chars().all(is_allowed) {
            return Err(bad_reference());
        }
        Ok(Source::Registry(in_full(text)))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Source::Registry(reference) => to.write_str(reference),
            Source::Id(digits) => write!(to, "sha256:{digits}"),
            Source::Local { format, path, tag } => {
                write!(to, "{}{}", format.prefix(), path.display())?;
                tag.iter().try_for_each(|tag| write!(to, ":{tag}"))
            }
        }
    }
}

fn bad_reference() -> Error {
    Error::BadReference(
        "expected a reference such as debian:12 or ghcr.io/owner/name:tag, or oci:DIR, \
         oci-archive:FILE or docker-archive:FILE"
            .to_owned(),
    )
}

/// Fills in Docker's defaults. oci-spec checks the grammar, but only at a pull: building its
/// regular expression takes longer than starting a sandbox.
pub(crate) fn in_full(reference: &str) -> String {
    let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
    let (registry, rest) =
        reference.split_once('/').filter(|it| is_host(it.0)).unwrap_or((DOCKER_HUB, reference));
    let registry = registry_name(registry);
    let owner = if registry == DOCKER_HUB && !rest.contains('/') { "library/" } else { "" };
    let tag = if rest.contains(':') { "" } else { ":latest" };
    format!("{registry}/{owner}{rest}{tag}")
}

pub(crate) fn registry_name(host: &str) -> String {
    let host = host.to_ascii_lowercase();
    if host == "index.docker.io" { DOCKER_HUB.to_owned() } else { host }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_written_in_full_and_read_back() {
        for (text, full) in [
            ("debian", "docker.io/library/debian:latest"),
            ("docker://index.docker.io/me/app:1", "docker.io/me/app:1"),
            ("localhost/app", "localhost/app:latest"),
            ("Host.test:5000/a/b", "host.test:5000/a/b:latest"),
            ("a.test/b@sha256:00", "a.test/b@sha256:00"),
            ("0123456789ab", "sha256:0123456789ab"),
            ("docker-archive:a b.tar:app:1", "docker-archive:a b.tar:app:1"),
        ] {
            let source: Source = text.parse().unwrap();
            assert_eq!((source.to_string(), full.parse().ok()), (full.to_owned(), Some(source)));
        }
        for text in ["", "oci:", "./image", "/image", "http://a.test/b", "a b", "a.test/b?c"] {
            assert!(text.parse::<Source>().is_err(), "{text}");
        }
    }
}
