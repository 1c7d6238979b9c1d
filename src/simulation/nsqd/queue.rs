//! The queue of a topic or a channel: memory first, and disk for what does not fit.

use std::collections::VecDeque;

use fastrand::Rng;

use crate::nsq::Message;

pub struct Queue {
    mem_queue_size: usize,
    memory: VecDeque<Message>,
    disk: Disk,
}

/// go-diskqueue. Messages reach its file at once, and its position and depth only with a sync.
#[derive(Default)]
struct Disk {
    unread: VecDeque<Message>,
    read_since_sync: Vec<Message>,
    /// A counter, which a crash leaves wrong until the queue has been read to its end.
    depth: i64,
    /// `None` until the first sync has written the metadata file.
    synced_depth: Option<i64>,
}

impl Queue {
    pub fn new(mem_queue_size: usize) -> Self {
        Self { mem_queue_size, memory: VecDeque::new(), disk: Disk::default() }
    }

    pub fn put(&mut self, message: Message) {
        if self.memory.len() < self.mem_queue_size {
            self.memory.push_back(message);
        } else {
            self.put_on_disk(message);
        }
    }

    pub fn put_on_disk(&mut self, message: Message) {
        self.disk.unread.push_back(message);
        self.disk.depth += 1;
    }

    /// Go's `select` chooses at random when both have a message.
    pub fn take(&mut self, rng: &mut Rng) -> Option<Message> {
        if self.disk.unread.is_empty() || (!self.memory.is_empty() && rng.bool()) {
            return self.memory.pop_front();
        }
        let message = self.disk.unread.pop_front()?;
        self.disk.read_since_sync.push(message.clone());
        self.disk.depth = if self.disk.unread.is_empty() { 0 } else { self.disk.depth - 1 };
        Some(message)
    }

    pub fn is_empty(&self) -> bool {
        self.memory.is_empty() && self.disk.unread.is_empty()
    }

    pub fn messages(&self) -> impl Iterator<Item = &Message> {
        self.memory.iter().chain(&self.disk.unread)
    }

    /// `depth` and `backend_depth`, as `/stats` gives them.
    pub fn depths(&self) -> (i64, i64) {
        (self.memory.len() as i64 + self.disk.depth, self.disk.depth)
    }

    pub fn is_undercounted(&self) -> bool {
        self.disk.depth < self.disk.unread.len() as i64
    }

    pub fn sync(&mut self) {
        let disk = &mut self.disk;
        if !disk.unread.is_empty() || !disk.read_since_sync.is_empty() {
            disk.synced_depth = Some(disk.depth);
            disk.read_since_sync.clear();
        }
    }

    /// On a clean exit, memory goes behind what is on disk, and `last` behind that.
    pub fn close(&mut self, last: Vec<Message>) {
        std::mem::take(&mut self.memory)
            .into_iter()
            .chain(last)
            .for_each(|it| self.put_on_disk(it));
        self.sync();
        self.disk.synced_depth = Some(self.disk.depth);
    }

    /// Returns what is lost. What was read since the last sync will be read again.
    pub fn crash(&mut self) -> Vec<Message> {
        let mut lost = Vec::from(std::mem::take(&mut self.memory));
        let disk = &mut self.disk;
        match disk.synced_depth {
            Some(depth) => {
                disk.read_since_sync.drain(..).rev().for_each(|it| disk.unread.push_front(it));
                disk.depth = depth;
            }
            None => lost.extend(std::mem::take(disk).unread),
        }
        lost
    }
}
