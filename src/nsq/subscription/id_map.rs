//! A sorted map by message ID, for IDs that mostly come and go in rising order. A B-tree alone
//! took a fifth of the router's time.

use std::collections::{BTreeMap, VecDeque};

use crate::nsq::MessageId;

/// An ID that belongs further than this from the end of the run goes into the tree.
const NEAR: usize = 32;

pub struct IdMap<V> {
    /// In rising order. A removal leaves a hole, but never at either end.
    run: VecDeque<(MessageId, Option<V>)>,
    holes: usize,
    /// No ID is both here and in the run.
    tree: BTreeMap<MessageId, V>,
}

impl<V> Default for IdMap<V> {
    fn default() -> Self {
        Self { run: VecDeque::new(), holes: 0, tree: BTreeMap::new() }
    }
}

impl<V> IdMap<V> {
    pub fn len(&self) -> usize {
        self.run.len() - self.holes + self.tree.len()
    }

    pub fn get(&self, id: MessageId) -> Option<&V> {
        self.find(id).map_or_else(|_| self.tree.get(&id), |at| self.run[at].1.as_ref())
    }

    pub fn get_mut(&mut self, id: MessageId) -> Option<&mut V> {
        match self.find(id) {
            Ok(at) => self.run[at].1.as_mut(),
            Err(_) => self.tree.get_mut(&id),
        }
    }

    /// Returns the value that it replaces.
    pub fn insert(&mut self, id: MessageId, value: V) -> Option<V> {
        match self.find(id) {
            Ok(at) => {
                self.holes -= usize::from(self.run[at].1.is_none());
                self.run[at].1.replace(value)
            }
            Err(at) if at + NEAR >= self.run.len() => {
                self.run.insert(at, (id, Some(value)));
                self.tree.remove(&id)
            }
            Err(_) => self.tree.insert(id, value),
        }
    }

    pub fn remove(&mut self, id: MessageId) -> Option<V> {
        let Ok(at) = self.find(id) else { return self.tree.remove(&id) };
        let value = self.run[at].1.take()?;
        self.holes += 1;
        let is_hole = |it: &mut (_, Option<V>)| it.1.is_none();
        while self.run.pop_front_if(is_hole).or_else(|| self.run.pop_back_if(is_hole)).is_some() {
            self.holes -= 1;
        }
        if self.holes > NEAR + self.run.len() / 4 * 3 {
            self.run.retain(|it| it.1.is_some());
            self.holes = 0;
        }
        Some(value)
    }

    /// Gives back the memory of a backlog that has gone.
    pub fn shrink(&mut self) {
        self.run.shrink_to(4 * self.run.len());
    }

    /// In rising order.
    pub fn iter_from(&self, start: MessageId) -> impl Iterator<Item = (MessageId, &V)> {
        let run = self.run.range(self.find(start).unwrap_or_else(|at| at)..);
        let mut run = run.filter_map(|(id, value)| Some((*id, value.as_ref()?))).peekable();
        let mut tree = self.tree.range(start..).map(|(&id, value)| (id, value)).peekable();
        std::iter::from_fn(move || {
            let next_in_run = run.peek().map(|it| it.0);
            tree.next_if(|it| next_in_run.is_none_or(|id| it.0 < id)).or_else(|| run.next())
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = (MessageId, &V)> {
        self.iter_from(MessageId::from([0; 16]))
    }

    /// In no order.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (MessageId, &mut V)> {
        let run = self.run.iter_mut().filter_map(|(id, value)| Some((*id, value.as_mut()?)));
        run.chain(self.tree.iter_mut().map(|(&id, value)| (id, value)))
    }

    /// Where it is in the run, or would be.
    fn find(&self, id: MessageId) -> Result<usize, usize> {
        match (self.run.front(), self.run.back()) {
            (Some(first), _) if id <= first.0 => (id == first.0).then_some(0).ok_or(0),
            (_, Some(last)) if id <= last.0 => self.run.binary_search_by_key(&id, |it| it.0),
            _ => Err(self.run.len()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{id, seeded};

    proptest! {
        #![proptest_config(seeded())]

        /// Each step inserts or removes a stretch of IDs.
        #[test]
        fn it_acts_as_a_sorted_map(steps in vec((any::<bool>(), 0..300u64, 1..200u64, 1..4usize), 1..30)) {
            let (mut map, mut model) = (IdMap::default(), BTreeMap::new());
            for (step, (inserts, start, length, stride)) in steps.into_iter().enumerate() {
                for id in (start..start + length).step_by(stride).map(id) {
                    prop_assert_eq!(map.get(id), model.get(&id));
                    match inserts {
                        true => prop_assert_eq!(map.insert(id, step), model.insert(id, step)),
                        false => prop_assert_eq!(map.remove(id), model.remove(&id)),
                    }
                }
                prop_assert!(map.iter_from(id(length)).eq(model.range(id(length)..).map(|(&id, it)| (id, it))));
                prop_assert_eq!([map.len(), map.iter_mut().count()], [model.len(); 2]);
            }
        }
    }
}
