//! Writes the table. [`super::layout`] has its form.
//!
//! The sentry reads its own index and expiry times here, and decides by them only what to publish.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use parking_lot::Mutex;

use super::layout::*;
use crate::abi::numbers::to_usize;

pub struct Table {
    words: &'static [AtomicU64],
    /// Counts the openings. 0 while it is closed.
    opening: AtomicU64,
    space: Mutex<Space>,
}

#[derive(Default)]
struct Space {
    epoch: u64,
    /// The first free word, and the first that has never been used.
    top: usize,
    unused: usize,
}

/// One of the times that the table is open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Opening(u64);

impl Table {
    /// `words` are [`TABLE_WORDS`] zeros. None of them is touched before it is opened.
    pub fn new(words: &'static [AtomicU64]) -> Self {
        Self { words, opening: 0.into(), space: Mutex::default() }
    }

    pub fn opening(&self) -> Option<Opening> {
        Some(self.opening.load(SeqCst)).filter(|&count| count != 0).map(Opening)
    }

    pub fn open(&self, root: u64, clock: u64) {
        let mut space = self.space.lock();
        self.words[ROOT].store(root, Relaxed);
        self.words[CLOCK].store(clock, Relaxed);
        space.top = RECORDS;
        self.next_epoch(&mut space);
        self.opening.store(space.epoch, SeqCst);
    }

    /// Erases all that it holds. It must be open.
    pub fn close(&self) {
        let mut space = self.space.lock();
        self.next_epoch(&mut space);
        self.opening.store(0, SeqCst);
        let used = std::mem::take(&mut space.unused).max(RECORDS);
        self.erase(ROOT..used);
    }

    fn next_epoch(&self, space: &mut Space) {
        space.epoch += 1;
        self.words[EPOCH].store(space.epoch, SeqCst);
        fence(SeqCst);
    }

    fn erase(&self, words: std::ops::Range<usize>) {
        self.words[words].iter().for_each(|word| word.store(0, Relaxed));
    }

    fn places(&self, key: Key) -> (&[AtomicU64], u64) {
        let (first, tag) = key.place();
        (&self.words[first..first + WAYS], tag)
    }

    /// It may take another key's record for this one's, which only costs an answer.
    pub fn has(&self, key: Key, now: i64) -> bool {
        let (places, tag) = self.places(key);
        let place = places.iter().map(|place| place.load(Relaxed)).find(|place| place >> 32 == tag);
        let expires = place.and_then(|it| self.words.get(to_usize(it & 0xffff_ffff) + EXPIRES));
        expires.is_some_and(|expires| now < expires.load(Relaxed).cast_signed())
    }

    /// The caller keeps anyone from publishing the same key meanwhile.
    pub fn withdraw(&self, key: Key) {
        if self.opening().is_some() {
            let (places, tag) = self.places(key);
            let place = places.iter().find(|place| place.load(Relaxed) >> 32 == tag);
            place.inspect(|place| place.store(0, SeqCst));
        }
    }

    /// The value is `head` and then `rest`. One that is too long is left out.
    pub fn publish(&self, opening: Opening, key: Key, expires: i64, head: &[u64], rest: &[u8]) {
        let length = size_of_val(head) + rest.len();
        if length.max(key.name.len()) > MAX_LENGTH {
            return self.withdraw(key);
        }
        let size = NAME + key.name.len().div_ceil(8) + length.div_ceil(8);
        let mut space = self.space.lock();
        if self.opening() != Some(opening) {
            return;
        } else if space.top + size > RECORDS_END {
            self.next_epoch(&mut space);
            self.erase(INDEX..RECORDS);
            space.top = RECORDS;
            self.next_epoch(&mut space);
        }
        let record = space.top;
        space.top += size;
        space.unused = space.unused.max(space.top);

        let mut fixed = [0; NAME];
        (fixed[OWNER], fixed[EXPIRES]) = (key.owner, expires.cast_unsigned());
        fixed[LENGTHS] = (length as u64) << 32 | key.name.len() as u64;
        let values = fixed.into_iter().chain(words_of(key.name));
        let values = values.chain(head.iter().copied()).chain(words_of(rest));
        let mut at = record;
        values.for_each(|value| {
            self.words[at].store(value, Relaxed);
            at += 1;
        });

        // The key's own place, or else a free one, or else that of the oldest record.
        let (places, tag) = self.places(key);
        let rank = |place: &&AtomicU64| match place.load(Relaxed) {
            held if held >> 32 == tag => 0,
            held => 1 + (held & 0xffff_ffff),
        };
        let place = places.iter().min_by_key(rank);
        place.inspect(|place| place.store(tag << 32 | record as u64, Release));
    }
}

fn words_of(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let (whole, rest) = bytes.as_chunks();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    whole.iter().copied().chain((!rest.is_empty()).then_some(last)).map(u64::from_ne_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open_table() -> (Table, Opening) {
        let table = Table::new(Vec::from_iter((0..TABLE_WORDS).map(|_| 0.into())).leak());
        table.open(1, 2);
        let opening = table.opening().unwrap();
        (table, opening)
    }

    fn key(number: u64) -> Key<'static> {
        Key::new(Kind::Name, number, b"a name")
    }

    #[test]
    fn a_record_stands_until_it_expires_or_is_withdrawn() {
        let (table, opening) = open_table();
        table.publish(opening, key(1), 10, &[3], b"old");
        table.publish(opening, key(1), 20, &[4], b"new");
        assert!(table.has(key(1), 19) && !table.has(key(1), 20) && !table.has(key(2), 0));
        table.withdraw(key(1));
        assert!(!table.has(key(1), 0));
    }

    #[test]
    fn a_full_table_starts_a_new_epoch_without_its_old_records() {
        let (table, opening) = open_table();
        table.publish(opening, key(0), 10, &[], &[]);
        (1..100).for_each(|number| table.publish(opening, key(number), 10, &[], &[7; 60_000]));
        assert_eq!(table.words[EPOCH].load(Relaxed), 3);
        assert!(table.has(key(99), 0) && !table.has(key(0), 0));
    }

    #[test]
    fn closing_leaves_nothing_and_takes_nothing_that_was_found_before() {
        let (table, opening) = open_table();
        (0..100).for_each(|number| table.publish(opening, key(number), 10, &[], &[7; 60_000]));
        table.close();
        assert!(table.words[EPOCH + 1..].iter().all(|word| word.load(Relaxed) == 0));
        table.open(1, 2);
        table.publish(opening, key(1), 10, &[], &[]);
        assert!(!table.has(key(1), 0));
    }
}
