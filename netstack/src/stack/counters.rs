//! What the sandbox's network has carried, and the files of `/proc` and `/sys` that show it and the
//! network's settings.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::Stack;
use super::listener::MAX_BACKLOG;
use super::ports::EPHEMERAL;
use super::socket::State;
use crate::interfaces::{INTERFACES, is_local};
use crate::protocol::Transport;

/// Payload that went one way. A piece of a stream that was relayed at once is one packet.
#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    pub bytes: u64,
    pub packets: u64,
}

impl Count {
    pub fn add(&mut self, other: Count) {
        self.bytes += other.bytes;
        self.packets += other.packets;
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Counters {
    /// For each of the [`INTERFACES`], what it received and what it sent.
    pub interfaces: [[Count; 2]; 2],
    pub active_opens: u64,
    pub passive_opens: u64,
    /// UDP datagrams received and sent.
    datagrams: [u64; 2],
}

impl Counters {
    /// Counts what went from one end to another, each of which is the guest or is outside.
    pub fn carried(&mut self, from_guest: bool, to_guest: bool, count: Count) {
        let [received, sent] = &mut self.interfaces[usize::from(from_guest != to_guest)];
        [(to_guest, received), (from_guest, sent)]
            .into_iter()
            .filter(|side| side.0)
            .for_each(|side| side.1.add(count));
    }

    pub fn datagram(&mut self, transport: Transport, from: IpAddr, to: IpAddr, length: usize) {
        self.carried(is_local(from), is_local(to), Count { bytes: length as u64, packets: 1 });
        if transport == Transport::Udp {
            self.datagrams[0] += u64::from(is_local(to));
            self.datagrams[1] += u64::from(is_local(from));
        }
    }
}

/// A line of names and a line of values, as `snmp` and `netstat` have them.
fn group(title: &str, fields: &[(&str, u64)]) -> String {
    let names: Vec<_> = fields.iter().map(|(name, _)| *name).collect();
    let values: Vec<_> = fields.iter().map(|(_, value)| value.to_string()).collect();
    format!("{title}: {}\n{title}: {}\n", names.join(" "), values.join(" "))
}

impl Stack {
    /// With what the open connections have carried.
    fn counters_now(&self) -> Counters {
        let mut counters = self.counters;
        self.connections.values().for_each(|connection| connection.count_into(&mut counters));
        counters
    }

    /// One of the tables of `/proc/net` that hold counts. They have only the fields that are counted.
    pub(super) fn counter_table(&self, name: &str) -> Option<String> {
        let Counters { interfaces, active_opens, passive_opens, datagrams } = self.counters_now();
        let [inside, outside] = interfaces;
        let octets = |way: usize| inside[way].bytes + outside[way].bytes;
        let sockets = |wanted: &dyn Fn(&super::Socket) -> bool| {
            self.sockets.values().filter(|socket| wanted(socket)).count()
        };
        let of = |transport| sockets(&|socket| socket.description.transport() == Some(transport));
        Some(match name {
            "dev" => {
                let row = |(interface, [received, sent]): (&crate::Interface, [Count; 2])| {
                    let half = |count: Count| {
                        format!("{:8} {:7}{}", count.bytes, count.packets, "    0".repeat(6))
                    };
                    format!("{:>6}: {} {}\n", interface.name, half(received), half(sent))
                };
                "Inter-|   Receive                                                |  Transmit\n \
                 face |bytes    packets errs drop fifo frame compressed multicast|\
                 bytes    packets errs drop fifo colls carrier compressed\n"
                    .to_owned()
                    + &INTERFACES.iter().zip(interfaces).map(row).collect::<String>()
            }
            "snmp" => {
                let established =
                    sockets(&|socket| matches!(socket.state, State::Connected { .. }));
                let tcp = [
                    ("ActiveOpens", active_opens),
                    ("PassiveOpens", passive_opens),
                    ("CurrEstab", established as u64),
                    ("RetransSegs", 0),
                ];
                group("Ip", &[("Forwarding", 2), ("DefaultTTL", 64)])
                    + &group("Tcp", &tcp)
                    + &group(
                        "Udp",
                        &[("InDatagrams", datagrams[0]), ("OutDatagrams", datagrams[1])],
                    )
            }
            "netstat" => {
                group(
                    "TcpExt",
                    &[("SyncookiesSent", 0), ("SyncookiesRecv", 0), ("SyncookiesFailed", 0)],
                ) + &group("IpExt", &[("InOctets", octets(0)), ("OutOctets", octets(1))])
            }
            "sockstat" => format!(
                "sockets: used {}\nTCP: inuse {tcp} orphan 0 tw 0 alloc {tcp} mem 0\nUDP: inuse {} mem 0\nRAW: inuse 0\n",
                self.sockets.len(),
                of(Transport::Udp),
                tcp = of(Transport::Tcp),
            ),
            _ => return None,
        })
    }

    /// The files of `/proc/sys/net` and `/sys/class/net` by path, each with its one line.
    pub fn settings(&self) -> BTreeMap<String, String> {
        let ports = format!("{}\t{}", EPHEMERAL.start(), EPHEMERAL.end());
        let general = [
            ("core/somaxconn", &*MAX_BACKLOG.to_string()),
            ("ipv4/ip_default_ttl", "64"),
            ("ipv4/ip_forward", "0"),
            ("ipv4/ip_local_port_range", &ports),
            ("ipv4/ip_local_reserved_ports", ""),
            ("ipv4/ip_unprivileged_port_start", "0"),
            ("ipv4/tcp_fastopen", "0"),
            ("ipv6/bindv6only", "0"),
        ]
        .map(|(name, value)| (format!("/proc/sys/net/{name}"), value.to_owned()));
        let mut files = BTreeMap::from(general);
        for name in INTERFACES.iter().map(|interface| interface.name).chain(["all", "default"]) {
            files.insert(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "0".into());
        }
        for (interface, [received, sent]) in INTERFACES.iter().zip(self.counters_now().interfaces) {
            let address = interface.hardware_address.map(|byte| format!("{byte:02x}")).join(":");
            let own = [
                ("address", address),
                ("addr_len", "6".into()),
                ("carrier", "1".into()),
                ("flags", format!("{:#x}", interface.flags & !libc::IFF_RUNNING)),
                ("ifindex", interface.index.to_string()),
                ("iflink", interface.index.to_string()),
                ("mtu", interface.mtu.to_string()),
                ("operstate", if interface.is_loopback() { "unknown" } else { "up" }.into()),
                ("statistics/rx_bytes", received.bytes.to_string()),
                ("statistics/rx_packets", received.packets.to_string()),
                ("statistics/tx_bytes", sent.bytes.to_string()),
                ("statistics/tx_packets", sent.packets.to_string()),
                ("type", interface.hardware_type.to_string()),
            ];
            files.extend(
                own.map(|(name, value)| {
                    (format!("/sys/class/net/{}/{name}", interface.name), value)
                }),
            );
        }
        files
    }
}
