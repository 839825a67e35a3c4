//! Looks allowed names up on the host.
//!
//! Addresses come from the host's C library, so its hosts file, VPN and search list all apply.
//! Other records, and everything when a name server is set, are asked for directly. Each query is
//! built here, so it holds nothing of the guest's but the name.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, ResourceRecord, TYPE};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
const ATTEMPTS: usize = 2;
/// Long enough that the dial which follows a lookup does not repeat it.
const CACHE_TIME: Duration = Duration::from_secs(30);
const MAX_CACHED: usize = 1024;

pub(super) struct Resolver {
    server: Option<SocketAddr>,
    cache: Mutex<HashMap<String, (Instant, Vec<IpAddr>)>>,
}

impl Resolver {
    pub fn new(server: Option<SocketAddr>) -> Resolver {
        Resolver { server, cache: Mutex::default() }
    }

    /// The addresses of a name, in the order to try them. `NotFound` means that it has none.
    pub async fn addresses(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        if let Some((_, found)) =
            self.cache.lock().get(name).filter(|(at, _)| at.elapsed() < CACHE_TIME)
        {
            return Ok(found.clone());
        }
        let found = match self.server {
            Some(_) => self.ask_for_addresses(name).await?,
            None => ask_getaddrinfo(name).await?,
        };
        // IPv4 and IPv6 addresses alternate, so a version that does not work delays a connection by
        // only one attempt.
        let found = found.into_iter().map(|address| address.to_canonical()).collect::<Vec<_>>();
        let leader = *found.first().ok_or(io::ErrorKind::NotFound)?;
        let mut seen = [0; 2];
        let mut ranked: Vec<_> = found
            .into_iter()
            .map(|address| {
                let version = usize::from(address.is_ipv4() != leader.is_ipv4());
                seen[version] += 1;
                (seen[version], version, address)
            })
            .collect();
        ranked.sort_unstable();
        let found: Vec<IpAddr> = ranked.into_iter().map(|(.., address)| address).collect();
        let mut cache = self.cache.lock();
        if cache.len() >= MAX_CACHED {
            cache.clear();
        }
        cache.insert(name.to_owned(), (Instant::now(), found.clone()));
        Ok(found)
    }

    async fn ask_for_addresses(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        let records =
            match tokio::join!(self.records(name, TYPE::A), self.records(name, TYPE::AAAA)) {
                (Err(error), Err(_)) => return Err(error),
                (v4, v6) => v4.into_iter().chain(v6).flatten(),
            };
        let address = |record: ResourceRecord| match record.rdata {
            RData::A(v4) => Some(IpAddr::from(Ipv4Addr::from(v4.address))),
            RData::AAAA(v6) => Some(Ipv6Addr::from(v6.address).into()),
            _ => None,
        };
        Ok(records.filter_map(address).collect())
    }

    /// The records of one type. `NotFound` means that the name does not exist.
    pub async fn records(
        &self,
        name: &str,
        kind: TYPE,
    ) -> io::Result<Vec<ResourceRecord<'static>>> {
        let [low, high, ..] = RandomState::new().hash_one(name).to_le_bytes();
        let mut query = Packet::new_query(u16::from_le_bytes([low, high]));
        query.set_flags(PacketFlag::RECURSION_DESIRED);
        query.questions.push(Question::new(
            Name::new_unchecked(name),
            kind.into(),
            CLASS::IN.into(),
            false,
        ));
        let query = query.build_bytes_vec().map_err(io::Error::other)?;
        let servers = self.server.map_or_else(host_name_servers, |server| vec![server]);
        for &server in servers.iter().cycle().take(ATTEMPTS * servers.len()) {
            let Ok(Ok(answer)) =
                tokio::time::timeout(QUERY_TIMEOUT, exchange(server, &query)).await
            else {
                continue;
            };
            let Ok(answer) = Packet::parse(&answer) else { continue };
            match answer.rcode() {
                RCODE::NameError => return Err(io::ErrorKind::NotFound.into()),
                RCODE::NoError => {
                    let wanted = answer
                        .answers
                        .into_iter()
                        .filter(|record| record.rdata.type_code() == kind);
                    return Ok(wanted.map(ResourceRecord::into_owned).collect());
                }
                _ => {}
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

async fn ask_getaddrinfo(name: &str) -> io::Result<Vec<IpAddr>> {
    match tokio::net::lookup_host((name, 0)).await {
        Ok(found) => Ok(found.map(|address| address.ip()).collect()),
        // The standard library gives getaddrinfo's reason only as text.
        Err(error)
            if error.raw_os_error().is_some()
                || ["Temporary", "Try again"]
                    .iter()
                    .any(|words| error.to_string().contains(words)) =>
        {
            Err(error)
        }
        Err(_) => Ok(Vec::new()),
    }
}

fn host_name_servers() -> Vec<SocketAddr> {
    let settings = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let server = |line: &str| {
        line.strip_prefix("nameserver")?.split_whitespace().next()?.parse::<IpAddr>().ok()
    };
    settings.lines().filter_map(server).take(3).map(|address| (address, 53).into()).collect()
}

async fn exchange(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(query).await?;
    let mut answer = vec![0; 4096];
    let length = loop {
        let length = socket.recv(&mut answer).await?;
        if answer[..length].starts_with(&query[..2]) {
            break length;
        }
    };
    answer.truncate(length);
    if simple_dns::header_buffer::has_flags(&answer, PacketFlag::TRUNCATION) == Ok(true) {
        let mut stream = TcpStream::connect(server).await?;
        write_framed(&mut stream, query).await?;
        return read_framed(&mut stream).await;
    }
    Ok(answer)
}

/// Reads one message of DNS over TCP.
pub(super) async fn read_framed(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub(super) async fn write_framed(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &[u8],
) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
