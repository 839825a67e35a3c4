//! A running sandbox's history: it pauses the sentry for a checkpoint, and takes some unasked.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use review::history::{Guest, History, When};
use sentry::protocol::{Event, Pause, Request, StepFailure};
use vfs::bytes_path::as_path;
use vfs::store::journal::JournalEnd;

use super::Control;
use crate::error::{Context, Result};
use crate::history::{Commands, Session};
use crate::overlay::Overlay;
use crate::threads;

/// About how many bytes of steps go in one message.
const BATCH: usize = 1 << 20;

pub(super) struct Checkpoints {
    overlay: Overlay,
    control: Arc<Control>,
    roots: Vec<Vec<u8>>,
    /// The space that earlier versions of files may take.
    bound: u64,
    pub(super) commands: Arc<Commands>,
    /// Read at first use. Whoever has the lock may pause the guest.
    history: Mutex<Option<History>>,
}

impl Checkpoints {
    pub(super) fn new(
        overlay: &Overlay,
        control: &Arc<Control>,
        disk: Option<u64>,
    ) -> Result<Arc<Checkpoints>> {
        let roots = review::history::roots(&overlay.view()?);
        Ok(Arc::new(Checkpoints {
            overlay: overlay.clone(),
            control: Arc::clone(control),
            commands: Arc::new(Commands::new(
                roots.iter().map(|root| as_path(root).to_owned()).collect(),
            )),
            roots,
            bound: disk.unwrap_or(u64::MAX).min(review::history::DEFAULT_BOUND),
            history: Mutex::default(),
        }))
    }

    /// If `pauses`, the guest stands still from the session's first checkpoint to its end.
    pub(super) fn in_session<T>(
        &self,
        pauses: bool,
        work: impl FnOnce(&mut Session) -> Result<T>,
    ) -> Result<T> {
        let mut slot = self.history.lock();
        let history = match &mut *slot {
            Some(history) => history,
            empty => empty.insert(self.overlay.open_history()?),
        };
        history.bound = self.bound;
        let guest = &mut Running { checkpoints: self, pauses };
        work(&mut Session {
            created: self.overlay.created(),
            history,
            guest,
            commands: &mut || self.commands.take_ended(),
        })
    }

    /// Takes a checkpoint after each command that changed the project, until `commands` is closed.
    pub(super) fn take_unasked(self: Arc<Self>) -> Result<JoinHandle<()>> {
        let thread = threads::spawn("checkpoints", move || {
            let mut has_warned = false;
            while let Some(has_changed) = self.commands.await_end() {
                let taken = self.take_if_changed(has_changed);
                if let Some(error) =
                    taken.err().filter(|_| !has_warned && !self.control.has_ended())
                {
                    tracing::warn!("no checkpoint was taken: {error}");
                    has_warned = true;
                }
            }
        });
        thread.to("start a thread")
    }

    fn take_if_changed(&self, has_changed: bool) -> Result<()> {
        let is_written = || {
            let _turn = self.history.lock();
            self.control.ask(&Request::AskWritten(self.roots.clone()))
        };
        if has_changed || matches!(is_written()?, Event::Written(true)) {
            self.in_session(false, |session| session.checkpoint(When::Worthwhile, None))?;
            self.commands.note_checkpoint();
        }
        Ok(())
    }
}

struct Running<'a> {
    checkpoints: &'a Checkpoints,
    pauses: bool,
}

impl Running<'_> {
    fn ask(
        &self,
        action: &'static str,
        request: &Request,
    ) -> Result<Option<JournalEnd>, review::Error> {
        let (path, source) = match self.checkpoints.control.ask(request) {
            Ok(Event::Done(Ok(end))) => return Ok(end),
            Ok(Event::Done(Err(StepFailure { path, errno }))) => {
                (as_path(&path).to_owned(), io::Error::from_raw_os_error(errno))
            }
            _ => (
                PathBuf::from(self.checkpoints.overlay.project()),
                io::Error::other("the sandbox has ended"),
            ),
        };
        Err(review::Error::Io { action, path, source })
    }
}

impl Guest for Running<'_> {
    fn begin_epoch(&mut self, epoch: u64) -> Result<Option<JournalEnd>, review::Error> {
        let pause = Pause { epoch, roots: self.checkpoints.roots.clone(), lasts: self.pauses };
        self.ask("take a checkpoint of", &Request::Pause(pause))
    }

    fn take_steps(&mut self, steps: Vec<(Vec<u8>, vfs::Step)>) -> Result<(), review::Error> {
        let mut steps = steps.into_iter().peekable();
        while steps.peek().is_some() {
            let mut room = BATCH;
            let fits = || {
                let (path, step) = steps.next_if(|_| room > 0)?;
                room = room.saturating_sub(path.len() + step.size());
                Some((path, step))
            };
            self.ask("change", &Request::Steps(std::iter::from_fn(fits).collect()))?;
        }
        Ok(())
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if self.pauses {
            _ = self.checkpoints.control.send(&Request::Resume, &[]);
        }
    }
}
