//! The owners, modes and link counts of a stored image's files.
//!
//! An ordinary user cannot give them to the files on the host, so they are kept in a file beside
//! the image's folder: `HEADER`, a byte for the version, and an [`Overrides`] in postcard.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::bytes_path::split;
use crate::{Kind, Stat};

const HEADER: &[u8] = b"usrun-overrides";
const VERSION: u8 = 1;

/// How an image's files differ from what the host says of them.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overrides {
    /// The ids of the image's user.
    pub user: (u32, u32),
    /// By absolute path. A file that is not listed has its folder's owner, the mode that it has on
    /// the host, and one name.
    pub files: FxHashMap<Box<[u8]>, Override>,
}

/// The status of one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Override {
    /// Its user and group.
    pub owner: (u32, u32),
    /// Its mode without the type.
    pub permissions: u32,
    /// How many names a regular file has in the image.
    pub links: u64,
}

impl Overrides {
    fn path(image: &Path) -> PathBuf {
        image.with_added_extension("usrun-overrides")
    }

    /// Those of the image in the folder `image`. One that the user unpacked has none.
    pub fn read(image: &Path) -> io::Result<Option<Overrides>> {
        let bytes = match std::fs::read(Self::path(image)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        match bytes.strip_prefix(HEADER) {
            Some([VERSION, rest @ ..]) => postcard::from_bytes(rest).map(Some).ok(),
            Some([version, ..]) if *version > VERSION => {
                return Err(io::Error::other("a newer usrun stored it; upgrade usrun to use it"));
            }
            _ => None,
        }
        .ok_or_else(|| {
            io::Error::other("its list of owners is damaged; remove it and pull it again")
        })
    }

    /// Stores them for the image in the folder `image`.
    pub fn write(&self, image: &Path) -> io::Result<()> {
        let bytes = postcard::to_extend(self, [HEADER, &[VERSION]].concat());
        std::fs::write(Self::path(image), bytes.map_err(io::Error::other)?)
    }

    /// The status of the image's `path`, given that of its file on the host.
    pub(crate) fn apply(&self, path: &[u8], mut stat: Stat) -> Stat {
        let own = self.files.get(path);
        if let Some(own) = own {
            stat.mode = stat.kind().mode_bits() | own.permissions;
        }
        if stat.kind() == Kind::File {
            // On the host it also has a name in its layer, and in each other image with that layer.
            stat.nlink = own.map_or(1, |own| own.links);
        }
        let mut upwards =
            std::iter::successors(Some(path), |path| (path.len() > 1).then(|| split(path).0));
        let nearest = upwards.find_map(|path| self.files.get(path));
        (stat.uid, stat.gid) = nearest.map_or((0, 0), |nearest| nearest.owner);
        stat
    }
}
