//! The types of syscall arguments. An address is never dereferenced: [`crate::tasks::Memory`]
//! copies through it.

use std::marker::PhantomData;

use super::Call;
use crate::abi::numbers::{low_i32, low_u32, to_usize};

/// A value that one register holds.
pub trait Argument: Sized + 'static {
    fn decode(register: u64) -> Self;
    /// For `--strace`. Never contains a control character.
    fn describe(self, call: &Call) -> String;
}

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

macro_rules! number_arguments {
    ($($type:ty: $decode:expr, $format:literal;)*) => {$(
        impl Argument for $type {
            fn decode(register: u64) -> Self {
                $decode(register)
            }

            fn describe(self, _: &Call) -> String {
                format!($format, self)
            }
        }
    )*};
}

number_arguments! {
    i32: low_i32, "{}";
    u32: low_u32, "{}";
    i64: u64::cast_signed, "{}";
    u64: std::convert::identity, "{:#x}";
    usize: to_usize, "{}";
}

/// Flags keep their unknown bits, for the handler to refuse or ignore as Linux does.
macro_rules! flag_arguments {
    ($($type:ty),*) => {$(
        impl Argument for $type {
            fn decode(register: u64) -> Self {
                Self::from_bits_retain(low_i32(register))
            }

            fn describe(self, _: &Call) -> String {
                let mut text = String::new();
                _ = bitflags::parser::to_writer(&self, &mut text);
                if text.is_empty() { "0".into() } else { text.replace(' ', "") }
            }
        }
    )*};
}

flag_arguments!(nix::fcntl::OFlag, nix::unistd::AccessFlags, super::AtFlags);

impl Argument for Address {
    fn decode(register: u64) -> Self {
        Self(register)
    }

    fn describe(self, _: &Call) -> String {
        if self.is_null() { "NULL".into() } else { format!("{:#x}", self.0) }
    }
}

impl<T: 'static> Argument for Pointer<T> {
    fn decode(register: u64) -> Self {
        Address(register).cast()
    }

    fn describe(self, call: &Call) -> String {
        self.0.describe(call)
    }
}

impl Argument for GuestPath {
    fn decode(register: u64) -> Self {
        Self(Address(register))
    }

    fn describe(self, call: &Call) -> String {
        match call.memory().read_path(self) {
            Ok(path) => format!("\"{}\"", path.escape_ascii()),
            Err(_) => self.0.describe(call),
        }
    }
}

impl Argument for Fd {
    fn decode(register: u64) -> Self {
        Self(low_i32(register))
    }

    fn describe(self, _: &Call) -> String {
        if self == Self::CWD { "AT_FDCWD".into() } else { self.0.to_string() }
    }
}

impl Argument for Mode {
    fn decode(register: u64) -> Self {
        Self(low_u32(register) & 0xffff)
    }

    fn describe(self, _: &Call) -> String {
        format!("0{:o}", self.0)
    }
}
