//! Turns a destination that the guest named into a connected socket, if the policy allows it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use socket2::{Domain, Protocol, SockRef, Socket, TcpKeepalive, Type};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::JoinSet;

use super::{Activity, Reason, Shared, dns};
use netstack::Transport;
use netstack::{GATEWAY_V4, GATEWAY_V6};

/// How long one address is tried alone before the next joins in, as RFC 8305 advises.
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const KEEPALIVE: Duration = Duration::from_secs(60);
const DNS_PORT: u16 = 53;

/// Gives the socket, and the name that it was dialled for.
pub(super) async fn dial(
    shared: &Arc<Shared>,
    id: u64,
    transport: Transport,
    address: SocketAddr,
) -> io::Result<(OwnedFd, Option<String>)> {
    let ip = address.ip().to_canonical();
    if ip == GATEWAY_V4 || ip == GATEWAY_V6 {
        return match address.port() {
            DNS_PORT => Ok((dns::open(shared.clone(), transport)?, None)),
            _ => Err(Errno::ECONNREFUSED.into()),
        };
    }
    let port = (transport != Transport::Ping).then_some(address.port());
    let name = shared.names.lock().name_at(ip);
    let host = name.clone().unwrap_or_else(|| ip.to_string());
    match &name {
        Some(name) => {
            let verdict = shared.ask_if_undecided(
                shared.policy().check_name(name, port),
                transport,
                name,
                port,
            );
            verdict.await.map_err(|why| shared.refuse(name, port, why))?
        }
        None => check_address(shared, transport, ip, port).await?,
    }
    if transport == Transport::Udp && shared.interceptor(&host, address.port()).is_some() {
        return Err(shared.refuse(&host, port, Reason::Datagram));
    }
    let reached = reach(shared, transport, address, name.as_deref()).await;
    let outcome = reached.as_ref().map(|(_, peer)| *peer);
    shared.note(Activity::Dialled { id, transport, host: &host, port, outcome });
    match transport {
        Transport::Tcp => Ok((shared.intercept(&host, address.port(), reached?.0)?, name)),
        Transport::Udp | Transport::Ping => Ok((reached?.0, None)),
    }
}

/// Dials a destination that is allowed. Gives its real address too, unless a proxy chose that.
async fn reach(
    shared: &Arc<Shared>,
    transport: Transport,
    address: SocketAddr,
    name: Option<&str>,
) -> io::Result<(OwnedFd, Option<IpAddr>)> {
    let ip = address.ip().to_canonical();
    let port = (transport != Transport::Ping).then_some(address.port());
    let host = name.map_or_else(|| ip.to_string(), str::to_owned);
    let is_direct =
        ip.is_loopback() || transport != Transport::Tcp || !shared.policy().added(&host).is_empty();
    if !is_direct && let Some(proxy) = shared.proxies.for_destination(&host, address.port()) {
        let fd = proxy.open(shared, &host, address.port()).await;
        let fd = fd.map_err(|failure| shared.refuse(&host, port, Reason::Proxy(failure)))?;
        return Ok((fd, None));
    }
    let mut addresses = match name {
        Some(name) => resolve(shared, name, port).await?,
        None => vec![ip],
    };
    if transport == Transport::Tcp {
        let stream = connect(addresses, address.port()).await?;
        let peer = stream.peer_addr().ok().map(|peer| peer.ip());
        return Ok((hand_over(stream)?, peer));
    }
    // A datagram cannot tell which address answers, and IPv4 is the more likely to.
    addresses.sort_by_key(|found| found.is_ipv6());
    let mut attempts = addresses
        .into_iter()
        .map(|found| Ok((associate(transport, (found, address.port()).into())?, Some(found))));
    let first = attempts.next().unwrap_or(Err(Errno::ENETUNREACH.into()));
    first.or_else(|error| attempts.find_map(Result::ok).ok_or(error))
}

async fn check_address(
    shared: &Shared,
    transport: Transport,
    ip: IpAddr,
    port: Option<u16>,
) -> io::Result<()> {
    let mut verdict = shared.policy().check_address(ip, port);
    let host = match port {
        _ if verdict.is_ok() => return Ok(()),
        _ if !ip.is_loopback() => ip.to_string(),
        Some(port) if transport == Transport::Tcp && shared.listeners.lock().has(port) => {
            "localhost".to_owned()
        }
        // Nothing listens on the host either. The guest was probably probing for its own server, so
        // no refusal is recorded.
        _ => return Err(Errno::ECONNREFUSED.into()),
    };
    if shared.policy().may_ask_about(ip) {
        verdict = shared.ask_if_undecided(verdict, transport, &host, port).await;
    }
    verdict.map_err(|why| shared.refuse(&host, port, why))
}

