//! Follows an audit log as it grows.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Deserialize;

use super::{Log, LogReader};
use crate::error::{Error, Result};

/// A log is written in batches, so looking more often would find nothing.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// One line of an audit log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// Its `event` field, such as `exec`, `write`, `connect` or `refuse_net`. Later releases may
    /// add kinds.
    pub kind: String,
    /// When it happened.
    pub time: SystemTime,
    /// The whole line: a JSON object, with the fields that the manual's audit page lists.
    pub json: String,
}

/// The events of one run, from its start on.
#[derive(Debug)]
pub struct Events {
    log: Log,
    reader: LogReader,
    has_ended: bool,
}

impl Log {
    /// Follows the log from its first line to the end of its run.
    pub fn events(&self) -> Result<Events> {
        Ok(Events { log: self.clone(), reader: self.read()?, has_ended: false })
    }
}

impl Events {
    /// Waits for the next event. `None` means that the run has ended. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        loop {
            match self.reader.next_line()? {
                Some(line) if line.is_empty() => {}
                Some(line) => return self.parse(line).map(Some),
                None if self.has_ended => return Ok(None),
                None if self.log.is_running() => tokio::time::sleep(POLL_INTERVAL).await,
                None => self.has_ended = true,
            }
        }
    }

    fn parse(&mut self, json: String) -> Result<Event> {
        #[derive(Deserialize)]
        struct Head {
            event: String,
            time_us: u64,
        }
        let Head { event, time_us } = serde_json::from_str(&json).map_err(|error| {
            Error::Damaged { path: self.log.path().into(), problem: error.to_string() }
        })?;
        self.has_ended |= event == "end";
        Ok(Event { kind: event, time: UNIX_EPOCH + Duration::from_micros(time_us), json })
    }
}
