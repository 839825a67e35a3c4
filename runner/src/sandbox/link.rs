//! The runner's end of the control socket.
//!
//! Owns the sentry process, and one thread that receives its events and hands each to whoever
//! waits for it. The lock on the routes is a leaf.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use sentry::protocol::{CommandId, Config, Event, Limit, Request};
use tokio::sync::{mpsc, oneshot};

use super::broker::Broker;
use crate::audit::Recorder;
use crate::error::{Context, Error, Result};
use crate::lock::Lock;
use crate::network::Uplink;
use crate::secrets::Vault;
use crate::threads;

pub(super) type TraceSink = Box<dyn FnMut(&str) + Send>;

/// The receivers of the events that belong to no command.
pub(super) struct Observers {
    pub(super) trace: Option<TraceSink>,
    pub(super) uplink: Arc<Uplink>,
}

/// What the sandbox, its processes and the receiving thread share.
pub(crate) struct Control {
    channel: sentry::Channel<Request, Event>,
    routes: Mutex<Routes>,
    /// The limits that the sentry has reported.
    pub(super) reached: Mutex<Vec<Limit>>,
    /// How often each has killed.
    pub(super) kills: Mutex<Vec<(crate::Limit, u64)>>,
    /// The sentry's process id, unless this stands for a sandbox of another process.
    pub(super) sentry: OnceLock<u32>,
    /// Set before the first command starts.
    pub(super) recorder: OnceLock<Arc<Recorder>>,
    /// Set before the first command starts, if there are secrets.
    pub(super) vault: OnceLock<Arc<Vault>>,
    /// Whom commands run as unless they say, if that is not the sandbox's own user.
    pub(super) user: OnceLock<sentry::protocol::UserIds>,
    broker: OnceLock<Broker>,
    was_asked_to_end: AtomicBool,
}

#[derive(Default)]
struct Routes {
    ready: Option<oneshot::Sender<(bool, i32)>>,
    commands: HashMap<CommandId, mpsc::UnboundedSender<Event>>,
    /// Whoever waits for the answer to a request.
    asker: Option<std::sync::mpsc::Sender<Event>>,
    last_id: u32,
    /// Why the sentry is gone, once it is.
    ending: Option<String>,
}

impl Control {
    fn new(channel: sentry::Channel<Request, Event>, routes: Routes) -> Arc<Control> {
        let (reached, sentry, recorder, vault, broker) = Default::default();
        Arc::new(Control {
            channel,
            routes: Mutex::new(routes),
            reached,
            kills: Mutex::default(),
            sentry,
            recorder,
            vault,
            user: OnceLock::new(),
            broker,
            was_asked_to_end: false.into(),
        })
    }

    /// For a sandbox of another process, which stands in for the sentry on `stream`.
    pub(super) fn of_joined(stream: UnixStream) -> std::io::Result<Arc<Control>> {
        let control = Control::new(sentry::Channel::new(stream), Routes::default());
        let shared = Arc::clone(&control);
        threads::spawn("joined events", move || {
            let ending = shared.receive_all(None).err().unwrap_or_else(|| ENDED.to_owned());
            *shared.routes.lock() = Routes { ending: Some(ending), ..Routes::default() };
        })?;
        Ok(control)
    }

    /// Sends a request. If the sentry is gone, the receiving thread finds out why and tells
    /// those who wait, so that is no error here.
    pub(crate) fn send(&self, request: &Request, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
        match self.channel.send(request, descriptors) {
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => Ok(()),
            result => result.to("send a request to the sentry"),
        }
    }

