//! Socket addresses on their way from and to the guest.

use netstack::{Address as Name, SocketFile};
use nix::Result;
use nix::errno::Errno;
use nix::unistd::AccessFlags;
use vfs::{Kind, Node};

use super::socket::Socket;
use crate::abi::numbers::low_i32;
use crate::abi::{Address, Fd, Pointer};
use crate::syscalls::call::Call;
use crate::task::{Memory, Reply};

/// The size of `struct sockaddr_storage`.
const MAX_LENGTH: usize = 128;

impl Socket<'_> {
    pub(super) fn read_name(&self, address: Address, length: i32) -> Result<Name> {
        let length = usize::try_from(length).ok().filter(|&length| length <= MAX_LENGTH);
        let bytes = self.call.memory().read_bytes(address, length.ok_or(Errno::EINVAL)?)?;
        Name::decode(self.description.family, &bytes)
    }

    /// Reads the name of another socket, and looks it up if it is a path.
    pub(super) fn read_destination(&self, address: Address, length: i32) -> Result<Name> {
        let mut name = self.read_name(address, length)?;
        if let Name::Path(path, file) = &mut name {
            *file = Some(find_file(self.call, path)?);
        }
        Ok(name)
    }
}

fn find_file(call: &Call, path: &[u8]) -> Result<SocketFile> {
    let node = call.files().follow_path(call, path)?;
    call.vfs().access(&call.caller(), &node, AccessFlags::W_OK)?;
    if node.kind() != Kind::Socket {
        return Err(Errno::ECONNREFUSED);
    }
    if node.host_file().is_none() {
        return file_id(call, &node);
    }
    // Only an index goes to the gateway, so moving files about cannot lead to another socket.
    let place = call.vfs().path_of(&node).bytes;
    let allowed = &call.services.network.config().host_sockets;
    allowed.iter().position(|path| *path == place).map(SocketFile::Host).ok_or(Errno::ECONNREFUSED)
}

pub(super) fn file_id(call: &Call, node: &Node) -> Result<SocketFile> {
    call.vfs().stat(node).map(|stat| SocketFile::Guest(stat.dev, stat.ino))
}

/// A buffer of the guest's whose length is both an argument and a result.
#[derive(Clone, Copy)]
pub(super) struct Out {
    buffer: Address,
    length: Pointer<i32>,
    pub room: usize,
}

impl Out {
    pub fn read(memory: Memory, buffer: Address, length: Pointer<i32>) -> Result<Self> {
        Self::with_room(buffer, length, memory.read(length)?)
    }

    pub fn with_room(buffer: Address, length: Pointer<i32>, room: i32) -> Result<Self> {
        Ok(Self { buffer, length, room: usize::try_from(room).map_err(|_| Errno::EINVAL)? })
    }

    /// As [`Self::read`], where the guest need not ask.
    pub fn optional(memory: Memory, buffer: Address, length: Pointer<i32>) -> Result<Option<Self>> {
        (!buffer.is_null()).then(|| Self::read(memory, buffer, length)).transpose()
    }

    /// Writes what fits of `bytes`, and their whole length.
    pub fn write(self, memory: Memory, bytes: &[u8]) -> Result<()> {
        memory.write_bytes(self.buffer, &bytes[..bytes.len().min(self.room)])?;
        memory.write(self.length, &low_i32(bytes.len() as u64))
    }
}

pub fn getsockname(call: &Call, fd: Fd, address: Address, length: Pointer<i32>) -> Result<Reply> {
    report(call, fd, address, length, netstack::Stack::local_address)
}

pub fn getpeername(call: &Call, fd: Fd, address: Address, length: Pointer<i32>) -> Result<Reply> {
    report(call, fd, address, length, netstack::Stack::remote_address)
}

fn report(
    call: &Call,
    fd: Fd,
    address: Address,
    length: Pointer<i32>,
    which: fn(&mut netstack::Stack, netstack::SocketId) -> Result<Name>,
) -> Result<Reply> {
    let socket = Socket::of(call, fd)?;
    let name = which(&mut *socket.stack()?, socket.id)?.encode(socket.description.family);
    Out::read(call.memory(), address, length)?.write(call.memory(), &name)?;
    Ok(Reply::OK)
}
