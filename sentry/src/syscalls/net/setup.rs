//! Making sockets, and giving them addresses and peers.

use std::os::fd::AsFd;

use netstack::{Address as Name, Description, Kind, Progress, SocketFile, SocketId};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use vfs::Resolve;

use super::addresses::file_id;
use super::holders;
use super::socket::{OpenFlags, Socket, peer};
use crate::abi::{Address, Fd, Pointer};
use crate::host::stat_file;
use crate::syscalls::call::Call;
use crate::task::{InjectedCall, Reply};

const TYPE_MASK: i32 = 0xf;

pub fn socket(call: &Call, domain: i32, kind: i32, protocol: i32) -> Result<Reply> {
    let flags = OpenFlags::decode(kind & !TYPE_MASK)?;
    let description = Description::new(domain, kind & TYPE_MASK, protocol)?;
    let end = call.services.network.lock()?.open(description, flags.nonblocking)?;
    if description.kind == Kind::Datagram {
        let id = SocketId(stat_file(&end)?.ino);
        holders::add(&call.task.process, id, &*call.services.network.lock()?);
    }
    call.add_descriptor(end, flags.close_on_exec).map(Reply::from)
}

pub fn socketpair(
    call: &Call,
    domain: i32,
    kind: i32,
    protocol: i32,
    out: Pointer<[i32; 2]>,
) -> Result<Reply> {
    let flags = OpenFlags::decode(kind & !TYPE_MASK)?;
    let description = Description::new(domain, kind & TYPE_MASK, protocol)?;
    // A descriptor is hard to take back, so a bad address is found first.
    call.memory().read(out)?;
    let [first, second] =
        call.services.network.lock()?.open_pair(description, flags.nonblocking, &peer(call))?;
    let first = call.add_descriptor(first, flags.close_on_exec)?;
    match call.add_descriptor(second, flags.close_on_exec) {
        Ok(second) => call.memory().write(out, &[first.0, second.0]).map(|()| Reply::OK),
        Err(errno) => Ok(Reply::Inject(InjectedCall::close_then_return(first, Err(errno)))),
    }
}

pub fn bind(call: &Call, fd: Fd, address: Address, length: i32) -> Result<Reply> {
    let socket = Socket::of(call, fd)?;
    let mut name = socket.read_name(address, length)?;
    if let Name::Path(path, file) = &mut name {
        if socket.stack()?.local_address(socket.id)? != Name::Unnamed {
            return Err(Errno::EINVAL);
        }
        *file = Some(make_file(call, fd, path)?);
    }
    socket.stack()?.bind(socket.id, name, call.task.process.pid.as_raw())?;
    Ok(Reply::OK)
}

fn make_file(call: &Call, fd: Fd, path: &[u8]) -> Result<SocketFile> {
    let location = call.location_of(Fd::CWD, path.to_vec(), Resolve::empty())?;
    let own = call.files().stat(call.task, &call.descriptor(fd)?)?;
    let mode = own.mode & 0o777 & !call.task.fs().umask;
    match call.vfs().mknod(&call.caller(), &location.at(), vfs::Kind::Socket, mode, 0) {
        Err(Errno::EEXIST) => Err(Errno::EADDRINUSE),
        made => file_id(call, &made?),
    }
}

pub fn listen(call: &Call, fd: Fd, backlog: i32) -> Result<Reply> {
    let socket = Socket::of(call, fd)?;
    socket.stack()?.listen(socket.id, backlog, &peer(call))?;
    Ok(Reply::OK)
}

pub fn connect(call: &Call, fd: Fd, address: Address, length: i32) -> Result<Reply> {
    let mut socket = Socket::of(call, fd)?;
    let name = socket.read_destination(address, length)?;
    let (caller, waiter) = (peer(call), socket.waiter());
    let attempt = |stack: &mut netstack::Stack, id| stack.connect(id, name.clone(), &caller);
    let mut stack = socket.stack()?;
    let mut progress = attempt(&mut stack, socket.id)?;
    if progress == Progress::Renew {
        drop(stack);
        renew(&mut socket)?;
        stack = socket.stack()?;
        progress = attempt(&mut stack, socket.id)?;
    }
    drop(stack);
    let Progress::Wait(error) = progress else { return Ok(Reply::OK) };
    // The gateway reaches a unix socket of the host at once, and unix sockets never connect late.
    let is_bridged = matches!(name, Name::Path(_, Some(SocketFile::Host(_))));
    if !is_bridged && socket.is_nonblocking()? {
        return Err(error);
    }
    let mut stack = socket.stack()?;
    match attempt(&mut stack, socket.id)? {
        Progress::Done => return Ok(Reply::OK),
        // It failed, and another thread has taken the error.
        Progress::Renew => return Err(Errno::ECONNABORTED),
        Progress::Wait(_) => stack.wait(socket.id, waiter),
    }
    drop(stack);
    if is_bridged {
        Ok(Reply::Park { until: None })
    } else {
        socket.wait(0, libc::SO_SNDTIMEO, error)
    }
}

/// Replaces the descriptor of a socket whose `connect` failed, since that closed its pair.
fn renew(socket: &mut Socket) -> Result<()> {
    let flags = socket.call.task.descriptor_flags(socket.fd)?;
    let (id, end) = socket.stack()?.renew(socket.id, flags.contains(OFlag::O_NONBLOCK))?;
    socket.id = id;
    socket.call.set_descriptor(socket.fd, end.as_fd(), flags.contains(OFlag::O_CLOEXEC))
}

pub fn shutdown(call: &Call, fd: Fd, how: i32) -> Result<Reply> {
    let socket = Socket::of(call, fd)?;
    let (read, write) = match how {
        libc::SHUT_RD => (true, false),
        libc::SHUT_WR => (false, true),
        libc::SHUT_RDWR => (true, true),
        _ => return Err(Errno::EINVAL),
    };
    // Safe to continue: it reads no memory, and any socket swapped in is the guest's own too.
    socket.stack()?.shut_down(socket.id, read, write).map(Reply::from)
}
