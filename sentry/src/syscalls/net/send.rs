//! The calls that send. The kernel carries whatever has a fixed peer; the stack routes the rest.

use netstack::{Address as Name, Family, Kind, MAX_DATAGRAM, Marks, Network, Progress, SocketId};
use nix::Result;
use nix::errno::Errno;
use syscalls::Sysno;

use super::message::{self, Header, Item, MAX_VECTORS};
use super::socket::{Socket, peer};
use crate::abi::numbers::{register, to_usize};
use crate::abi::{Address, Fd, Pointer};
use crate::syscalls::call::Call;
use crate::task::{InjectedCall, Outcome, Reply};

/// The most descriptors that Linux passes in one message.
const MAX_RIGHTS: usize = 253;

/// Urgent data and connecting by sending have no counterpart on a socket pair.
fn check_flags(flags: i32) -> Result<()> {
    if flags & (libc::MSG_OOB | libc::MSG_FASTOPEN) == 0 { Ok(()) } else { Err(Errno::EOPNOTSUPP) }
}

pub fn sendto(
    call: &Call,
    fd: Fd,
    data: Address,
    length: usize,
    flags: i32,
    name: Address,
    name_length: i32,
) -> Result<Reply> {
    check_flags(flags)?;
    if call.task.is_injected() {
        return Ok(Reply::Continue);
    }
    let socket = Socket::of(call, fd)?;
    let name = (!name.is_null() && name_length != 0).then_some((name, name_length));
    if socket.is_routed {
        if length > MAX_DATAGRAM {
            return Err(Errno::EMSGSIZE);
        }
        let destination = socket.destination(name)?;
        return socket.send(
            &call.memory().read_bytes(data, length)?,
            destination,
            Marks::default(),
            flags,
        );
    }
    socket.stack()?.check_connected(socket.id, true)?;
    if name.is_some() && socket.description.family != Family::Unix {
        // TCP ignores a name, which a unix stream would refuse.
        let args = [register(fd.0), data.0, length as u64, register(flags)];
        return Ok(Reply::Inject(InjectedCall::blocking(Sysno::sendto, args)));
    }
    Ok(Reply::Continue)
}

pub fn sendmsg(call: &Call, fd: Fd, header: Pointer<Header>, flags: i32) -> Result<Reply> {
    check_flags(flags)?;
    if call.task.is_injected() {
        return Ok(Reply::Continue);
    }
    Socket::of(call, fd)?.send_message(header, flags)
}

/// Sends as many messages as need no waiting, or else the first.
pub fn sendmmsg(
    call: &Call,
    fd: Fd,
    first: Pointer<Header>,
    count: u32,
    flags: i32,
) -> Result<Reply> {
    check_flags(flags)?;
    let socket = Socket::of(call, fd)?;
    let count = to_usize(count.into()).min(MAX_VECTORS);
    for index in 0..count {
        let header = message::nth_header(first, index);
        let flags = if index == 0 { flags } else { flags | libc::MSG_DONTWAIT };
        let injected = match socket.send_message(header, flags) {
            Ok(Reply::Value(sent)) => {
                message::write_transferred(call.memory(), header, sent)?;
                continue;
            }
            Ok(Reply::Continue) => socket.send_natively(header, flags),
            Ok(Reply::Inject(injected)) => injected,
            other if index == 0 => return other,
            _ => return Ok(Reply::count(index)),
        };
        let then = injected.then;
        let count_it = move |task: &crate::task::Task, result: Result<i64>| {
            then(task, result);
            let noted =
                result.and_then(|sent| message::write_transferred(task.memory(), header, sent));
            let earlier = (index as u64).cast_signed();
            Outcome::Return(if index == 0 {
                noted.map(|()| 1)
            } else {
                Ok(earlier + i64::from(noted.is_ok()))
            })
        };
        return Ok(Reply::Inject(InjectedCall { then: Box::new(count_it), ..injected }));
    }
    Ok(Reply::count(count))
}

