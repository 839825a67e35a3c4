//! The guest's two network interfaces and the addresses that it sees.
//!
//! They come from the range set aside for benchmarks and from a unique local prefix, so that they
//! shadow no network that a user may want to reach.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4Net, Ipv6Net};

/// The guest's `/etc/resolv.conf`.
pub const RESOLV_CONF: &str = "nameserver 198.18.0.1\noptions edns0\n";

/// The router and name server.
pub const GATEWAY_V4: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The same over IPv6.
pub const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0xfd75, 0x7372, 0x756e, 0, 0, 0, 0, 1);
const GUEST_V4: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
const GUEST_V6: Ipv6Addr = Ipv6Addr::new(0xfd75, 0x7372, 0x756e, 0, 0, 0, 0, 2);

/// A network interface of the guest.
#[derive(Debug)]
pub struct Interface {
    /// Its name.
    pub name: &'static str,
    /// Its number.
    pub index: u16,
    /// Its `IFF_*` flags.
    pub flags: i32,
    /// Its `ARPHRD_*` type.
    pub hardware_type: u16,
    /// Its link-layer address.
    pub hardware_address: [u8; 6],
    /// The largest packet that it carries.
    pub mtu: u32,
    /// Its IPv4 address and prefix.
    pub v4: Ipv4Net,
    /// Its IPv6 address and prefix.
    pub v6: Ipv6Net,
}

impl Interface {
    /// Whether this is `lo`.
    pub fn is_loopback(&self) -> bool {
        self.flags & libc::IFF_LOOPBACK != 0
    }

    /// The interface through which an address is reached.
    pub(crate) fn towards(address: IpAddr) -> &'static Interface {
        &INTERFACES[usize::from(!address.is_loopback())]
    }
}

/// Every interface of the guest, the loopback first.
pub static INTERFACES: [Interface; 2] = [
    Interface {
        name: "lo",
        index: 1,
        flags: libc::IFF_UP | libc::IFF_RUNNING | libc::IFF_LOOPBACK,
        hardware_type: libc::ARPHRD_LOOPBACK,
        hardware_address: [0; 6],
        mtu: 65536,
        v4: Ipv4Net::new_assert(Ipv4Addr::LOCALHOST, 8),
        v6: Ipv6Net::new_assert(Ipv6Addr::LOCALHOST, 128),
    },
    Interface {
        name: "eth0",
        index: 2,
        flags: libc::IFF_UP | libc::IFF_RUNNING | libc::IFF_BROADCAST | libc::IFF_MULTICAST,
        hardware_type: libc::ARPHRD_ETHER,
        hardware_address: [0x02, 0x75, 0x73, 0x72, 0x75, 0x6e],
        mtu: 65535,
        v4: Ipv4Net::new_assert(GUEST_V4, 24),
        v6: Ipv6Net::new_assert(GUEST_V6, 64),
    },
];

/// Whether the address is one of the guest's own.
pub(crate) fn is_local(address: IpAddr) -> bool {
    address.is_loopback() || address == GUEST_V4 || address == GUEST_V6
}

pub(crate) fn is_broadcast(address: IpAddr) -> bool {
    address == Ipv4Addr::BROADCAST || INTERFACES.iter().any(|i| address == i.v4.broadcast())
}

/// The source address of a socket that is bound to none.
pub(crate) fn source_for(destination: IpAddr) -> IpAddr {
    let interface = Interface::towards(destination);
    match destination {
        IpAddr::V4(_) => interface.v4.addr().into(),
        IpAddr::V6(_) => interface.v6.addr().into(),
    }
}
