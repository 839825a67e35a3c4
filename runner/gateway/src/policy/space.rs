//! Tells public addresses from those that lead to the host or its neighbours.

use std::net::{IpAddr, Ipv4Addr};

/// The part of the address space that an address lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Public,
    /// Private, shared, reserved and group addresses.
    Private,
    /// The host itself, and its link, where clouds keep their metadata service.
    Host,
}

/// The IPv4 address that an IPv6 address stands for under any scheme of translation, or else the
/// address itself.
pub(crate) fn unwrap(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else { return address };
    let v4 = |high: u16, low: u16| Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into();
    match v6.segments() {
        [0, 0, 0, 0, 0, 0, 0, 0 | 1] => address,
        // Compatible, mapped, translated, NAT64.
        [0, 0, 0, 0, 0, 0 | 0xffff, high, low]
        | [0, 0, 0, 0, 0xffff, 0, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low] => v4(high, low),
        // 6to4.
        [0x2002, high, low, ..] => v4(high, low),
        // Teredo.
        [0x2001, 0, .., high, low] => v4(!high, !low),
        _ => address,
    }
}

/// Whether an allowed name may lead to this address without a rule for the address.
pub fn is_public(address: IpAddr) -> bool {
    Space::of(address) == Space::Public
}

impl Space {
    pub fn of(address: IpAddr) -> Space {
        match unwrap(address) {
            IpAddr::V4(v4) => match v4.octets() {
                [0 | 127, ..] | [169, 254, ..] => Space::Host,
                // The metadata services of Azure and Alibaba.
                [168, 63, 129, 16] | [100, 100, 100, 200] => Space::Host,
                [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] => {
                    Space::Private
                }
                [192, 0, 0, _] | [224..=255, ..] => Space::Private,
                _ => Space::Public,
            },
            IpAddr::V6(v6) => match v6.segments() {
                [0, 0, 0, 0, 0, 0, 0, 0 | 1] | [0xfe80..=0xfebf, ..] => Space::Host,
                // The metadata service of EC2.
                [0xfd00, 0xec2, ..] => Space::Host,
                [0x2000..=0x3fff, ..] => Space::Public,
                _ => Space::Private,
            },
        }
    }
}
