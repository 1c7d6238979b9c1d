//! Listening sockets.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

const BACKLOG: i32 = 1024;

/// The host `::` means every address of both families, or of IPv4 on a machine without IPv6.
pub async fn listen(host: &str, port: u16) -> io::Result<TcpListener> {
    if host.parse() != Ok(Ipv6Addr::UNSPECIFIED) {
        return TcpListener::bind((host, port)).await;
    }
    let socket = bind_everywhere(Socket::new(Domain::IPV6, Type::STREAM, None), port)?;
    socket.listen(BACKLOG)?;
    socket.set_nonblocking(true)?;
    TcpListener::from_std(socket.into())
}

fn bind_everywhere(ipv6: io::Result<Socket>, port: u16) -> io::Result<Socket> {
    let bind = |socket: Socket, address: SocketAddr| {
        socket.set_reuse_address(true)?;
        socket.bind(&address.into()).map(|()| socket)
    };
    let both = ipv6.and_then(|socket| {
        // The default is a setting of the system.
        socket.set_only_v6(false)?;
        bind(socket, (Ipv6Addr::UNSPECIFIED, port).into())
    });
    match both {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => bind(
            Socket::new(Domain::IPV4, Type::STREAM, None)?,
            (Ipv4Addr::UNSPECIFIED, port).into(),
        ),
        both => both,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    // The sockets are only bound, so nothing can connect. The chart's tests use listening ones.
    #[test]
    fn every_address_means_both_families_or_ipv4_where_there_is_no_other() {
        let no_ipv6 = Err(rustix::io::Errno::AFNOSUPPORT.into());
        let address = bind_everywhere(no_ipv6, 0).unwrap().local_addr().unwrap();
        assert_eq!(address.as_socket().unwrap().ip(), Ipv4Addr::UNSPECIFIED);

        if let Ok(socket) = Socket::new(Domain::IPV6, Type::STREAM, None) {
            socket.set_only_v6(true).unwrap();
            assert!(!bind_everywhere(Ok(socket), 0).unwrap().only_v6().unwrap());
        }
    }
}
