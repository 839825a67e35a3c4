//! Things that are costly to make, made ahead on another thread once they are in demand.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

const CAPACITY: usize = 64;

/// Holds up to 64 items. It stays empty until 32 have been asked for.
pub struct Pool<T> {
    items: Mutex<VecDeque<T>>,
    /// How many were asked for since the last refill.
    demand: AtomicUsize,
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self { items: Mutex::default(), demand: AtomicUsize::new(0) }
    }
}

impl<T> Pool<T> {
    /// The oldest item. If there is none, the caller makes its own.
    pub fn take(&self) -> Option<T> {
        self.demand.fetch_add(1, Relaxed);
        self.items.lock().pop_front()
    }

    /// Whether [`Self::refill`] has work to do.
    pub fn is_low(&self) -> bool {
        self.demand.load(Relaxed) >= CAPACITY / 2
    }

    /// If the pool is low, replaces what was taken, until `make` fails. One thread calls this.
    pub fn refill(&self, make: impl FnMut() -> Option<T>) {
        if self.is_low() {
            self.demand.store(0, Relaxed);
            let missing = CAPACITY - self.items.lock().len();
            std::iter::from_fn(make)
                .take(missing)
                .for_each(|item| self.items.lock().push_back(item));
        }
    }

    /// Empties the pool.
    pub fn take_all(&self) -> VecDeque<T> {
        std::mem::take(&mut self.items.lock())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_fills_only_on_demand_and_within_its_bound() {
        let (pool, mut numbers) = (Pool::default(), 0..);
        for _ in 0..CAPACITY / 2 {
            pool.refill(|| numbers.next());
            assert_eq!(pool.take(), None);
        }
        for expected in 0..1000 {
            pool.refill(|| numbers.next());
            assert_eq!(pool.take(), Some(expected));
        }
        assert!(pool.take_all().len() < CAPACITY);
    }
}
