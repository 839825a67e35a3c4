//! An overlay's checkpoints, whether a sandbox runs in it or not.

mod commands;
mod session;

use std::path::PathBuf;
use std::time::SystemTime;

pub use review::history::Checkpoint;
use review::history::{History, Stopped};

pub(crate) use self::commands::Commands;
pub use self::session::Rewound;
pub(crate) use self::session::Session;
use crate::error::{Error, Result};
use crate::overlay::{LockedOverlay, Overlay};
use crate::sandbox::{Order, Reply};
use crate::text::{display, parse_duration};

/// The longest name of a checkpoint, in bytes.
const LONGEST_NAME: usize = 200;
const START: &str = "start";

impl Overlay {
    pub(crate) fn open_history(&self) -> Result<History> {
        if !self.store().exists() {
            return Err(Error::BadOption(format!("nothing has run in overlay {}", self.name())));
        }
        Ok(History::open(&self.store(), &self.view()?)?)
    }

    /// Its checkpoints, the oldest first.
    pub fn history(&self) -> Result<Vec<Checkpoint>> {
        let read = || Ok(self.open_history()?.checkpoints().cloned().collect());
        if self.store().exists() { read() } else { Ok(Vec::new()) }
    }

    /// Whether the user has named a checkpoint or has rewound, so that its history may hold work that
    /// its changes do not. One that cannot be read counts.
    pub fn has_valued_history(&self) -> bool {
        let is_valued = |it: &Checkpoint| {
            it.name.is_some() || it.commands.iter().any(|it| it.starts_with(session::REWIND))
        };
        self.history().map_or(true, |all| all.iter().any(is_valued))
    }

    /// Takes a checkpoint, and returns its id. Only one with a name is never thinned out.
    pub fn checkpoint(&self, name: Option<&str>) -> Result<u64> {
        if let Some(name) = name.filter(|name| {
            name.trim().is_empty()
                || name.len() > LONGEST_NAME
                || *name == START
                || name.parse::<u64>().is_ok()
        }) {
            return Err(Error::BadOption(format!(
                "'{}' cannot name a checkpoint: use up to {LONGEST_NAME} bytes, and neither a number nor `{START}`",
                display(name)
            )));
        }
        match self.order(Order::Checkpoint(name.map(str::to_owned)))? {
            Reply::Checkpoint(id) => Ok(id),
            other => Err(other.unexpected()),
        }
    }

    /// Makes the files at and below these absolute paths, or the whole project, as they were at
    /// `point`: a checkpoint's id or name, a time ago such as `5m`, or `start`. A running command
    /// lives on.
    pub fn rewind(&self, point: &str, paths: &[PathBuf]) -> Result<Rewound> {
        let roots = review::history::roots(&self.view()?);
        let is_inside =
            |path: &&PathBuf| roots.iter().any(|it| path.starts_with(vfs::bytes_path::as_path(it)));
        if let Some(path) = paths.iter().find(|path| !is_inside(path)) {
            return Err(Error::BadOption(format!(
                "checkpoints hold only the project, and not {}",
                display(path)
            )));
        }
        let paths = paths.iter().map(|path| path.clone().into_os_string()).collect();
        match self.order(Order::Rewind { point: point.to_owned(), paths })? {
            Reply::Rewound(rewound) => Ok(rewound),
            other => Err(other.unexpected()),
        }
    }

    /// Has the sandbox that runs in it carry out `order`, or else does so itself.
    pub(crate) fn order(&self, order: Order) -> Result<Reply> {
        match self.is_busy() {
            true => self.remote()?.ask(&order),
            false => self.lock()?.in_session(Vec::new(), |session| order.carry_out(session)),
        }
    }

    /// Takes a checkpoint, and runs `work` while nothing else changes the overlay.
    pub(crate) fn while_held(
        &self,
        work: impl FnOnce(&mut dyn FnMut(Order) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        if self.is_busy() {
            let paused = self.pause()?;
            return work(&mut |order| paused.remote.ask(&order).map(drop));
        }
        self.lock()?.in_session(Vec::new(), |session| {
            Order::Hold.carry_out(session)?;
            work(&mut |order| order.carry_out(session).map(drop))
        })
    }
}

impl LockedOverlay {
    /// `commands` are those that have ended since the last checkpoint.
    pub(crate) fn in_session<T>(
        &self,
        mut commands: Vec<String>,
        work: impl FnOnce(&mut Session) -> Result<T>,
    ) -> Result<T> {
        work(&mut Session {
            created: self.created(),
            history: &mut self.open_history()?,
            guest: &mut Stopped::new(self.store(), self.view()?),
            commands: &mut || std::mem::take(&mut commands),
        })
    }
}

/// The id of the checkpoint that `point` means, or 0 for the start of an overlay that was `created`.
pub(crate) fn find(history: &History, created: SystemTime, point: &str) -> Result<u64> {
    let last = |is_it: &dyn Fn(&Checkpoint) -> bool| {
        history.checkpoints().rfind(|it| is_it(it)).map(|it| it.id)
    };
    let found = match point.parse::<u64>() {
        _ if point == START => Some(0),
        Ok(id) => last(&|it| it.id == id).or((id == 0).then_some(0)),
        Err(_) => last(&|it| it.name.as_deref() == Some(point)).or_else(|| {
            let time = SystemTime::now().checked_sub(parse_duration(point).ok()?);
            // Thinning or a commit may have taken the one that was meant.
            let is_whole = history.checkpoints().next().is_none_or(|first| first.id == 1)
                && time >= history.began();
            last(&|it| Some(it.time) <= time).or((is_whole || time < Some(created)).then_some(0))
        }),
    };
    found.ok_or_else(|| {
        Error::BadOption(format!(
            "there is no checkpoint {}, or it has gone; give an id or a name from `usrun history`, a time ago such as 5m, or `{START}`",
            display(point)
        ))
    })
}