    /// Starts a command, with placeholders for any secret in its arguments and variables.
    pub(super) fn spawn(
        &self,
        id: CommandId,
        mut command: sentry::protocol::Command,
        stdio: &[BorrowedFd<'_>],
    ) -> Result<()> {
        if let Some(vault) = self.vault.get() {
            command.args.iter_mut().chain(&mut command.env).for_each(|text| vault.conceal(text));
        }
        command.user = command.user.or_else(|| self.user.get().cloned());
        self.send(&Request::Spawn(id, command), stdio)
    }

    /// An id for a new command, and where its events will arrive.
    pub(super) fn add_command(&self) -> Result<(CommandId, mpsc::UnboundedReceiver<Event>)> {
        let mut routes = self.routes.lock();
        if let Some(ending) = &routes.ending {
            return Err(Error::Sandbox(ending.clone()));
        }
        routes.last_id = routes.last_id.wrapping_add(1);
        let id = CommandId(routes.last_id);
        let (sender, receiver) = mpsc::unbounded_channel();
        routes.commands.insert(id, sender);
        Ok((id, receiver))
    }

    /// Sends a request that has an answer, and waits for that. Callers take turns.
    pub(super) fn ask(&self, request: &Request) -> Result<Event> {
        let (sender, answer) = std::sync::mpsc::channel();
        {
            let mut routes = self.routes.lock();
            routes.asker = routes.ending.is_none().then_some(sender);
        }
        self.send(request, &[])?;
        answer.recv().map_err(|_| self.ending())
    }

    /// Sends SIGTERM to every command.
    pub(super) fn ask_to_end(&self) -> Result<()> {
        self.was_asked_to_end.store(true, Ordering::Relaxed);
        let commands: Vec<_> = self.routes.lock().commands.keys().copied().collect();
        commands.into_iter().try_for_each(|command| {
            self.send(&Request::Signal { command, signal: libc::SIGTERM, group: true }, &[])
        })
    }

    pub(super) fn was_asked_to_end(&self) -> bool {
        self.was_asked_to_end.load(Ordering::Relaxed)
    }

    pub(super) fn has_commands(&self) -> bool {
        !self.routes.lock().commands.is_empty()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.routes.lock().ending.is_some()
    }

    /// The error for a caller whose events stopped coming: why the sentry is gone.
    pub(super) fn ending(&self) -> Error {
        Error::Sandbox(self.routes.lock().ending.clone().unwrap_or_else(|| STOPPED.to_owned()))
    }

    /// Delivers events until the sentry closes its end or fails.
    fn receive_all(&self, mut observers: Option<Observers>) -> Result<(), String> {
        let unreadable = |error| format!("the sentry sent an unreadable message: {error}");
        while let Some((event, descriptors)) = self.channel.receive().map_err(unreadable)? {
            match event {
                Event::Ready { landlock, init } => {
                    if let Some(ready) = self.routes.lock().ready.take() {
                        let _ = ready.send((landlock, init));
                    }
                }
                Event::Failed(reason) => return Err(reason),
                Event::Stopped(id, _) => {
                    if let Some(command) = self.routes.lock().commands.get(&id) {
                        let _ = command.send(event);
                    }
                }
                Event::NotStarted(id, _) | Event::Exited(id, _) => {
                    if let Some(command) = self.routes.lock().commands.remove(&id) {
                        let _ = command.send(event);
                    }
                }
                Event::Done(_) | Event::Written(_) => {
                    self.routes.lock().asker.take().map(|asker| asker.send(event));
                }
                Event::Audit(notes) => {
                    if let Some(recorder) = self.recorder.get() {
                        recorder.take_notes(notes);
                    }
                }
                Event::Limit(limit) => {
                    self.recorder.get().inspect(|recorder| recorder.take_limit(limit.into()));
                    let mut reached = self.reached.lock();
                    reached.retain(|&known| known != limit);
                    reached.push(limit);
                }
                Event::Killed(limit) => {
                    let mut kills = self.kills.lock();
                    match kills.iter_mut().find(|(known, _)| *known == limit.into()) {
                        Some((_, count)) => *count += 1,
                        None => kills.push((limit.into(), 1)),
                    }
                }
                Event::Open(wanted) => {
                    let parts = self.broker.get().zip(self.sentry.get());
                    let opened = parts.and_then(|(broker, &sentry)| broker.open(sentry, wanted));
                    let _ =
                        self.send(&Request::Opened, opened.as_ref().map(AsFd::as_fd).as_slice());
                }
                Event::Trace(line) => {
                    if let Some(Observers { trace: Some(trace), .. }) = &mut observers {
                        trace(&crate::text::escape(line.as_bytes()));
                    }
                }
                Event::Net(message) => {
                    if let Some(observers) = &observers {
                        observers.uplink.handle(message, descriptors);
                    }
                }
            }
        }
        Ok(())
    }

    /// The receiving thread's main function. Returns once the sentry is dead.
    fn serve(&self, mut sentry: Child, program: &Path, observers: Observers) -> Result<(), String> {
        self.sentry.get_or_init(|| sentry.id());
        if let Err(mismatch) = self.channel.receive_hello() {
            self.hang_up();
            let status = sentry.wait().map(|status| format!(" ({status})")).unwrap_or_default();
            return Err(format!(
                "the sentry {} {mismatch}{status}. It must be the usrun binary of this library's \
                 release, or this program itself if that calls usrun::init first",
                program.display()
            ));
        }
        let received = self.receive_all(Some(observers));
        if received.is_err() {
            self.hang_up();
        }
        match sentry.wait() {
            Ok(status) if !status.success() => received
                .and(Err(format!("the sentry died ({status}), and every guest process with it"))),
            // The wait fails only where SIGCHLD is ignored, and then after the sentry's end.
            _ => received,
        }
    }

    /// Tells all who wait that no more events will come.
    fn end(&self, outcome: Result<(), String>) -> Result<(), String> {
        let ending = outcome.clone().err().unwrap_or_else(|| STOPPED.to_owned());
        *self.routes.lock() = Routes { ending: Some(ending), ..Routes::default() };
        outcome
    }

    /// Makes the sentry end the sandbox, even if it has stopped reading requests.
    fn hang_up(&self) {
        let _ = rustix::net::shutdown(self.channel.as_fd(), rustix::net::Shutdown::Write);
    }
}

const ENDED: &str = "the sandbox has ended";
const STOPPED: &str = "the sandbox was stopped";

/// A running sentry. Dropping this ends it.
pub(super) struct Link {
    pub(super) control: Arc<Control>,
    ready: oneshot::Receiver<(bool, i32)>,
    ended: oneshot::Receiver<Result<(), String>>,
}

impl Link {
    pub(super) fn launch(program: &Path, observers: Observers) -> Result<Link> {
        let (ours, theirs) = UnixStream::pair().to("make the sentry's control socket")?;
        let channel = sentry::Channel::new(ours);
        let program = program.to_owned();
        channel.send_hello().to("write to the sentry's control socket")?;
        let (report_ready, ready) = oneshot::channel();
        let (report_end, ended) = oneshot::channel();
        let control =
            Control::new(channel, Routes { ready: Some(report_ready), ..Routes::default() });
        let shared = Arc::clone(&control);
        // Starting a program blocks until its exec, so this thread does it while the caller
        // prepares the view.
        threads::spawn("sentry events", move || {
            let sentry = sentry::launch(&program, theirs).at("start the sentry from", &program);
            let outcome = sentry.map_err(|error| error.to_string());
            report_end.send(
                shared.end(outcome.and_then(|sentry| shared.serve(sentry, &program, observers))),
            )
        })
        .to("start a thread")?;
        Ok(Link { control, ready, ended })
    }

    /// Sets the sandbox up, and returns whether Landlock backs the filter and its init's pid. The
    /// sentry shares the overlay's lock, which thus outlasts it even if the runner is killed.
    pub(super) async fn configure(
        &mut self,
        config: Config,
        lock: Option<&Lock>,
    ) -> Result<(bool, i32)> {
        self.control.broker.get_or_init(|| Broker::new(config.view.clone()));
        self.control
            .send(&Request::Configure(Box::new(config)), lock.map(Lock::as_fd).as_slice())?;
        (&mut self.ready).await.map_err(|_| self.control.ending())
    }

    /// Ends every guest process and waits until the sentry has written the overlay out.
    pub(super) async fn close(&mut self) -> Result<()> {
        self.control.send(&Request::Shutdown, &[])?;
        (&mut self.ended).await.map_err(|_| self.control.ending())?.map_err(Error::Sandbox)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.control.hang_up();
    }
}
