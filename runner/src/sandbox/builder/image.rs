//! How a stored image becomes a sandbox's tree, and what its settings change.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::Builder;
use crate::error::{Error, Result};
use crate::image::{Progress, PullOptions, Source};
use crate::overlay::Overlay;
use crate::policy::Place;
use crate::spec::{Key, Setting};
use crate::state::State;

pub(super) type ProgressSink = Box<dyn FnMut(Progress) + Send>;

impl Builder {
    /// Takes a container image as the tree, as [`Self::rootfs`] takes a folder. Its `ENV`, `WORKDIR`
    /// and `USER` apply, under [`Self::env`] and [`Self::root`].
    ///
    /// One that is not [stored](crate::image) is pulled with the user's logins, unless the sandbox
    /// is [anonymous](Self::anonymous).
    pub fn image(self, source: Source) -> Self {
        self.with(Setting::Image(source))
    }

    /// Tells `sink` how the pull of the [image](Self::image) goes, if there is one.
    pub fn pull_progress(mut self, sink: impl FnMut(Progress) + Send + 'static) -> Self {
        self.pull_progress = Some(Box::new(sink));
        self
    }

    /// The image that is named, with an absolute path if it has one.
    fn named_image(&self, place: &Place) -> Option<Source> {
        let mut source = self.spec.image()?.clone();
        if let Source::Local { path, .. } = &mut source {
            *path = vfs::view::resolve(&place.absolute(&*path));
        }
        Some(source)
    }

    pub(super) async fn fetch_image(&mut self, state: &State, place: &Place) -> Result<()> {
        if let Some(source) = self.named_image(place).filter(|_| !self.is_anonymous) {
            let progress = self.pull_progress.take().unwrap_or_else(|| Box::new(drop));
            self.image =
                Some(state.images().get(&source, &PullOptions::default(), progress).await?);
        }
        Ok(())
    }

    /// Puts the named image's folder in its place, and finds out whether the tree is an image's.
    pub(super) fn settle_image(
        &mut self,
        state: &State,
        resumed: Option<&Overlay>,
        place: &Place,
    ) -> Result<()> {
        let images = state.images();
        if let Some(source) = self.named_image(place) {
            let image = self.image.take().map_or_else(|| images.find(&source), Ok)?;
            if let Some(overlay) = resumed.filter(|it| it.rootfs() != Some(&image.rootfs)) {
                return Err(Error::BadOption(format!(
                    "overlay {} lies over another tree than that image has now; leave --image out, \
                     or choose another name",
                    overlay.name()
                )));
            }
            let entry = self.spec.entries().iter().find(|entry| entry.setting.key() == Key::Image);
            let origin = entry.map(|entry| entry.origin.clone()).unwrap_or_default();
            self.spec.add(Setting::Rootfs(image.rootfs), origin);
        }
        self.settle_rootfs(resumed, place)?;
        self.image = self.spec.rootfs().map_or(Ok(None), |it| images.store.image_in(it))?;
        Ok(())
    }

    pub(super) fn image_variables(&self) -> impl Iterator<Item = (OsString, OsString)> {
        let variables = self.image.iter().flat_map(|image| &image.variables);
        variables.map(|(name, value)| (name.into(), value.into()))
    }

    /// The image's `WORKDIR`.
    pub(super) fn image_folder(&self) -> Option<PathBuf> {
        self.image.as_ref()?.working_folder.as_ref().map(PathBuf::from)
    }

    /// The image's user, if commands run as that and it is not root.
    pub(super) fn image_user(&self) -> Option<&crate::image::User> {
        let user = &self.image.as_ref()?.user;
        (user.uid != 0 && self.spec.root() != Some(&true)).then_some(user)
    }

    /// The home folder that the image has for the commands' user.
    pub(super) fn image_home(&self) -> Option<&Path> {
        let user = &self.image.as_ref()?.user;
        match self.spec.root() {
            Some(true) if user.uid != 0 => Some(Path::new("/root")),
            Some(false) if user.uid == 0 => None,
            _ => user.home.as_deref().map(Path::new),
        }
    }
}