/// The address for the next datagram that the guest writes, withdrawn when this is dropped.
struct NextDestination(&'static Network, SocketId);

impl Drop for NextDestination {
    fn drop(&mut self) {
        if let Ok(mut stack) = self.0.lock() {
            stack.end_addressed_write(self.1);
        }
    }
}

fn read_marks(items: &[Item]) -> Result<Marks> {
    let mut marks = Marks::default();
    for item in items {
        let mark = match (item.level, item.kind) {
            (libc::IPPROTO_IP, libc::IP_TTL) | (libc::IPPROTO_IPV6, libc::IPV6_HOPLIMIT) => {
                &mut marks.hop_limit
            }
            (libc::IPPROTO_IP, libc::IP_TOS) | (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => {
                &mut marks.traffic_class
            }
            (libc::SOL_UDP, libc::UDP_SEGMENT) => {
                let size = <[u8; 2]>::try_from(&*item.data).map_err(|_| Errno::EINVAL)?;
                marks.segment_size = Some(u16::from_ne_bytes(size));
                continue;
            }
            (libc::SOL_UDP, _) => return Err(Errno::EINVAL),
            _ => continue,
        };
        *mark = match (&*item.data, <[u8; 4]>::try_from(&*item.data).map(i32::from_ne_bytes)) {
            (&[byte], _) if item.kind == libc::IP_TOS => Some(byte),
            (_, Ok(-1)) => None,
            (_, Ok(value)) => Some(u8::try_from(value).map_err(|_| Errno::EINVAL)?),
            _ => return Err(Errno::EINVAL),
        };
    }
    Ok(marks)
}

impl Socket<'_> {
    fn destination(&self, name: Option<(Address, i32)>) -> Result<Option<Name>> {
        name.map(|(address, length)| self.read_destination(address, length)).transpose()
    }

    fn send(
        &self,
        payload: &[u8],
        destination: Option<Name>,
        marks: Marks,
        flags: i32,
    ) -> Result<Reply> {
        let (waiter, mut stack) = (self.waiter(), self.stack()?);
        if stack.send(self.id, payload, destination.as_ref(), marks, &peer(self.call))?
            == Progress::Done
        {
            return Ok(Reply::count(payload.len()));
        }
        stack.wait(self.id, waiter);
        drop(stack);
        self.wait(flags, libc::SO_SNDTIMEO, Errno::EAGAIN)
    }

    fn send_message(&self, at: Pointer<Header>, flags: i32) -> Result<Reply> {
        let memory = self.call.memory();
        if !self.is_routed {
            self.stack()?.check_connected(self.id, true)?;
        }
        let header = memory.read(at)?;
        let mut control = header.read_control(memory)?;
        let items = message::items(&mut control)?;
        let has_rights = self.note_rights(&items)?;
        if !self.is_routed {
            return Ok(Reply::Continue);
        }
        let destination = self.destination(header.name())?;
        if has_rights
            && (self.description.family, self.description.kind) == (Family::Unix, Kind::Datagram)
        {
            return self.send_descriptors(at, destination, flags);
        }
        self.send(&header.read_payload(memory)?, destination, read_marks(&items)?, flags)
    }

    /// Keeps the files behind passed descriptors known while no task holds them. Returns whether
    /// there are any. A guest that changes the list afterwards loses only its own files.
    fn note_rights(&self, items: &[Item]) -> Result<bool> {
        let is_rights =
            |item: &&Item| (item.level, item.kind) == (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        let numbers = items
            .iter()
            .filter(is_rights)
            .flat_map(|item| item.data.as_chunks().0)
            .take(MAX_RIGHTS);
        let mut has_rights = false;
        for &number in numbers {
            has_rights = true;
            if let Ok(descriptor) = self.call.descriptor(Fd(i32::from_ne_bytes(number))) {
                // It would arrive under a number whose reads the sentry does not answer.
                if descriptor.object::<vfs::Watcher>().is_some() {
                    return Err(Errno::EINVAL);
                }
                self.call.services.files.note_sent(&descriptor);
            }
        }
        Ok(has_rights)
    }

    /// Only the task itself can send its descriptors. They come to the stack, which sends them on.
    fn send_descriptors(
        &self,
        at: Pointer<Header>,
        destination: Option<Name>,
        flags: i32,
    ) -> Result<Reply> {
        let (waiter, mut stack) = (self.waiter(), self.stack()?);
        if stack.begin_addressed_write(self.id, destination, &peer(self.call))? != Progress::Done {
            stack.wait(self.id, waiter);
            drop(stack);
            return self.wait(flags, libc::SO_SNDTIMEO, Errno::EAGAIN);
        }
        let next = NextDestination(self.call.services.network, self.id);
        Ok(Reply::Inject(self.send_natively(at, flags).then(move |_, result| {
            drop(next);
            Outcome::Return(result)
        })))
    }

    fn send_natively(&self, at: Pointer<Header>, flags: i32) -> InjectedCall {
        InjectedCall::blocking(Sysno::sendmsg, [register(self.fd.0), at.0.0, register(flags)])
    }
}
