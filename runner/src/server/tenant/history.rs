//! A sandbox's checkpoints, whether it runs or not.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use usrun::{Checkpoint, Overlay, Rewound};

use super::lifecycle::uncancellable;
use super::{Slot, Tenant, blocking};
use crate::server::problem::{Outcome, Problem};

/// Those with a name are never thinned out.
const MAX_NAMED: usize = 1000;

impl Tenant {
    async fn with_overlay<T: Send + 'static>(
        self: Arc<Self>,
        slot: Arc<Slot>,
        work: impl FnOnce(Option<Overlay>) -> Outcome<T> + Send + 'static,
    ) -> Outcome<T> {
        uncancellable(async move {
            let _guard = self.lock_overlay(&slot, true).await?;
            let overlay = self.overlay(&slot)?;
            let done = blocking(move || work(overlay)).await;
            self.is_storage_stale.store(true, Relaxed);
            done
        })
        .await
    }

    pub(in crate::server) async fn history(
        self: Arc<Self>,
        slot: Arc<Slot>,
    ) -> Outcome<Vec<Checkpoint>> {
        self.with_overlay(slot, |overlay| Ok(overlay.map_or(Ok(Vec::new()), |it| it.history())?))
            .await
    }

    pub(in crate::server) async fn checkpoint(
        self: Arc<Self>,
        slot: Arc<Slot>,
        name: Option<String>,
    ) -> Outcome<Checkpoint> {
        self.check_storage().await?;
        let _permit = self.command_permit()?;
        let take = move |overlay: Option<Overlay>| {
            let overlay = overlay.ok_or_else(nothing_has_run)?;
            let count_named = |all: Vec<Checkpoint>| all.iter().flat_map(|it| &it.name).count();
            if name.is_some() && count_named(overlay.history()?) >= MAX_NAMED {
                let problem = format!("it may have {MAX_NAMED} named checkpoints; give no name");
                return Err(Problem::quota(problem));
            }
            let id = overlay.checkpoint(name.as_deref())?;
            let taken = overlay.history()?.into_iter().rfind(|it| it.id == id);
            taken.ok_or_else(|| Problem::conflict("the checkpoint did not fit its disk limit"))
        };
        self.with_overlay(slot, take).await
    }

    /// `to` is a checkpoint's id or name, or `start`.
    pub(in crate::server) async fn rewind(
        self: Arc<Self>,
        slot: Arc<Slot>,
        to: String,
        paths: Vec<PathBuf>,
    ) -> Outcome<Rewound> {
        self.check_storage().await?;
        let _permit = self.command_permit()?;
        let rewind = move |overlay: Option<Overlay>| {
            let overlay = overlay.ok_or_else(nothing_has_run)?;
            let is_meant =
                |it: &Checkpoint| it.name.as_ref() == Some(&to) || to.parse() == Ok(it.id);
            if !matches!(&*to, "start" | "0") && !overlay.history()?.iter().any(is_meant) {
                return Err(Problem::not_found(format!(
                    "there is no checkpoint {to:?}, or it was thinned out; list those there are"
                )));
            }
            Ok(overlay.rewind(&to, &paths)?)
        };
        self.with_overlay(slot, rewind).await
    }
}

fn nothing_has_run() -> Problem {
    Problem::conflict("nothing has run in it since its changes were discarded; run a command first")
}
