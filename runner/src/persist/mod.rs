//! Copies `--persist` paths to the host: as they change, when the run ends, and after a crash.
//!
//! A file `persisting/NAME` in the state folder marks an overlay whose persisted paths may not all
//! have been copied yet.

mod screen;

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use review::Persister;

use self::screen::Screen;
use crate::error::{Context, Result};
use crate::overlay::{Bytes, LockedOverlay};
use crate::state::{self, State};
use crate::threads;

const INTERVAL: Duration = Duration::from_millis(500);

fn markers(state: &State) -> PathBuf {
    state.path().join("persisting")
}

/// Copies while a sandbox runs.
pub(crate) struct Copier {
    /// Closing it ends the thread.
    running: mpsc::Sender<()>,
    thread: JoinHandle<Persister>,
}

impl Copier {
    pub(crate) fn start(
        overlay: &mut LockedOverlay,
        paths: &[PathBuf],
        screened: &[PathBuf],
    ) -> Result<Option<Copier>> {
        if paths.is_empty() {
            return Ok(None);
        }
        overlay.update(|metadata| {
            metadata.persisted = paths.iter().map(Bytes::new).collect();
            metadata.screened = screened.iter().map(Bytes::new).collect();
        })?;
        if paths
            .iter()
            .any(|path| path.starts_with(overlay.project()) || overlay.project().starts_with(path))
        {
            overlay.state().note_touched(overlay.project())?;
        }
        let folder = markers(overlay.state());
        state::make_private_folder(&folder)?;
        std::fs::write(folder.join(overlay.name()), "").at("write in", &folder)?;
        let mut persister = persister_of(overlay)?;
        let (running, stopped) = mpsc::channel();
        let thread = threads::spawn("persist", move || {
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                // If the failure lasts, the final copy reports it.
                if let Err(error) = persister.sync() {
                    tracing::debug!(%error, "cannot persist yet");
                }
            }
            persister
        });
        Ok(Some(Copier { running, thread: thread.to("start a thread")? }))
    }

    /// Makes the last copy, once the sandbox has stopped.
    pub(crate) fn finish(self, overlay: &mut LockedOverlay) -> Result<()> {
        drop(self.running);
        copy_out(overlay, self.thread.join().ok()).map(drop)
    }
}

fn persister_of(overlay: &LockedOverlay) -> Result<Persister> {
    let paths = |all: &[Bytes]| all.iter().map(|path| PathBuf::from(&path.0)).collect::<Vec<_>>();
    let metadata = overlay.metadata();
    let screen =
        Screen { persisted: paths(&metadata.persisted), screened: paths(&metadata.screened) };
    let persister = Persister::new(&overlay.store(), overlay.view()?, &screen.persisted);
    Ok(persister.with_screen(Box::new(move |path, file| screen.judge(path, file))))
}

/// `persister` is the run's own, which knows what it has copied already.
fn copy_out(overlay: &mut LockedOverlay, persister: Option<Persister>) -> Result<Vec<PathBuf>> {
    let marker = markers(overlay.state()).join(overlay.name());
    let written = if overlay.store().exists() {
        let fresh = || persister_of(overlay);
        persister.map_or_else(fresh, Ok).and_then(|persister| Ok(persister.finish()?))
    } else {
        Ok(Vec::new())
    };
    // After a failure the files stay in the overlay as ordinary changes.
    overlay.update(|metadata| metadata.persisted.clear())?;
    std::fs::remove_file(&marker).at("remove", &marker)?;
    written
}

/// Makes the last copy for each run that died, and returns the files written.
pub(crate) fn recover(state: &State) -> Result<Vec<PathBuf>> {
    let mut written = Vec::new();
    for name in state::names_in(&markers(state))? {
        match state.overlay(&name) {
            Ok(overlay) if overlay.is_busy() => {}
            Ok(overlay) => written
                .extend(overlay.lock().map_or(Ok(Vec::new()), |mut o| copy_out(&mut o, None))?),
            Err(_) => drop(std::fs::remove_file(markers(state).join(name))),
        }
    }
    Ok(written)
}
