//! A view whose tree is an unpacked image, with the shown host paths mounted in it.
//!
//! Every path of such a view is the guest's. One at or below a shown path is also the host's; any
//! other lies below the image's folder.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Route, View, bytes};
use crate::bytes_path::{as_bytes, as_path, below};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Image {
    /// Its folder on the host, without symlinks.
    pub(crate) folder: Vec<u8>,
    /// The shown paths whose changes may reach the host. All other changes stay in the overlay.
    pub(crate) committable: BTreeSet<Vec<u8>>,
}

impl Image {
    /// Where on the host the image has its `path`.
    pub(crate) fn locate(&self, path: &[u8]) -> Vec<u8> {
        [self.folder.as_slice(), if path == b"/" { b"" } else { path }].concat()
    }
}

impl View {
    /// A view of the tree in `image`, with `project` at the path that it has on the host.
    pub fn over_image(image: impl AsRef<Path>, project: impl AsRef<Path>) -> View {
        let mut view = View::new(Route::to(project.as_ref()).end);
        let folder = bytes(&Route::to(image.as_ref()).end);
        view.image = Some(Image { folder, committable: view.shown.clone() });
        view
    }

    /// The folder of the image that takes the place of the host's tree.
    pub fn image(&self) -> Option<&Path> {
        self.image.as_ref().map(|image| as_path(&image.folder))
    }

    /// Lets changes at and below a shown `path` reach the host. Without an image all may.
    pub fn let_reach_host(&mut self, path: impl AsRef<Path>) -> &mut View {
        if let Some(image) = &mut self.image {
            image.committable.insert(bytes(&Route::to(path.as_ref()).end));
        }
        self
    }

    /// Where on the host the guest's `path` lies, which has no symlinks.
    pub fn on_host(&self, path: &Path) -> PathBuf {
        let is_mounted = || self.shown.iter().any(|shown| below(as_bytes(path), shown).is_some());
        match &self.image {
            Some(image) if !is_mounted() => as_path(&image.locate(as_bytes(path))).to_owned(),
            _ => path.to_owned(),
        }
    }
}
