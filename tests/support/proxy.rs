//! A TCP proxy on loopback that can cut, freeze, delay and throttle.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use super::process::listener;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Open,
    /// Closes every connection, and each new one.
    Cut,
    /// Passes nothing, and closes nothing.
    Frozen,
    /// In each direction.
    Delayed(Duration),
    /// For each direction of each connection.
    Slow {
        bytes_per_second: u32,
    },
}

struct Shared {
    /// `None` once the proxy is dropped.
    link: Mutex<Option<Link>>,
    changed: Condvar,
    sockets: Mutex<Vec<TcpStream>>,
}

pub struct Proxy {
    pub address: String,
    shared: Arc<Shared>,
}

impl Proxy {
    pub fn to(target: &str) -> Self {
        let (listener, address) = listener();
        let shared = Arc::new(Shared {
            link: Some(Link::Open).into(),
            changed: Condvar::new(),
            sockets: Mutex::default(),
        });
        let (state, target) = (Arc::clone(&shared), target.to_owned());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(link) = *state.link.lock().unwrap() else { return };
                let Some(Ok(server)) = (link != Link::Cut).then(|| TcpStream::connect(&target))
                else {
                    continue;
                };
                state.sockets.lock().unwrap().retain(|socket| socket.peer_addr().is_ok());
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let _ = to.set_nodelay(true);
                    state.sockets.lock().unwrap().push(from.try_clone().unwrap());
                    let (state, from, to) =
                        (Arc::clone(&state), from.try_clone().unwrap(), to.try_clone().unwrap());
                    thread::spawn(move || pump(&state, from, to));
                }
            }
        });
        Self { address, shared }
    }

    pub fn set(&self, link: Link) {
        *self.shared.link.lock().unwrap() = Some(link);
        if link == Link::Cut {
            self.shared
                .sockets
                .lock()
                .unwrap()
                .drain(..)
                .for_each(|socket| _ = socket.shutdown(Shutdown::Both));
        }
        self.shared.changed.notify_all();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.set(Link::Cut);
        *self.shared.link.lock().unwrap() = None;
        // Wakes the accepting thread, so that it ends.
        let _ = TcpStream::connect(&self.address);
    }
}

fn pump(shared: &Shared, mut from: TcpStream, mut to: TcpStream) {
    let (mut buffer, mut delayed) = (vec![0; 64 << 10], None);
    loop {
        let read = from.read(&mut buffer).unwrap_or(0);
        let link = *shared
            .changed
            .wait_while(shared.link.lock().unwrap(), |link| *link == Some(Link::Frozen))
            .unwrap();
        let mut due = Instant::now();
        match link {
            Some(Link::Delayed(delay)) => {
                due += delay;
                delayed.get_or_insert_with(|| write_when_due(to.try_clone().unwrap()));
            }
            Some(Link::Slow { bytes_per_second }) => {
                thread::sleep(Duration::from_secs(read as u64) / bytes_per_second)
            }
            _ => {}
        }
        let is_open = match &delayed {
            Some(queue) => queue.send((due, buffer[..read].to_vec())).is_ok() && read > 0,
            None => pass_on(&buffer[..read], &mut to),
        };
        if !is_open {
            return;
        }
    }
}

/// On a thread of its own, so that the delays of one chunk and the next overlap.
fn write_when_due(mut to: TcpStream) -> Sender<(Instant, Vec<u8>)> {
    let (queue, chunks) = channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        chunks.into_iter().all(|(due, chunk)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            pass_on(&chunk, &mut to)
        })
    });
    queue
}

/// An empty chunk is the end. Returns whether more can follow.
fn pass_on(chunk: &[u8], to: &mut TcpStream) -> bool {
    let is_open = !chunk.is_empty() && to.write_all(chunk).is_ok();
    if !is_open {
        let _ = to.shutdown(Shutdown::Write);
    }
    is_open
}
