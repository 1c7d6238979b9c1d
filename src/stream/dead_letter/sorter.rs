//! Sorts more rows of numbers than fit in memory: runs of them go to a spool, and are merged.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use anyhow::Result;
use tokio::task::spawn_blocking;

use super::spool::{Span, Spool};

const ROWS_PER_RUN: usize = 1 << 15;
const ROWS_PER_READ: usize = 128;

#[derive(Default)]
pub struct Sorter<const N: usize> {
    spool: Spool,
    runs: Vec<Span>,
    unsorted: Vec<[u64; N]>,
}

impl<const N: usize> Sorter<N> {
    pub async fn push(&mut self, row: [u64; N]) -> Result<()> {
        self.unsorted.push(row);
        if self.unsorted.len() >= ROWS_PER_RUN {
            self.write_run().await?;
        }
        Ok(())
    }

    /// A failure, or being dropped, loses no row.
    async fn write_run(&mut self) -> Result<()> {
        let mut rows = self.unsorted.clone();
        let encode = move || {
            rows.sort_unstable();
            rows.as_flattened().iter().map(|it| it.to_ne_bytes()).collect::<Vec<_>>()
        };
        let run = spawn_blocking(encode).await?;
        self.runs.push(self.spool.append(run.as_flattened()).await?);
        self.unsorted.clear();
        Ok(())
    }

    /// Of the rows whose first `key_length` numbers are the same, only one is kept.
    pub async fn sorted(mut self, key_length: usize) -> Result<Sorted<N>> {
        self.write_run().await?;
        let runs = Vec::from_iter(self.runs.into_iter().map(|unread| (unread, VecDeque::new())));
        let mut sorted = Sorted { spool: self.spool, runs, heads: BinaryHeap::new(), key_length };
        for run in 0..sorted.runs.len() {
            sorted.advance(run).await?;
        }
        Ok(sorted)
    }
}

pub struct Sorted<const N: usize> {
    spool: Spool,
    /// The part of each that is unread, and the rows that were read ahead.
    runs: Vec<(Span, VecDeque<[u64; N]>)>,
    /// The lowest row of each run.
    heads: BinaryHeap<Reverse<([u64; N], usize)>>,
    key_length: usize,
}

impl<const N: usize> Sorted<N> {
    pub fn peek(&self) -> Option<[u64; N]> {
        self.heads.peek().map(|&Reverse((row, _))| row)
    }

    pub async fn next(&mut self) -> Result<Option<[u64; N]>> {
        let Some(lowest) = self.peek() else { return Ok(None) };
        while let Some(&Reverse((row, run))) = self.heads.peek()
            && row[..self.key_length] == lowest[..self.key_length]
        {
            self.heads.pop();
            self.advance(run).await?;
        }
        Ok(Some(lowest))
    }

    async fn advance(&mut self, run: usize) -> Result<()> {
        let (unread, rows) = &mut self.runs[run];
        if rows.is_empty() && unread.length > 0 {
            let length = unread.length.min((ROWS_PER_READ * size_of::<[u64; N]>()) as u64);
            let bytes = self.spool.read(vec![Span { length, ..*unread }]).await?.concat();
            let numbers =
                Vec::from_iter(bytes.as_chunks().0.iter().map(|it| u64::from_ne_bytes(*it)));
            rows.extend(numbers.as_chunks::<N>().0);
            *unread = Span { offset: unread.offset + length, length: unread.length - length };
        }
        self.heads.extend(rows.pop_front().map(|row| Reverse((row, run))));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn rows_from_several_runs_come_in_order_and_each_key_once() {
        const KEYS: u64 = 50_000;
        // Wide enough for the spool to need its file.
        let mut sorter = Sorter::<8>::default();
        for n in 0..2 * KEYS {
            sorter.push([n * 7919 % KEYS, n, 0, 0, 0, 0, 0, 0]).await.unwrap();
        }
        let mut sorted = sorter.sorted(1).await.unwrap();
        for key in 0..KEYS {
            let [found, n, ..] = sorted.next().await.unwrap().unwrap();
            assert_eq!((found, n * 7919 % KEYS), (key, key));
        }
        assert_eq!(sorted.next().await.unwrap(), None);
    }
}
