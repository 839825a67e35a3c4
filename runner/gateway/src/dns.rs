//! The guest's name server. A name that is not allowed does not exist, and is never looked up.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use simple_dns::rdata::{OPT, PTR, RData};
use simple_dns::{CLASS, Name, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};
use socket2::{Domain, Socket, Type};
use tokio::net::UnixDatagram;
use tokio::task::JoinSet;

use super::observer::for_same_caller;
use super::resolver::{read_framed, write_framed};
use super::{Activity, Shared, dial};
use crate::policy::is_host_name;
use netstack::Transport;

const TTL: u32 = 30;
const HEADER_SIZE: usize = 12;
const PLAIN_UDP_SIZE: u16 = 512;
const EXTENDED_UDP_SIZE: u16 = 1232;
/// The most queries of one socket that are answered at once.
const MAX_PENDING: usize = 64;

/// Starts to serve one socket of the guest, and gives the stack its end.
pub(super) fn open(shared: Arc<Shared>, transport: Transport) -> io::Result<OwnedFd> {
    if transport == Transport::Tcp {
        let (mut stream, other) = dial::local_stream()?;
        tokio::spawn(for_same_caller(async move {
            while let Ok(query) = read_framed(&mut stream).await
                && let Some(reply) = answer(&shared, &query, transport).await
                && write_framed(&mut stream, &reply).await.is_ok()
            {}
        }));
        return Ok(other);
    }
    let (own, other) = Socket::pair(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
    let own = Arc::new(UnixDatagram::from_std(own.into())?);
    tokio::spawn(for_same_caller(serve_datagrams(shared, own)));
    Ok(other.into())
}

async fn serve_datagrams(shared: Arc<Shared>, socket: Arc<UnixDatagram>) -> io::Result<()> {
    let mut pending = JoinSet::new();
    let mut buffer = [0; EXTENDED_UDP_SIZE as usize];
    while let length @ 1.. = socket.recv(&mut buffer).await? {
        while pending.try_join_next().is_some() {}
        if pending.len() >= MAX_PENDING {
            pending.join_next().await;
        }
        let shared = shared.clone();
        let socket = socket.clone();
        let query = buffer[..length].to_vec();
        pending.spawn(for_same_caller(async move {
            if let Some(reply) = answer(&shared, &query, Transport::Udp).await {
                let _ = socket.send(&reply).await;
            }
        }));
    }
    // A refusal is worth recording even if the guest did not wait for it.
    pending.detach_all();
    Ok(())
}

/// A query, read without following compression pointers or any record: no client compresses a
/// question, and the only record that matters is that of EDNS.
#[derive(Debug)]
struct Query<'a> {
    labels: Vec<&'a [u8]>,
    kind: u16,
    has_edns: bool,
}

impl Query<'_> {
    fn parse(message: &[u8]) -> Result<Query<'_>, RCODE> {
        let (header, mut rest) = message.split_at_checked(HEADER_SIZE).ok_or(RCODE::FormatError)?;
        if header[2] & 0x78 != 0 {
            return Err(RCODE::NotImplemented);
        }
        let mut labels = Vec::new();
        loop {
            match rest.split_off_first() {
                Some(0) => break,
                Some(&length @ ..64) => {
                    labels.push(rest.split_off(..usize::from(length)).ok_or(RCODE::FormatError)?)
                }
                _ => return Err(RCODE::FormatError),
            }
        }
        let name_length = message.len() - rest.len() - HEADER_SIZE;
        match *rest {
            _ if header[4..6] != [0, 1] || name_length > 255 => Err(RCODE::FormatError),
            [high, low, 0, 1, ref more @ ..] => Ok(Query {
                labels,
                kind: u16::from_be_bytes([high, low]),
                has_edns: more.starts_with(&[0, 0, 41]),
            }),
            _ => Err(RCODE::NotImplemented),
        }
    }

    /// The name as rules spell it, if it is one that a rule could allow.
    fn host_name(&self) -> Option<String> {
        let name = String::from_utf8(self.labels.join(&b'.')).ok()?.to_ascii_lowercase();
        (is_host_name(&name) && name.split('.').count() == self.labels.len()).then_some(name)
    }
}

