//! `struct msghdr` and its ancillary data.

use std::mem::offset_of;

use netstack::Control;
use nix::Result;
use nix::errno::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::addresses::Out;
use crate::abi::numbers::{low_u32, to_usize};
use crate::abi::{Address, Pointer};
use crate::task::Memory;

pub const MAX_VECTORS: usize = 1024;
/// Linux's default `optmem_max`.
const MAX_CONTROL: u64 = 131_072;
const CONTROL_HEADER: usize = size_of::<libc::cmsghdr>();

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    name: u64,
    name_length: i32,
    _padding: i32,
    vectors: u64,
    vector_count: u64,
    control: u64,
    control_length: u64,
    flags: i32,
    _end_padding: i32,
}

/// The address of an element of an array of `struct mmsghdr`, each of which begins with a header.
pub fn nth_header(first: Pointer<Header>, index: usize) -> Pointer<Header> {
    first.0.offset(index * size_of::<libc::mmsghdr>()).cast()
}

/// Fills in the `msg_len` that follows a header.
pub fn write_transferred(memory: Memory, header: Pointer<Header>, count: i64) -> Result<()> {
    memory.write(header.0.offset(size_of::<Header>()).cast(), &low_u32(count.cast_unsigned()))
}

/// One ancillary message, where it lies among others.
pub struct Item<'a> {
    pub level: i32,
    pub kind: i32,
    pub data: &'a mut [u8],
}

pub fn items(mut bytes: &mut [u8]) -> Result<Vec<Item<'_>>> {
    let mut items = Vec::new();
    while let Ok(([length, kinds], _)) = <[u64; 2]>::read_from_prefix(bytes) {
        let [level, kind]: [i32; 2] = zerocopy::transmute!(kinds);
        let length = to_usize(length);
        if !(CONTROL_HEADER..=bytes.len()).contains(&length) {
            return Err(Errno::EINVAL);
        }
        let (item, rest) = bytes.split_at_mut(length.next_multiple_of(8).min(bytes.len()));
        items.push(Item { level, kind, data: &mut item[CONTROL_HEADER..length] });
        bytes = rest;
    }
    Ok(items)
}

impl Header {
    /// The name that a sender gave, if any, and its length.
    pub fn name(&self) -> Option<(Address, i32)> {
        (self.name != 0 && self.name_length != 0)
            .then_some((Address(self.name), self.name_length.min(128)))
    }

    /// Where a receiver wants the sender's name, given where this header lies.
    pub(super) fn name_out(&self, at: Pointer<Header>) -> Result<Option<Out>> {
        let length = at.0.offset(offset_of!(Header, name_length)).cast();
        (self.name != 0)
            .then(|| Out::with_room(Address(self.name), length, self.name_length))
            .transpose()
    }

    pub fn read_payload(&self, memory: Memory) -> Result<Vec<u8>> {
        let count = Some(to_usize(self.vector_count)).filter(|&count| count <= MAX_VECTORS);
        let mut payload = Vec::new();
        for [start, length] in memory
            .read_array::<[u64; 2]>(Address(self.vectors).cast(), count.ok_or(Errno::EMSGSIZE)?)?
        {
            if to_usize(length) > netstack::MAX_DATAGRAM - payload.len() {
                return Err(Errno::EMSGSIZE);
            }
            payload.extend(memory.read_bytes(Address(start), to_usize(length))?);
        }
        Ok(payload)
    }

    pub fn read_control(&self, memory: Memory) -> Result<Vec<u8>> {
        if self.control_length > MAX_CONTROL {
            return Err(Errno::ENOBUFS);
        }
        memory.read_bytes(Address(self.control), to_usize(self.control_length))
    }

    /// Amends the ancillary data that the kernel has written for this header, which was read
    /// before that: names the true sender, and adds `controls` as far as they fit.
    pub fn amend_control(
        &self,
        memory: Memory,
        at: Pointer<Header>,
        sender: Option<&[u8]>,
        controls: &[Control],
    ) -> Result<()> {
        if controls.is_empty() && (sender.is_none() || self.control_length == 0) {
            return Ok(());
        }
        let mut now = Header { control: self.control, ..memory.read(at)? };
        let mut bytes = now.read_control(memory)?;
        for item in items(&mut bytes)? {
            if let (libc::SOL_SOCKET, libc::SCM_CREDENTIALS, Some(sender)) =
                (item.level, item.kind, sender)
            {
                item.data.iter_mut().zip(sender).for_each(|(byte, new)| *byte = *new);
            }
        }
        let room = if self.control == 0 { 0 } else { to_usize(self.control_length) };
        for control in controls {
            let (left, wanted) =
                (room.saturating_sub(bytes.len()), CONTROL_HEADER + control.data.len());
            if left < wanted {
                now.flags |= libc::MSG_CTRUNC;
            }
            if left >= CONTROL_HEADER {
                let length = wanted.min(left);
                bytes
                    .extend([length.as_bytes(), [control.level, control.kind].as_bytes()].concat());
                bytes.extend(&control.data[..length - CONTROL_HEADER]);
                bytes.resize(bytes.len().next_multiple_of(8).min(room), 0);
            }
        }
        memory.write_bytes(Address(self.control), &bytes)?;
        memory.write(at, &Header { control_length: bytes.len() as u64, ..now })
    }
}
