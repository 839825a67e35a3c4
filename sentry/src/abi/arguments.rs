//! The types of syscall arguments. An address is never dereferenced, only copied through.

use std::marker::PhantomData;

use nix::Result;
use nix::errno::Errno;

/// An address in the guest, of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(pub u64);

impl Address {
    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    /// Wraps around; such an address faults when it is used.
    pub fn offset(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }

    pub fn cast<T>(self) -> Pointer<T> {
        Pointer(self, PhantomData)
    }
}

/// An address in the guest, of a `T`.
pub struct Pointer<T>(pub Address, PhantomData<fn() -> T>);

impl<T> Pointer<T> {
    pub fn non_null(self) -> Option<Self> {
        (!self.0.is_null()).then_some(self)
    }
}

impl<T> Clone for Pointer<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Pointer<T> {}

/// An address in the guest, of a path or another C string.
#[derive(Clone, Copy, Debug)]
pub struct GuestPath(pub Address);

/// A descriptor number of the guest's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fd(pub i32);

impl Fd {
    /// The working directory, where a call takes a directory's descriptor.
    pub const CWD: Self = Self(libc::AT_FDCWD);
}

/// Permission bits, and for `mknod` a file type.
#[derive(Clone, Copy, Debug)]
pub struct Mode(pub u32);

bitflags::bitflags! {
    /// The flags of the `*at` calls.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct AtFlags: i32 {
        const AT_SYMLINK_NOFOLLOW = libc::AT_SYMLINK_NOFOLLOW;
        const AT_SYMLINK_FOLLOW = libc::AT_SYMLINK_FOLLOW;
        const AT_EMPTY_PATH = libc::AT_EMPTY_PATH;
        const AT_NO_AUTOMOUNT = libc::AT_NO_AUTOMOUNT;
        const AT_STATX_SYNC_TYPE = libc::AT_STATX_SYNC_TYPE;
        const AT_REMOVEDIR = libc::AT_REMOVEDIR;
        const AT_EACCESS = libc::AT_EACCESS;
    }
}

impl AtFlags {
    /// What the calls that act on an existing file all take.
    pub const LOOKUP: Self = Self::AT_SYMLINK_NOFOLLOW.union(Self::AT_EMPTY_PATH);

    /// EINVAL if any other flag is set.
    pub fn only(self, allowed: Self) -> Result<Self> {
        if allowed.contains(self) { Ok(self) } else { Err(Errno::EINVAL) }
    }
}

/// The commands of `fcntl` that libc's crate lacks.
pub const F_SETSIG: i32 = 10;
pub const F_GETSIG: i32 = 11;