/// The reply to a message, unless it is no query at all.
async fn answer(shared: &Shared, message: &[u8], transport: Transport) -> Option<Vec<u8>> {
    let &[high, low, flags @ ..0x80, ..] = message else { return None };
    let mut reply = Packet::new_reply(u16::from_be_bytes([high, low]));
    reply.set_flags(PacketFlag::RECURSION_AVAILABLE);
    if flags & 1 != 0 {
        reply.set_flags(PacketFlag::RECURSION_DESIRED);
    }
    let query = match Query::parse(message) {
        Ok(query) => query,
        Err(code) => {
            *reply.rcode_mut() = code;
            return reply.build_bytes_vec().ok();
        }
    };
    // Some clients vary the case of the name, and expect it back as it was.
    let labels: Vec<_> =
        query.labels.iter().map(|&label| simple_dns::Label::new_unchecked(label)).collect();
    let asked = Name::new_with_labels(&labels);
    let kind = TYPE::from(query.kind);
    reply.questions.push(Question::new(asked.clone(), QTYPE::TYPE(kind), CLASS::IN.into(), false));
    let found = match query.host_name() {
        Some(name) => records(shared, &name, kind).await,
        None => Err(io::ErrorKind::NotFound.into()),
    };
    match found {
        Ok(found) => reply.answers.extend(
            found.into_iter().map(|data| ResourceRecord::new(asked.clone(), CLASS::IN, TTL, data)),
        ),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            *reply.rcode_mut() = RCODE::NameError
        }
        Err(_) => *reply.rcode_mut() = RCODE::ServerFailure,
    }
    if query.has_edns {
        *reply.opt_mut() =
            Some(OPT { opt_codes: Vec::new(), udp_packet_size: EXTENDED_UDP_SIZE, version: 0 });
    }
    // Every client accepts 512 bytes over UDP. A longer reply is truncated, and the client asks
    // again over TCP.
    let room = if transport == Transport::Tcp { u16::MAX } else { PLAIN_UDP_SIZE };
    let whole = reply.build_bytes_vec_compressed().ok()?;
    if whole.len() <= room.into() {
        return Some(whole);
    }
    reply.answers.clear();
    reply.set_flags(PacketFlag::TRUNCATION);
    reply.build_bytes_vec().ok()
}

async fn records(shared: &Shared, name: &str, kind: TYPE) -> io::Result<Vec<RData<'static>>> {
    let absent = || io::Error::from(io::ErrorKind::NotFound);
    if name.ends_with(".arpa") {
        let known = reversed(name)
            .and_then(|address| shared.names.lock().name_at(address))
            .ok_or_else(absent)?;
        let pointer = RData::PTR(PTR(Name::new_unchecked(&known).into_owned()));
        return Ok(if kind == TYPE::PTR { vec![pointer] } else { Vec::new() });
    }
    let is_added = !shared.policy().added(name).is_empty();
    let is_local = name == "localhost" || name.ends_with(".localhost") || name == shared.own_name;
    if is_local && !is_added {
        return Ok(address_record(kind, (Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST)));
    }
    let is_forwarded = matches!(kind, TYPE::SRV | TYPE::TXT | TYPE::MX);
    let verdict = shared.policy().check_name(name, None);
    // Under `--ask` the user is asked when the guest connects. Until then the name is not looked up
    // on the host.
    let is_undecided =
        shared.policy().asks && !is_forwarded && verdict == Err(super::Reason::NotAllowed);
    if !is_undecided && let Err(why) = verdict {
        // `_service._tcp.name` belongs to `name`.
        let owner = if is_forwarded { without_service(name) } else { name };
        let is_denied = why != super::Reason::NotAllowed;
        if is_denied || shared.policy().check_name(owner, None).is_err() {
            shared.refuse(if is_denied { name } else { owner }, None, why);
            return Err(absent());
        }
    }
    shared.note(Activity::LookedUp(name));
    if is_forwarded && !is_added {
        return Ok(shared
            .resolver
            .records(name, kind)
            .await?
            .into_iter()
            .map(|record| record.rdata)
            .collect());
    }
    if !matches!(kind, TYPE::A | TYPE::AAAA) {
        return Ok(Vec::new());
    }
    let has_version =
        |found: Vec<IpAddr>| found.iter().any(|real| real.is_ipv4() == (kind == TYPE::A));
    let exists = if is_added {
        has_version(shared.policy().added(name))
    } else if is_undecided || shared.proxies.carry(name) {
        kind == TYPE::A
    } else {
        has_version(shared.resolver.addresses(name).await?)
    };
    if !exists {
        return Ok(Vec::new());
    }
    Ok(address_record(
        kind,
        shared.names.lock().addresses_of(name).ok_or(io::ErrorKind::QuotaExceeded)?,
    ))
}

