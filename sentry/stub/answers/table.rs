//! Reads the table. Whatever it finds counts only if [`Table::is_unchanged`] says so afterwards.

use core::slice;
use core::sync::atomic::{AtomicU64, Ordering, fence};

use super::VDSO;
use super::layout::*;
use crate::sys::{self, to_usize};

const CLOCK_MONOTONIC_COARSE: i32 = 6;

pub struct Table {
    words: *const AtomicU64,
    epoch: u64,
    now: i64,
}

/// A record's value.
#[derive(Clone, Copy)]
pub struct Value {
    start: *const u64,
    length: usize,
}

impl Value {
    pub unsafe fn word(self, index: usize) -> u64 {
        self.start.add(index).read_volatile()
    }

    /// The bytes behind so many words.
    pub unsafe fn rest(self, words: usize) -> &'static [u8] {
        slice::from_raw_parts(self.start.add(words).cast(), self.length.saturating_sub(words * 8))
    }

    pub fn status(self) -> *const Status {
        self.start.cast()
    }
}

impl Table {
    pub unsafe fn open() -> Option<Self> {
        let (start, end) = sys::image();
        let words = start + (end - start).next_multiple_of(sys::MAX_PAGE_SIZE);
        let mut table = Self { words: words as _, epoch: 0, now: 0 };
        table.epoch = table.word(EPOCH);
        if table.epoch & 1 == 0 {
            return None;
        }
        // The guest asks the clock itself, so that answers expire also while the sentry is stopped.
        let mut time = [0_i64; 2];
        let failed = match (VDSO.load(Ordering::Relaxed), table.word(CLOCK)) {
            (0, _) | (_, 0) => {
                syscall!(sys::CLOCK_GETTIME, CLOCK_MONOTONIC_COARSE, &raw mut time) != 0
            }
            (vdso, offset) => {
                let clock_gettime: extern "C" fn(i32, *mut [i64; 2]) -> i32 =
                    core::mem::transmute(vdso + offset);
                clock_gettime(CLOCK_MONOTONIC_COARSE, &raw mut time) != 0
            }
        };
        table.now = time[0] * 1000 + time[1] / 1_000_000;
        (!failed).then_some(table)
    }

    unsafe fn word(&self, index: usize) -> u64 {
        (*self.words.add(index)).load(Ordering::Acquire)
    }

    pub unsafe fn is_unchanged(&self) -> bool {
        fence(Ordering::Acquire);
        self.word(EPOCH) == self.epoch
    }

    pub unsafe fn root(&self) -> u64 {
        self.word(ROOT)
    }

    pub unsafe fn get(&self, kind: Kind, number: u64) -> Option<Value> {
        self.find(Key::new(kind, number, &[]))
    }

    pub unsafe fn find(&self, key: Key) -> Option<Value> {
        let (first, tag) = key.place();
        let place =
            (first..first + WAYS).map(|at| self.word(at)).find(|place| place >> 32 == tag)?;
        let record = to_usize(place & 0xffff_ffff);
        let lengths = self.word(record + LENGTHS);
        let name = self.words.add(record + NAME).cast::<u8>();
        let is_same = self.word(record + OWNER) == key.owner
            && to_usize(lengths & 0xffff_ffff) == key.name.len()
            && key.name.iter().enumerate().all(|(at, &byte)| name.add(at).read_volatile() == byte);
        let start = self.words.add(record + NAME + key.name.len().div_ceil(8)).cast();
        (is_same && self.now < self.word(record + EXPIRES).cast_signed())
            .then_some(Value { start, length: to_usize(lengths >> 32) & MAX_LENGTH })
    }
}
