//! The container images that a [`State`] keeps, for [`Builder::image`](crate::Builder::image).
//!
//! Each state folder has a store of its own, so a service that gives each client one keeps their
//! images apart. Fetching needs the feature `pull`.
//!
//! ```no_run
//! # async fn example() -> usrun::Result<()> {
//! use usrun::image::PullOptions;
//!
//! let state = usrun::State::from_env()?;
//! let source = "python:3.13-slim".parse()?;
//! state.images().pull(&source, &PullOptions::default(), |_progress| {}).await?;
//! let sandbox = usrun::Sandbox::builder().image(source).start().await?;
//! # Ok(())
//! # }
//! ```

use ::image::Store;
pub use ::image::{Error, Format, Image, Login, Progress, PullOptions, Source, User};

use crate::error::Result;
use crate::state::State;

/// The images of one [`State`].
#[derive(Clone, Debug)]
pub struct Images {
    state: State,
    pub(crate) store: Store,
}

impl State {
    /// Its images.
    pub fn images(&self) -> Images {
        Images { state: self.clone(), store: Store::new(self.path().join("images")) }
    }
}

impl Images {
    /// The stored image that `source` was last pulled as, or that has this id.
    pub fn find(&self, source: &Source) -> Result<Image> {
        Ok(self.store.require(source)?)
    }

    /// The stored image, or else a [pulled](Self::pull) one. A folder or archive is always looked
    /// at, since that costs little.
    pub async fn get(
        &self,
        source: &Source,
        options: &PullOptions,
        progress: impl FnMut(Progress) + Send + 'static,
    ) -> Result<Image> {
        options.check(source)?;
        match self.store.find(source)? {
            Some(image) if !matches!(source, Source::Local { .. }) => Ok(image),
            _ => self.pull(source, options, progress).await,
        }
    }

    /// Asks `source` which image it has now, and fetches the layers that the store lacks. Dropping
    /// the future ends the pull, and a later one goes on from there.
    #[cfg(feature = "pull")]
    pub async fn pull(
        &self,
        source: &Source,
        options: &PullOptions,
        mut progress: impl FnMut(Progress) + Send + 'static,
    ) -> Result<Image> {
        use std::ops::ControlFlow::{Break, Continue};

        use crate::error::Context;

        let (store, source, options) = (self.store.clone(), source.clone(), options.clone());
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let pull = move || {
            let pulled = store.pull(&source, &options, &mut |step| {
                progress(step);
                if sender.is_closed() { Break(()) } else { Continue(()) }
            });
            // What it has drawn must be gone before the caller writes.
            drop(progress);
            _ = sender.send(pulled);
        };
        std::thread::Builder::new().name("pull".into()).spawn(pull).to("start a thread")?;
        Ok(receiver.await.unwrap_or(Err(Error::Cancelled))?)
    }

    /// Fails, since usrun was built without the feature `pull`.
    #[cfg(not(feature = "pull"))]
    pub async fn pull(
        &self,
        source: &Source,
        _options: &PullOptions,
        _progress: impl FnMut(Progress) + Send + 'static,
    ) -> Result<Image> {
        Err(Error::NotPermitted(format!("pulling {source} needs usrun's feature `pull`")).into())
    }

    /// Every image with its names, the newest first.
    pub fn list(&self) -> Result<Vec<(Image, Vec<String>)>> {
        Ok(self.store.list()?)
    }

    /// The bytes that they take on disk. A layer counts once.
    pub fn size(&self) -> u64 {
        self.store.size()
    }

    /// Takes the name `source` away, or with an id all its names. An image that is left without one
    /// is removed, unless an overlay lies over it.
    pub fn remove(&self, source: &Source) -> Result<()> {
        let overlays = self.state.overlays()?;
        let check =
            |image: &Image| match overlays.iter().find(|it| it.rootfs() == Some(&image.rootfs)) {
                None => Ok(()),
                Some(overlay) => Err(Error::InUse(format!(
                    "overlay {} lies over {source}; commit or discard it first",
                    overlay.name()
                ))),
            };
        Ok(self.store.remove(source, check)?)
    }

    /// Removes cut downloads, and the images that have neither a name nor an overlay.
    pub fn prune(&self) -> Result<usize> {
        let overlays = self.state.overlays()?;
        let is_unused =
            |image: &Image| overlays.iter().all(|it| it.rootfs() != Some(&image.rootfs));
        match self.store.prune(is_unused) {
            Err(Error::InUse(_)) => Ok(0),
            pruned => Ok(pruned?),
        }
    }
}