fn address_record(kind: TYPE, (v4, v6): (Ipv4Addr, Ipv6Addr)) -> Vec<RData<'static>> {
    match kind {
        TYPE::A => vec![RData::A(v4.into())],
        TYPE::AAAA => vec![RData::AAAA(v6.into())],
        _ => Vec::new(),
    }
}

fn without_service(name: &str) -> &str {
    (0..2).fold(name, |name, _| {
        name.strip_prefix('_')
            .and_then(|rest| rest.split_once('.'))
            .map_or(name, |(_, parent)| parent)
    })
}

/// The address that a name under `in-addr.arpa` or `ip6.arpa` asks about.
fn reversed(name: &str) -> Option<IpAddr> {
    let labels = |digits: &'_ str| digits.rsplit('.').map(str::to_owned).collect::<Vec<_>>();
    if let Some(octets) = name.strip_suffix(".in-addr.arpa") {
        return labels(octets).join(".").parse().ok();
    }
    let bits = u128::from_str_radix(&labels(name.strip_suffix(".ip6.arpa")?).concat(), 16).ok()?;
    Some(Ipv6Addr::from(bits).into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Gateway, Policy, Settings};

    /// Asks a gateway that has one added name, and so never needs the network.
    fn ask(message: &[u8]) -> Option<Vec<u8>> {
        let policy = Policy {
            allow: vec!["a.test".parse().unwrap()],
            hosts: vec!["a.test:192.0.2.1".parse().unwrap()],
            ..Policy::default()
        };
        let gateway =
            Gateway::start(Settings { policy, ..Settings::default() }, |_, _| {}).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(answer(&gateway.shared, message, Transport::Udp))
    }

    fn query(name: &str, kind: TYPE) -> Vec<u8> {
        let mut query = Packet::new_query(7);
        query.questions.push(Question::new(
            Name::new_unchecked(name),
            kind.into(),
            CLASS::IN.into(),
            false,
        ));
        query.build_bytes_vec().unwrap()
    }

    #[test]
    fn a_missing_type_is_empty_and_a_refused_name_does_not_exist() {
        let outcome = |name, kind| {
            let reply = ask(&query(name, kind)).unwrap();
            let reply = Packet::parse(&reply).unwrap();
            assert_eq!(reply.questions[0].qname.to_string(), name);
            (reply.rcode(), reply.answers.len())
        };
        assert_eq!(outcome("A.tEst", TYPE::A), (RCODE::NoError, 1));
        assert_eq!(outcome("a.test", TYPE::AAAA), (RCODE::NoError, 0));
        assert_eq!(outcome("a.test", TYPE::HTTPS), (RCODE::NoError, 0));
        assert_eq!(outcome("a.test", TYPE::TXT), (RCODE::NoError, 0));
        assert_eq!(outcome("b.test", TYPE::A), (RCODE::NameError, 0));
        assert_eq!(outcome("_x.a.test", TYPE::A), (RCODE::NameError, 0));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_bytes_get_a_reply_with_their_id_or_none(damage: Vec<(prop::sample::Index, u8)>, length in 0_usize..30) {
            let mut message = query("a.test", TYPE::A);
            for (index, byte) in damage.into_iter().take(2) {
                *index.get_mut(&mut message) = byte;
            }
            message.truncate(length);
            if let Some(reply) = ask(&message) {
                prop_assert_eq!(&reply[..2], &message[..2]);
                prop_assert!(reply[2] & 0x80 != 0 && reply.len() <= 512);
            }
        }
    }
}
