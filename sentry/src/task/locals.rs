//! State that a higher layer keeps for each task or process, under a type that only it knows.
//!
//! It plays the part of Linux's security blobs: it lives and dies with its owner, so no module
//! needs a table of its own that a reused id could confuse.

use std::any::Any;
use std::sync::OnceLock;

/// At most one value of each type. A value brings its own lock.
#[derive(Default)]
pub struct Locals(OnceLock<Box<(Box<dyn Any + Send + Sync>, Locals)>>);

impl Locals {
    /// The value of type `T`, which starts as its default.
    pub fn get<T: Any + Default + Send + Sync>(&self) -> &T {
        let (value, rest) =
            &**self.0.get_or_init(|| Box::new((Box::new(T::default()), Self::default())));
        value.downcast_ref().unwrap_or_else(|| rest.get())
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;

    use super::*;

    #[test]
    fn each_type_has_one_value() {
        let locals = Locals::default();
        *locals.get::<Mutex<u8>>().lock() = 1;
        *locals.get::<Mutex<u16>>().lock() += 2;
        assert_eq!((*locals.get::<Mutex<u8>>().lock(), *locals.get::<Mutex<u16>>().lock()), (1, 2));
    }
}
