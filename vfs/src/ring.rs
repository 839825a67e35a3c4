//! A bounded first-in, first-out holder, which is what bounds each of the tree's caches.
//!
//! It is sharded so that threads rarely meet. Its locks are leaves: no other is taken under them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

const SHARDS: usize = 8;

pub struct Ring<T> {
    shards: [Mutex<VecDeque<T>>; SHARDS],
    turn: AtomicUsize,
    shard_capacity: usize,
    is_stale: fn(&T) -> bool,
}

impl<T> Ring<T> {
    pub fn new(capacity: usize) -> Ring<T> {
        Ring::without_stale(capacity, |_| false)
    }

    /// A ring that drops its stale items before it takes more memory. `is_stale` may take no lock.
    pub fn without_stale(capacity: usize, is_stale: fn(&T) -> bool) -> Ring<T> {
        Ring {
            shards: std::array::from_fn(|_| Mutex::default()),
            turn: AtomicUsize::new(0),
            shard_capacity: capacity / SHARDS,
            is_stale,
        }
    }

    /// Adds `item`, and drops the oldest if the ring is full.
    pub fn hold(&self, item: T) {
        self.admit(item, |_| true);
    }

    /// Adds `item`. If the ring is full, offers the oldest items to `release`; those that it
    /// declines go to the back.
    pub fn admit(&self, item: T, release: impl Fn(&T) -> bool) {
        let shard = &self.shards[self.turn.fetch_add(1, Ordering::Relaxed) % SHARDS];
        let mut newest = Some(item);
        // More than one offer for each admission lets a ring that overflowed shrink again.
        for _ in 0..4 {
            let mut items = shard.lock();
            if items.len() == items.capacity() {
                items.retain(|item| !(self.is_stale)(item));
                let room = items.len();
                items.reserve(room);
            }
            items.extend(newest.take());
            if items.len() <= self.shard_capacity {
                return;
            }
            let oldest = items.pop_front();
            drop(items);
            newest = oldest.filter(|oldest| !release(oldest));
        }
        shard.lock().extend(newest);
    }

    pub fn take_all(&self) -> Vec<T> {
        self.shards.iter().flat_map(|shard| std::mem::take(&mut *shard.lock())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Ring;

    #[test]
    fn stays_bounded_and_keeps_what_is_in_use() {
        let ring = Ring::new(64);
        for item in 0..10_000 {
            ring.admit(item, |&old| old >= 8);
        }
        let held = ring.take_all();
        assert_eq!(held.len(), 64);
        assert!((0..8).all(|item| held.contains(&item)));
    }

    #[test]
    fn stale_items_do_not_fill_it() {
        let ring = Ring::without_stale(32_000, |&item| item >= 8);
        (0..10_000).for_each(|item| ring.hold(item));
        let held = ring.take_all();
        assert!(held.len() < 100 && (0..8).all(|item| held.contains(&item)));
    }
}
