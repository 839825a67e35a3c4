//! Decodes a register as an argument's type, and describes it for `--strace`.

use crate::abi::numbers::{low_i32, low_u32, to_usize};
use crate::abi::{Address, AtFlags, Fd, GuestPath, Mode, Pointer};
use crate::task::Memory;

/// A value that one register holds.
pub trait Argument: Sized + 'static {
    fn decode(register: u64) -> Self;
    /// For `--strace`. Never contains a control character.
    fn describe(self, memory: Memory) -> String;
}

macro_rules! number_arguments {
    ($($type:ty: $decode:expr, $format:literal;)*) => {$(
        impl Argument for $type {
            fn decode(register: u64) -> Self {
                $decode(register)
            }

            fn describe(self, _: Memory) -> String {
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

            fn describe(self, _: Memory) -> String {
                let mut text = String::new();
                _ = bitflags::parser::to_writer(&self, &mut text);
                if text.is_empty() { "0".into() } else { text.replace(' ', "") }
            }
        }
    )*};
}

flag_arguments!(nix::fcntl::OFlag, nix::unistd::AccessFlags, AtFlags);

impl Argument for Address {
    fn decode(register: u64) -> Self {
        Self(register)
    }

    fn describe(self, _: Memory) -> String {
        if self.is_null() { "NULL".into() } else { format!("{:#x}", self.0) }
    }
}

impl<T: 'static> Argument for Pointer<T> {
    fn decode(register: u64) -> Self {
        Address(register).cast()
    }

    fn describe(self, memory: Memory) -> String {
        self.0.describe(memory)
    }
}

impl Argument for GuestPath {
    fn decode(register: u64) -> Self {
        Self(Address(register))
    }

    fn describe(self, memory: Memory) -> String {
        match memory.read_path(self) {
            Ok(path) => format!("\"{}\"", path.escape_ascii()),
            Err(_) => self.0.describe(memory),
        }
    }
}

impl Argument for Fd {
    fn decode(register: u64) -> Self {
        Self(low_i32(register))
    }

    fn describe(self, _: Memory) -> String {
        if self == Self::CWD { "AT_FDCWD".into() } else { self.0.to_string() }
    }
}

impl Argument for Mode {
    fn decode(register: u64) -> Self {
        Self(low_u32(register) & 0xffff)
    }

    fn describe(self, _: Memory) -> String {
        format!("0{:o}", self.0)
    }
}