/// The addresses of an allowed name that may be dialled. Those very addresses are then used, so
/// no second answer can lead elsewhere.
async fn resolve(shared: &Shared, name: &str, port: Option<u16>) -> io::Result<Vec<IpAddr>> {
    let mut addresses = shared.policy().added(name);
    if addresses.is_empty() {
        addresses = shared.resolver.addresses(name).await?;
    }
    let mut refusal = None;
    addresses.retain(|&address| {
        let verdict = shared.policy().check_resolved(name, address, port);
        verdict.map_err(|why| refusal.get_or_insert(why)).is_ok()
    });
    match refusal {
        Some(why) if addresses.is_empty() => Err(shared.refuse(name, port, why)),
        _ => Ok(addresses),
    }
}

/// Connects to whichever address answers first.
pub(super) async fn connect(addresses: Vec<IpAddr>, port: u16) -> io::Result<TcpStream> {
    let mut waiting = addresses.into_iter();
    let mut attempts = JoinSet::new();
    let mut failure = io::Error::from(Errno::EHOSTUNREACH);
    loop {
        if let Some(address) = waiting.next() {
            attempts.spawn(TcpStream::connect((address, port)));
        }
        let delay = if waiting.len() > 0 { CONNECTION_ATTEMPT_DELAY } else { Duration::MAX };
        match tokio::time::timeout(delay, attempts.join_next()).await {
            Ok(None) => return Err(failure),
            Ok(Some(Ok(Ok(stream)))) => return Ok(stream),
            // Prefer ECONNREFUSED as the error to one such as ENETUNREACH from the other version of
            // IP.
            Ok(Some(Ok(Err(error)))) if failure.kind() != io::ErrorKind::ConnectionRefused => {
                failure = error
            }
            _ => {}
        }
    }
}

/// Readies a connection for the stack, which passes on each write as it comes and cannot tell by
/// itself that a silent peer has died.
pub(super) fn hand_over(stream: TcpStream) -> io::Result<OwnedFd> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(
        &TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE / 4),
    )?;
    Ok(stream.into_std()?.into())
}

fn associate(transport: Transport, address: SocketAddr) -> io::Result<OwnedFd> {
    let protocol = match (transport, address) {
        (Transport::Ping, SocketAddr::V4(_)) => Protocol::ICMPV4,
        (Transport::Ping, SocketAddr::V6(_)) => Protocol::ICMPV6,
        _ => Protocol::UDP,
    };
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, Some(protocol))?;
    socket.connect(&address.into())?;
    Ok(socket.into())
}

/// Makes a stream for the stack, and gives the gateway's end of it.
pub(super) fn local_stream() -> io::Result<(UnixStream, OwnedFd)> {
    let (own, other) = UnixStream::pair()?;
    Ok((own, other.into_std()?.into()))
}

/// Connects to a unix socket of the host, and relays bytes between it and the guest.
pub(super) async fn bridge(
    shared: &Shared,
    index: usize,
    guest: Option<OwnedFd>,
) -> io::Result<()> {
    let policy = shared.policy();
    let path = policy.host_sockets.get(index).ok_or(Errno::ECONNREFUSED)?;
    let guest = std::os::unix::net::UnixStream::from(guest.ok_or(Errno::ENFILE)?);
    guest.set_nonblocking(true)?;
    let mut guest = UnixStream::from_std(guest)?;
    let mut host = UnixStream::connect(path).await?;
    shared.note(Activity::Bridged(path));
    let relaying = shared.relaying.clone().read_owned().await;
    tokio::spawn(async move {
        let (from_guest, to_guest) = guest.split();
        let (from_host, to_host) = host.split();
        let upload = async {
            pass_on(from_guest, to_host).await;
            drop(relaying);
        };
        tokio::join!(upload, pass_on(from_host, to_guest));
    });
    Ok(())
}

/// Copies a stream until it ends or nobody reads it, and then ends it for the reader.
pub(super) async fn pass_on(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    let _ = tokio::io::copy(&mut from, &mut to).await;
    let _ = to.shutdown().await;
}
