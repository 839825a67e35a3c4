//! The images that a tenant has pulled. They lie in its own state folder, so no other tenant can
//! use them or learn of them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use schemars::JsonSchema;
use serde::Deserialize;
use usrun::image::{self, Image, Login, PullOptions, Source};

use super::lifecycle::uncancellable;
use super::{Tenant, blocking};
use crate::server::problem::{Outcome, Problem};

/// In a list of registries, it stands for all.
const ANY: &str = "*";

/// Your login at the image's registry. It is neither stored nor logged.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(in crate::server) struct RegistryAuth {
    username: String,
    /// A password or an access token.
    password: String,
}

/// It is never a path of the host.
fn parse(reference: &str) -> Outcome<Source> {
    match reference.parse() {
        Ok(source @ (Source::Registry(_) | Source::Id(_))) => Ok(source),
        _ => Err(Problem::not_found(format!(
            "there is no image {reference:?}; name one that GET /v1/tenant lists, or give a \
             reference such as ghcr.io/owner/name:tag"
        ))),
    }
}

impl Tenant {
    fn pull_options(&self, source: &Source) -> Outcome<PullOptions> {
        let listed = self.config.registries.iter().map(String::as_str);
        let listed =
            listed.filter_map(|one| if one == ANY { source.registry() } else { Some(one) });
        let options = PullOptions::only_from(listed);
        options.check(source).map_err(usrun::Error::from)?;
        Ok(options)
    }

    /// The stored image, or else a pulled one.
    pub(in crate::server) async fn image(
        self: &Arc<Self>,
        reference: &str,
        auth: Option<RegistryAuth>,
    ) -> Outcome<Image> {
        let source = parse(reference)?;
        self.pull_options(&source)?;
        match self.state.images().find(&source) {
            Err(usrun::Error::Image(image::Error::NotFound(_))) => self.pull(reference, auth).await,
            found => Ok(found?),
        }
    }

    /// Asks the registry which image `reference` is now, and stores that.
    pub(in crate::server) async fn pull(
        self: &Arc<Self>,
        reference: &str,
        auth: Option<RegistryAuth>,
    ) -> Outcome<Image> {
        let source = parse(reference)?;
        let mut options = self.pull_options(&source)?;
        if source.registry().is_none() {
            return Err(no_such_image(reference));
        } else if let Some(RegistryAuth { username: user, password }) = auth {
            options.login = Login::Password { user, password };
        }
        self.check_not_draining()?;
        let (tenant, permit) = (Arc::clone(self), self.command_permit()?);
        // What it stores must be counted, also if the client leaves.
        uncancellable(async move {
            let _permit = permit;
            tenant.pull_in_turn(source, options).await
        })
        .await
    }

    async fn pull_in_turn(&self, source: Source, mut options: PullOptions) -> Outcome<Image> {
        // One at a time, since each may take all the storage that is left.
        let _turn = self.pulling.lock().await;
        let most = self.config.quota.sandboxes;
        if self.state.images().list()?.len() >= most {
            return Err(Problem::quota(format!("you may have {most} images; delete one")));
        }
        let used = self.refresh_storage().await?;
        self.check_storage().await?;
        options.max_size = options.max_size.min(self.config.quota.storage.saturating_sub(used));
        let pulled = self.state.images().pull(&source, &options, drop).await;
        self.is_storage_stale.store(true, Relaxed);
        self.refresh_storage().await?;
        Ok(pulled?)
    }

    /// Removes it under all its names.
    pub(in crate::server) async fn remove_image(self: Arc<Self>, reference: &str) -> Outcome<()> {
        let images = self.state.images();
        let id = match images.find(&parse(reference)?) {
            Err(usrun::Error::Image(image::Error::NotFound(_))) => Err(no_such_image(reference))?,
            found => found?.id,
        };
        let slots = self.slots();
        if slots
            .iter()
            .any(|slot| slot.record.request.pulled.as_ref().is_some_and(|it| it.id == id))
        {
            return Err(Problem::conflict("sandboxes use this image; delete them first"));
        }
        blocking(move || {
            let removed = images.remove(&parse(&id)?);
            self.is_storage_stale.store(true, Relaxed);
            Ok(removed?)
        })
        .await
    }

    /// Removes cut downloads, and the images whose tags have moved on and that nothing uses.
    pub(super) fn prune_images(&self) -> Outcome<()> {
        // The library goes by overlays, and a sandbox has none after a discard.
        for slot in self.slots().iter().filter(|slot| slot.record.request.pulled.is_some()) {
            if self.overlay(slot)?.is_none() {
                return Ok(());
            }
        }
        Ok(self.state.images().prune().map(drop)?)
    }
}

fn no_such_image(reference: &str) -> Problem {
    Problem::not_found(format!("you have no image {reference:?}; GET /v1/images lists yours"))
}
