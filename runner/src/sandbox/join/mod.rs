//! Starting a command in a sandbox that another process runs.
//!
//! That process has a [`JoinListener`] in the overlay's folder. It hands each client a stream,
//! sends its version and the [`CommandDefaults`] on it, and then relays between the client and the
//! sentry for one command, or carries out its [`Order`]s.
//!
//! The listener is a SOCK_SEQPACKET socket, and the gateway dials only streams. So no guest reaches
//! it, whatever `--show` and `--allow-socket` say.

mod listener;
mod orders;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};
use sentry::Channel;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(super) use self::listener::JoinListener;
pub(super) use self::orders::Parts;
pub(crate) use self::orders::{Order, Remote, Reply};
use super::{Command, Control, Process};
use crate::error::{Context, Error, Result};
use crate::overlay::Overlay;
use crate::text::display;

const SOCKET_NAME: &str = "join";
/// Both sides must have the same version, since the messages that follow may change in any release.
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// How long either side waits for the other.
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a run that holds its overlay may take to start listening.
const START_TIMEOUT: Duration = Duration::from_secs(1);

/// What a sandbox's commands start with.
#[derive(Serialize, Deserialize)]
pub(super) struct CommandDefaults {
    pub(super) variables: BTreeMap<OsString, OsString>,
    pub(super) folder: OsString,
}

/// What a client has come for.
#[derive(Serialize, Deserialize)]
enum Purpose {
    Command,
    Orders,
}

impl Overlay {
    /// Starts `command` in the sandbox that is using this overlay: any run of the command line, or
    /// one that was made [`joinable`](super::Builder::joinable). The command has that sandbox's
    /// files, loopback, variables and policy, and ends with it at the latest. It is killed if this
    /// process dies.
    ///
    /// This blocks until the other process has answered, for ten seconds at most.
    pub fn join(&self, command: Command) -> Result<Process> {
        let (stream, CommandDefaults { variables, folder }) = self.connect(&Purpose::Command)?;
        let control = Control::of_joined(stream).to("start a thread")?;
        Process::start(control, command, &variables, Path::new(&folder))
    }

    pub(crate) fn remote(&self) -> Result<Remote> {
        Ok(Remote(Channel::new(self.connect(&Purpose::Orders)?.0)))
    }

    fn connect(&self, purpose: &Purpose) -> Result<(UnixStream, CommandDefaults)> {
        let refuse = |problem: &str| Error::NotJoinable {
            name: self.name().to_owned(),
            problem: problem.to_owned(),
        };
        let explain = |error: io::Error| match error.kind() {
            io::ErrorKind::WouldBlock => refuse("its usrun does not answer; is it suspended?"),
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
                refuse("it is ending, is another user's, or has too many joined commands")
            }
            _ => refuse(&crate::error::reason(&error)),
        };
        let deadline = Instant::now() + START_TIMEOUT;
        let listener = loop {
            match connect(&self.folder()) {
                Err(rustix::io::Errno::NOENT | rustix::io::Errno::CONNREFUSED) => {}
                result => break result.map_err(|errno| explain(errno.into()))?,
            }
            if !self.is_busy() {
                return Err(refuse("it is not running; `usrun --name NAME -- CMD` resumes it"));
            } else if Instant::now() >= deadline {
                return Err(refuse("what holds its overlay takes no commands"));
            }
            std::thread::sleep(Duration::from_millis(10));
        };
        let stream = take_stream(&listener).map_err(explain)?;
        let version: String = receive(&stream).map_err(explain)?;
        if version != VERSION {
            return Err(refuse(&format!("usrun {} runs it; join with that one", display(version))));
        }
        let defaults = receive(&stream).map_err(explain)?;
        stream.set_read_timeout(None).map_err(explain)?;
        stream
            .try_clone()
            .and_then(|it| Channel::<_, ()>::new(it).send(purpose, &[]))
            .map_err(explain)?;
        Ok((stream, defaults))
    }
}

/// A new socket, after `call` has been made on it with the address of the listener in `folder`.
fn socket_at(
    folder: &Path,
    call: impl FnOnce(&OwnedFd, &SocketAddrUnix) -> rustix::io::Result<()>,
) -> rustix::io::Result<OwnedFd> {
    // The folder's own path may be too long for an address.
    let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let address =
        SocketAddrUnix::new(format!("/proc/self/fd/{}/{SOCKET_NAME}", folder.as_raw_fd()));
    let family = AddressFamily::UNIX;
    let kind = SocketType::SEQPACKET;
    let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    call(&socket, &address?).map(|()| socket)
}

fn connect(folder: &Path) -> rustix::io::Result<OwnedFd> {
    socket_at(folder, |socket, address| {
        set_socket_timeout(socket, Timeout::Send, Some(JOIN_TIMEOUT))?;
        set_socket_timeout(socket, Timeout::Recv, Some(JOIN_TIMEOUT))?;
        rustix::net::connect(socket, address)
    })
}

fn take_stream(listener: &OwnedFd) -> io::Result<UnixStream> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extras = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        let flags = RecvFlags::CMSG_CLOEXEC;
        rustix::net::recvmsg(listener, &mut [IoSliceMut::new(&mut [0])], &mut extras, flags)
    })?;
    let stream = extras.drain().find_map(|extra| match extra {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let stream = UnixStream::from(stream.ok_or(io::ErrorKind::UnexpectedEof)?);
    stream.set_read_timeout(Some(JOIN_TIMEOUT))?;
    Ok(stream)
}

fn receive<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let message = Channel::<(), T>::new(stream.try_clone()?).receive()?;
    Ok(message.ok_or(io::ErrorKind::UnexpectedEof)?.0)
}
