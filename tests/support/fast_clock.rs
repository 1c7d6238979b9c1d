//! Proxies that make an nsqd's clock seem to be ahead, in its messages and in its HTTP answers.
//! nsqd reads the clock with no library call that a test could replace.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;
use std::time::{Duration, SystemTime};

use super::process::{Scratch, listener};
use super::servers::{self, Server};

type Rewrite = fn(&mut BufReader<TcpStream>, Duration) -> io::Result<Vec<u8>>;

/// An nsqd that `lookupd` lists under the ports of such proxies. Returns its listed address too.
pub fn nsqd_ahead_by(skew: Duration, scratch: &Scratch, lookupd: &Server) -> (Server, String) {
    let ((tcp, listed), (http, _)) = (listener(), listener());
    let flags = [
        format!("--lookupd-tcp-address={}", lookupd.tcp),
        format!("--broadcast-tcp-port={}", tcp.local_addr().unwrap().port()),
        format!("--broadcast-http-port={}", http.local_addr().unwrap().port()),
    ];
    let nsqd = servers::nsqd(scratch, "ahead", &flags.each_ref().map(String::as_str));
    for (listener, target, rewrite) in
        [(tcp, nsqd.tcp.clone(), frame as Rewrite), (http, nsqd.http.clone(), line)]
    {
        thread::spawn(move || {
            for client in listener.incoming() {
                relay(client?, TcpStream::connect(&target)?, rewrite, skew)?;
            }
            io::Result::Ok(())
        });
    }
    (nsqd.once_linked_to(lookupd), listed)
}

fn relay(
    mut client: TcpStream,
    server: TcpStream,
    rewrite: Rewrite,
    skew: Duration,
) -> io::Result<()> {
    [&client, &server].into_iter().try_for_each(|it| it.set_nodelay(true))?;
    let (mut requests, mut upstream) = (client.try_clone()?, server.try_clone()?);
    thread::spawn(move || {
        let _ = io::copy(&mut requests, &mut upstream);
        upstream.shutdown(Shutdown::Write)
    });
    thread::spawn(move || {
        let mut answers = BufReader::new(server);
        while rewrite(&mut answers, skew)
            .is_ok_and(|it| !it.is_empty() && client.write_all(&it).is_ok())
        {}
        client.shutdown(Shutdown::Both)
    });
    Ok(())
}

fn frame(input: &mut BufReader<TcpStream>, skew: Duration) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 4];
    input.read_exact(&mut frame)?;
    frame.resize(4 + u32::from_be_bytes(frame[..].try_into().unwrap()) as usize, 0);
    input.read_exact(&mut frame[4..])?;
    if let [_, _, _, _, 0, 0, 0, 2, rest @ ..] = &mut frame[..] {
        let timestamp = rest.first_chunk_mut().unwrap();
        *timestamp = (u64::from_be_bytes(*timestamp) + skew.as_nanos() as u64).to_be_bytes();
    }
    Ok(frame)
}

/// Or as much of one as has come, since a body ends with no line break.
fn line(input: &mut BufReader<TcpStream>, skew: Duration) -> io::Result<Vec<u8>> {
    let buffered = input.fill_buf()?;
    let line = buffered.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default().to_vec();
    input.consume(line.len());
    let date = || format!("Date: {}\r\n", httpdate::fmt_http_date(SystemTime::now() + skew));
    Ok(if line.starts_with(b"Date: ") { date().into_bytes() } else { line })
}
