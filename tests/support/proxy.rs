//! A TCP proxy on loopback that can cut, freeze and delay.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use super::process::listener;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Open,
    /// Closes every connection, and each new one.
    Cut,
    /// Passes nothing, and closes nothing.
    Frozen,
    Delayed(Duration),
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
    let mut buffer = vec![0; 64 << 10];
    loop {
        let read = from.read(&mut buffer).unwrap_or(0);
        let link = *shared
            .changed
            .wait_while(shared.link.lock().unwrap(), |link| *link == Some(Link::Frozen))
            .unwrap();
        if let Some(Link::Delayed(delay)) = link {
            thread::sleep(delay);
        }
        if read == 0 || to.write_all(&buffer[..read]).is_err() {
            let _ = to.shutdown(Shutdown::Write);
            return;
        }
    }
}
