//! A list whose entries go when their owners do.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub struct WeakList<T>(Mutex<Vec<Weak<Mutex<T>>>>);

impl<T> Default for WeakList<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> WeakList<T> {
    /// The entry is listed for as long as the result is kept.
    pub fn add(&self, entry: T) -> Arc<Mutex<T>> {
        let (entry, mut entries) = (Arc::new(Mutex::new(entry)), self.0.lock());
        if entries.len() == entries.capacity() {
            entries.retain(|entry| entry.strong_count() > 0);
        }
        entries.push(Arc::downgrade(&entry));
        entry
    }

    pub fn collect<U>(&self, pick: impl Fn(&T) -> Option<U>) -> Vec<U> {
        self.0.lock().iter().filter_map(|entry| pick(&entry.upgrade()?.lock())).collect()
    }
}
