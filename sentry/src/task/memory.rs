//! Copies to and from a task's memory. Anything unreadable or unwritable is EFAULT.

use std::io::{IoSlice, IoSliceMut};

use nix::Result;
use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::thread::Task;
use crate::abi::MIN_PAGE_SIZE;
use crate::abi::numbers::to_usize;
use crate::abi::{Address, GuestPath, Pointer};

const PATH_MAX: usize = 4096;
/// Nearly every path fits, so that one host call reads it.
const FIRST_READ: usize = 256;

#[derive(Clone, Copy)]
pub struct Memory<'a>(&'a Task);

impl Task {
    pub fn memory(&self) -> Memory<'_> {
        Memory(self)
    }
}

fn remote(address: Address, len: usize) -> [RemoteIoVec; 1] {
    [RemoteIoVec { base: to_usize(address.0), len }]
}

fn whole(copied: Result<usize>, wanted: usize) -> Result<()> {
    if copied == Ok(wanted) { Ok(()) } else { Err(Errno::EFAULT) }
}

impl Memory<'_> {
    pub fn read_into(self, address: Address, buffer: &mut [u8]) -> Result<()> {
        let (wanted, local) = (buffer.len(), &mut [IoSliceMut::new(buffer)]);
        whole(
            self.0.while_alive(|tid| process_vm_readv(tid, local, &remote(address, wanted))),
            wanted,
        )
    }

    /// The caller bounds `length`.
    pub fn read_bytes(self, address: Address, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read_into(address, &mut bytes).map(|()| bytes)
    }

    pub fn read<T: FromBytes + IntoBytes>(self, pointer: Pointer<T>) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read_into(pointer.0, value.as_mut_bytes()).map(|()| value)
    }

    /// The caller bounds `count`.
    pub fn read_array<T: FromBytes + IntoBytes>(
        self,
        first: Pointer<T>,
        count: usize,
    ) -> Result<Vec<T>> {
        let mut values: Vec<T> = std::iter::repeat_with(T::new_zeroed).take(count).collect();
        self.read_into(first.0, values.as_mut_slice().as_mut_bytes()).map(|()| values)
    }

    /// Reads through a pointer that may be null.
    pub fn read_optional<T: FromBytes + IntoBytes>(self, pointer: Pointer<T>) -> Result<Option<T>> {
        pointer.non_null().map(|pointer| self.read(pointer)).transpose()
    }

    pub fn read_path(self, path: GuestPath) -> Result<Vec<u8>> {
        self.read_string(path, PATH_MAX)?.ok_or(Errno::ENAMETOOLONG)
    }

    /// A C string without its NUL, or `None` if there is none within `limit` bytes.
    pub fn read_string(self, string: GuestPath, limit: usize) -> Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        while bytes.len() < limit {
            let (start, next) = (bytes.len(), string.0.offset(bytes.len()));
            // The next page may be unmapped although the string is sound.
            let on_page = MIN_PAGE_SIZE - to_usize(next.0) % MIN_PAGE_SIZE;
            let wanted = if start == 0 { FIRST_READ } else { MIN_PAGE_SIZE };
            bytes.resize(start + wanted.min(on_page).min(limit - start), 0);
            self.read_into(next, &mut bytes[start..])?;
            if let Some(length) = bytes[start..].iter().position(|&byte| byte == 0) {
                bytes.truncate(start + length);
                return Ok(Some(bytes));
            }
        }
        Ok(None)
    }

    pub fn write_bytes(self, address: Address, bytes: &[u8]) -> Result<()> {
        let (local, remote) = ([IoSlice::new(bytes)], remote(address, bytes.len()));
        whole(self.0.while_alive(|tid| process_vm_writev(tid, &local, &remote)), bytes.len())
    }

    pub fn write<T: IntoBytes + Immutable>(self, pointer: Pointer<T>, value: &T) -> Result<()> {
        self.write_bytes(pointer.0, value.as_bytes())
    }

    /// Writes through a pointer that may be null.
    pub fn write_optional<T: IntoBytes + Immutable>(
        self,
        pointer: Pointer<T>,
        value: &T,
    ) -> Result<()> {
        pointer.non_null().map_or(Ok(()), |pointer| self.write(pointer, value))
    }
}
