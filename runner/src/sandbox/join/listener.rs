//! The running sandbox's side of a join: one thread that accepts, and two for each joined command.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags};
use sentry::Channel;
use sentry::protocol::{Event, Request};

use super::{
    CommandDefaults, JOIN_TIMEOUT, Parts, Purpose, SOCKET_NAME, VERSION, receive, socket_at,
};
use crate::threads;

const MAX_JOINED: usize = 256;
const BACKLOG: i32 = 128;

/// The socket through which commands join. It must not outlive the overlay's lock.
pub(in crate::sandbox) struct JoinListener {
    path: PathBuf,
    listener: Arc<OwnedFd>,
    acceptor: Option<JoinHandle<Vec<Client>>>,
}

/// One joined command's stream, and the thread that serves it.
type Client = (Arc<UnixStream>, JoinHandle<()>);

struct Shared {
    parts: Parts,
    defaults: CommandDefaults,
}

impl JoinListener {
    /// Listens in the folder of an overlay whose lock is held.
    pub(in crate::sandbox) fn open(
        folder: &Path,
        parts: Parts,
        defaults: CommandDefaults,
    ) -> io::Result<JoinListener> {
        let path = folder.join(SOCKET_NAME);
        // A killed run leaves its socket.
        let _ = std::fs::remove_file(&path);
        let listener = Arc::new(socket_at(folder, |socket, address| {
            rustix::net::bind(socket, address).and_then(|()| rustix::net::listen(socket, BACKLOG))
        })?);
        let shared = Arc::clone(&listener);
        let sandbox = Arc::new(Shared { parts, defaults });
        let acceptor = threads::spawn("join listener", move || accept_all(&shared, &sandbox))?;
        Ok(JoinListener { path, listener, acceptor: Some(acceptor) })
    }

    /// Waits until each client has been told that its command ended. The sentry must be gone.
    pub(in crate::sandbox) fn close(mut self) {
        let acceptor = self.acceptor.take();
        drop(self);
        for (stream, thread) in acceptor.and_then(|thread| thread.join().ok()).unwrap_or_default() {
            let _ = stream.shutdown(Shutdown::Read);
            let _ = thread.join();
        }
    }
}

impl Drop for JoinListener {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

/// Returns, once the listener has been shut down, the clients whose commands may not have ended.
fn accept_all(listener: &OwnedFd, sandbox: &Arc<Shared>) -> Vec<Client> {
    let mut clients: Vec<Client> = Vec::new();
    loop {
        let accepted = rustix::net::accept_with(listener, SocketFlags::CLOEXEC);
        clients.retain(|(_, thread)| !thread.is_finished());
        match accepted {
            Ok(_) if clients.len() >= MAX_JOINED => {}
            Ok(caller) => match serve_client(&caller, sandbox) {
                Ok(client) => clients.push(client),
                Err(error) => tracing::debug!(%error, "a command could not join"),
            },
            Err(Errno::INVAL) => return clients,
            // Descriptors or memory have run out, which may pass.
            Err(_) => std::thread::sleep(Duration::from_millis(100)),
        }
    }
}

fn serve_client(caller: &OwnedFd, sandbox: &Arc<Shared>) -> io::Result<Client> {
    let user = rustix::net::sockopt::socket_peercred(caller)?.uid;
    if user.as_raw() != nix::unistd::geteuid().as_raw() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_write_timeout(Some(JOIN_TIMEOUT))?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extras = SendAncillaryBuffer::new(&mut space);
    let rights = [theirs.as_fd()];
    extras.push(SendAncillaryMessage::ScmRights(&rights));
    rustix::net::sendmsg(caller, &[IoSlice::new(&[0])], &mut extras, SendFlags::NOSIGNAL)?;

    let stream = Arc::new(ours);
    let sandbox = Arc::clone(sandbox);
    let served = Arc::clone(&stream);
    let thread = threads::spawn("joined command", move || {
        serve(&served, &sandbox).unwrap_or_else(|error| tracing::debug!(%error, "a join failed"));
        let _ = served.shutdown(Shutdown::Both);
    })?;
    Ok((stream, thread))
}

/// Starts one command, and passes its signals in and its events out.
fn serve(stream: &UnixStream, Shared { parts, defaults }: &Shared) -> io::Result<()> {
    Channel::<_, ()>::new(stream.try_clone()?).send(&VERSION, &[])?;
    Channel::<_, ()>::new(stream.try_clone()?).send(defaults, &[])?;
    if let Purpose::Orders = receive(stream)? {
        return parts.serve(stream);
    }
    let control = &parts.control;
    let channel = Channel::<Event, Request>::new(stream.try_clone()?);
    let Some((Request::Spawn(their_id, command), stdio)) = channel.receive()? else {
        return Ok(());
    };
    let (id, mut events) = control.add_command().map_err(io::Error::other)?;
    let borrowed: Vec<_> = stdio.iter().map(AsFd::as_fd).collect();
    control.spawn(id, command, &borrowed).map_err(io::Error::other)?;
    drop(stdio);

    let send_signal = |signal, group| {
        let _ = control.send(&Request::Signal { command: id, signal, group }, &[]);
    };
    let pass_signals = || {
        while let Ok(Some((Request::Signal { signal, group, .. }, _))) = channel.receive() {
            send_signal(signal, group);
        }
        // The client has gone, so kill its command. The sentry ignores this if the command has
        // ended.
        send_signal(libc::SIGKILL, true);
    };
    let mut pass_events = || {
        loop {
            let event = events.blocking_recv();
            let reached = control.reached.lock().clone();
            reached.into_iter().try_for_each(|limit| channel.send(&Event::Limit(limit), &[]))?;
            let event = match event {
                Some(Event::Stopped(_, signal)) => Event::Stopped(their_id, signal),
                Some(Event::Exited(_, exit)) => Event::Exited(their_id, exit),
                Some(Event::NotStarted(_, failure)) => Event::NotStarted(their_id, failure),
                _ => return Ok(()),
            };
            channel.send(&event, &[])?;
        }
    };
    std::thread::scope(|scope| {
        let spawned = std::thread::Builder::new().spawn_scoped(scope, pass_signals);
        let passed =
            spawned.inspect_err(|_| send_signal(libc::SIGKILL, true)).and_then(|_| pass_events());
        let _ = stream.shutdown(Shutdown::Both);
        passed
    })
}
