//! What another process can ask of a running sandbox, other than to run a command.

use std::ffi::OsString;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use review::history::When;
use sentry::Channel;
use sentry::protocol::Request;
use serde::{Deserialize, Serialize};

use super::super::checkpoints::Checkpoints;
use crate::audit::Recorder;
use crate::error::{Context, Error, Result};
use crate::history::{Rewound, Session};
use crate::network::Uplink;
use crate::sandbox::Control;

/// How long commands have to end by themselves when the run is stopped.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Checkpoint(Option<String>),
    Rewind {
        point: String,
        paths: Vec<OsString>,
    },
    /// Takes a checkpoint, and keeps the guest paused until the client hangs up.
    Hold,
    /// While it is held: ahead of a commit, and after one of these paths.
    Detach,
    Adopt(Vec<Vec<u8>>),
    /// While it is held.
    Steps(Vec<(Vec<u8>, vfs::Step)>),
    Allow(Vec<String>),
    Stop,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Done,
    Checkpoint(u64),
    Rewound(Rewound),
    Failed(String),
}

impl Reply {
    pub(crate) fn unexpected(self) -> Error {
        Error::Sandbox("the sandbox gave an answer that does not fit".to_owned())
    }
}

impl Order {
    /// For those that concern the history.
    pub(crate) fn carry_out(self, session: &mut Session) -> Result<Reply> {
        match self {
            Order::Checkpoint(name) => {
                return session.checkpoint(When::Always, name).map(Reply::Checkpoint);
            }
            Order::Hold => return session.checkpoint(When::Changed, None).map(Reply::Checkpoint),
            Order::Rewind { point, paths } => {
                let paths: Vec<PathBuf> = paths.into_iter().map(PathBuf::from).collect();
                return session.rewind(&point, &paths).map(Reply::Rewound);
            }
            Order::Detach => session.history.detach_moved(session.guest)?,
            Order::Adopt(paths) => session.history.adopt(session.guest, paths)?,
            Order::Steps(steps) => session.guest.take_steps(steps)?,
            Order::Allow(_) | Order::Stop => return Err(Reply::Done.unexpected()),
        }
        Ok(Reply::Done)
    }
}

/// The client's end.
pub(crate) struct Remote(pub(super) Channel<Order, Reply>);

impl Remote {
    pub(crate) fn ask(&self, order: &Order) -> Result<Reply> {
        let reply =
            self.0.send(order, &[]).and_then(|()| self.0.receive()).to("ask the sandbox")?;
        match reply {
            Some((Reply::Failed(reason), _)) => Err(Error::Sandbox(reason)),
            Some((reply, _)) => Ok(reply),
            None => Err(Error::Sandbox("the sandbox ended before it answered".to_owned())),
        }
    }
}

/// The parts of a sandbox that orders act on.
pub(in crate::sandbox) struct Parts {
    pub(in crate::sandbox) control: Arc<Control>,
    pub(in crate::sandbox) checkpoints: Arc<Checkpoints>,
    pub(in crate::sandbox) uplink: Arc<Uplink>,
    pub(in crate::sandbox) recorder: Arc<Recorder>,
}

impl Parts {
    pub(super) fn serve(&self, stream: &UnixStream) -> io::Result<()> {
        let channel = Channel::<Reply, Order>::new(stream.try_clone()?);
        let answer = |reply: Result<Reply>| {
            channel.send(&reply.unwrap_or_else(|error| Reply::Failed(error.to_string())), &[])
        };
        let Some((order, _)) = channel.receive()? else { return Ok(()) };
        answer(match order {
            Order::Allow(rules) => self.allow(&rules),
            Order::Stop => self.stop(),
            Order::Checkpoint(_) => {
                self.checkpoints.in_session(false, |session| order.carry_out(session))
            }
            Order::Rewind { .. } => {
                self.checkpoints.in_session(true, |session| order.carry_out(session))
            }
            _ => self.checkpoints.in_session(true, |session| {
                let mut reply = Ok(Order::Hold.carry_out(session)?);
                while let Ok(Some((order, _))) = answer(reply).and_then(|()| channel.receive()) {
                    reply = order.carry_out(session);
                }
                Ok(Reply::Done)
            }),
        })
    }

    fn allow(&self, rules: &[String]) -> Result<Reply> {
        let parsed =
            rules.iter().map(|rule| rule.parse::<crate::spec::NetRule>().map_err(Error::BadOption));
        for rule in parsed.collect::<Result<Vec<_>>>()? {
            self.recorder.record(crate::audit::record::Event::Allow { rule: rule.to_string() });
            self.uplink.allow(rule.parsed);
        }
        Ok(Reply::Done)
    }

    fn stop(&self) -> Result<Reply> {
        let deadline = Instant::now() + GRACE_PERIOD;
        self.control.ask_to_end()?;
        while self.control.has_commands() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        self.control.send(&Request::Shutdown, &[]).map(|()| Reply::Done)
    }
}
