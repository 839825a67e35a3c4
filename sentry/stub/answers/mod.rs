//! The shortcut: answers a call from the sentry's table, without a trip to the sentry.
//!
//! A patched site comes here through the assembly in `arch`, on a stack of the stub's own. `None`
//! anywhere means that the real call is made. So it is after any signal or fault, which the tracer
//! sends back to the site: nothing here may have an effect that the real call would not repeat.

mod calls;
#[allow(dead_code, reason = "the sentry uses the rest")]
mod layout;
mod table;
mod walk;

use core::sync::atomic::{AtomicU64, Ordering};

pub use self::calls::NUMBERS;
use self::table::Table;
use crate::arch::Frame;

/// Where the kernel has mapped the vDSO, or 0.
pub static VDSO: AtomicU64 = AtomicU64::new(0);

/// Counts the paths whose status was found. It tells the sentry whether filling in ahead pays.
pub static HITS: AtomicU64 = AtomicU64::new(0);

fn count_hit() {
    // A lost count costs less than a locked instruction.
    HITS.store(HITS.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
}

pub unsafe extern "C" fn answer(frame: *mut Frame) {
    let Some(table) = Table::open() else { return };
    if let Some(result) = calls::answer(&table, frame).filter(|_| table.is_unchanged()) {
        (&raw mut (*frame).result).write_volatile(result);
        (&raw mut (*frame).outcome).write_volatile(crate::arch::ANSWERED);
    }
}
