//! The files of `/proc/net`, from which `ss`, `lsof`, `netstat` and Java learn about the network.

use std::net::{IpAddr, SocketAddr};

use super::Stack;
use super::socket::{Socket, SocketId, State};
use crate::address::{Address, Family, as_ipv6};
use crate::interfaces::{GATEWAY_V4, INTERFACES};
use crate::protocol::Transport;

/// The names of the tables.
#[rustfmt::skip]
pub const TABLES: [&str; 13] = [
    "dev", "if_inet6", "netstat", "raw", "raw6", "route", "snmp", "sockstat", "tcp", "tcp6", "udp",
    "udp6", "unix",
];

/// An address as Linux prints it: in words of the host's byte order.
fn hex(address: SocketAddr, family: Family) -> String {
    let octets = as_ipv6(address.ip()).octets();
    let octets = if family == Family::Inet { &octets[12..] } else { &octets[..] };
    let words: String = octets
        .as_chunks()
        .0
        .iter()
        .map(|word| format!("{:08X}", u32::from_ne_bytes(*word)))
        .collect();
    format!("{words}:{:04X}", address.port())
}

fn ip_row(id: SocketId, socket: &Socket, uid: u32) -> Option<String> {
    let family = socket.description.family;
    let local = hex(socket.local.as_ref()?.ip()?, family);
    let remote = hex(socket.remote.clone().unwrap_or(family.unbound()).ip()?, family);
    let state = match socket.state {
        State::Datagram(_) if socket.remote.is_some() => 1,
        State::Unconnected | State::Failed | State::Finished { .. } => return None,
        ref state => state.tcp_number(),
    };
    Some(format!(
        "{local} {remote} {state:02X} 00000000:00000000 00:00000000 00000000 {uid:5}        0 {} 1 0000000000000000",
        id.0
    ))
}

fn unix_row(id: SocketId, socket: &Socket) -> String {
    let flags = u32::from(matches!(socket.state, State::Listening(_))) << 16;
    let state = if matches!(socket.state, State::Paired) { 3 } else { 1 };
    let name = match &socket.local {
        Some(Address::Path(path, _)) => format!(" {}", String::from_utf8_lossy(path)),
        Some(Address::Abstract(name)) => {
            format!(" @{}", String::from_utf8_lossy(name).replace('\0', "@"))
        }
        _ => String::new(),
    };
    let kind = socket.description.type_number;
    format!(
        "0000000000000000: 00000002 00000000 {flags:08X} {kind:04X} {state:02X} {:5}{name}\n",
        id.0
    )
}

impl Stack {
    /// The text of one of the [`TABLES`], with `uid` as the owner of every socket.
    pub fn table(&mut self, name: &str, uid: u32) -> Option<String> {
        self.sweep();
        let (transport, family) = match name {
            "tcp" => (Some(Transport::Tcp), Family::Inet),
            "tcp6" => (Some(Transport::Tcp), Family::Inet6),
            "udp" => (Some(Transport::Udp), Family::Inet),
            "udp6" => (Some(Transport::Udp), Family::Inet6),
            "unix" => (None, Family::Unix),
            // No socket is of these.
            "raw" => (None, Family::Inet),
            "raw6" => (None, Family::Inet6),
            _ => return interface_table(name).or_else(|| self.counter_table(name)),
        };
        let mut sockets: Vec<_> = self.sockets.iter().map(|(&id, socket)| (id, socket)).collect();
        sockets.retain(|(_, s)| {
            s.description.family == family && s.description.transport() == transport
        });
        sockets.sort_unstable_by_key(|&(id, _)| id);
        let sockets = sockets.into_iter();
        if family == Family::Unix {
            let rows: String = sockets.map(|(id, socket)| unix_row(id, socket)).collect();
            return Some(format!(
                "Num       RefCount Protocol Flags    Type St Inode Path\n{rows}"
            ));
        }
        let rows = sockets.filter_map(|(id, socket)| ip_row(id, socket, uid));
        let rows: String =
            rows.enumerate().map(|(slot, row)| format!("{slot:4}: {row}\n")).collect();
        // lsof goes by the headings.
        let remote = if name.ends_with('6') { "remote_address" } else { "rem_address" };
        Some(format!(
            "  sl  local_address {remote}   st tx_queue rx_queue tr tm->when retrnsmt   uid  timeout inode\n{rows}"
        ))
    }
}

fn interface_table(name: &str) -> Option<String> {
    let interfaces = INTERFACES.iter();
    Some(match name {
        "if_inet6" => interfaces
            .map(|i| {
                let address = i.v6.addr().to_bits();
                let prefix = i.v6.prefix_len();
                let scope = if IpAddr::from(i.v6.addr()).is_loopback() { 0x10 } else { 0 };
                format!(
                    "{address:032x} {:02x} {prefix:02x} {scope:02x} 80 {:>8}\n",
                    i.index, i.name
                )
            })
            .collect(),
        "route" => format!(
            "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT\n\
             eth0\t00000000\t{:08X}\t0003\t0\t0\t0\t00000000\t0\t0\t0\n",
            u32::from_ne_bytes(GATEWAY_V4.octets())
        ),
        _ => return None,
    })
}
