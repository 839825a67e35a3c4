//! The conversions that registers need. Each says what it drops, which `as` does not.

/// The low half of a register, as the kernel reads an `unsigned int` argument.
#[expect(clippy::cast_possible_truncation)]
pub const fn low_u32(register: u64) -> u32 {
    register as u32
}

/// The low half of a register, as the kernel reads an `int` argument.
pub const fn low_i32(register: u64) -> i32 {
    low_u32(register).cast_signed()
}

/// Lossless, since usrun runs only on 64-bit machines.
#[expect(clippy::cast_possible_truncation)]
pub const fn to_usize(value: u64) -> usize {
    value as usize
}

/// An `int` as a register holds it.
pub const fn register(value: i32) -> u64 {
    (value as i64).cast_unsigned()
}
