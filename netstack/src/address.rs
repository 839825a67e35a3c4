//! Socket addresses, and their `sockaddr` form.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nix::errno::Errno;

const UNIX_PATH_MAX: usize = 108;

/// An address family that the guest may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// `AF_UNIX`.
    Unix,
    /// `AF_INET`.
    Inet,
    /// `AF_INET6`.
    Inet6,
    /// `AF_NETLINK`.
    Netlink,
}

impl Family {
    pub(crate) fn from_number(number: i32) -> Option<Family> {
        [Family::Unix, Family::Inet, Family::Inet6, Family::Netlink]
            .into_iter()
            .find(|family| i32::from(family.number()) == number)
    }

    /// The `AF_*` value.
    pub fn number(self) -> u16 {
        match self {
            Family::Unix => 1,
            Family::Inet => 2,
            Family::Inet6 => 10,
            Family::Netlink => 16,
        }
    }

    pub(crate) fn is_ip(self) -> bool {
        matches!(self, Family::Inet | Family::Inet6)
    }

    /// The address of a socket that has not been bound.
    pub(crate) fn unbound(self) -> Address {
        match self {
            Family::Unix => Address::Unnamed,
            Family::Inet => Address::Ip((Ipv4Addr::UNSPECIFIED, 0).into()),
            Family::Inet6 => Address::Ip((Ipv6Addr::UNSPECIFIED, 0).into()),
            Family::Netlink => Address::Netlink(0),
        }
    }
}

/// What the path of a unix socket leads to. The stack has no files, so its caller looks this up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SocketFile {
    /// A socket file of the guest, by its device and inode.
    Guest(u64, u64),
    /// A socket of the host, by its index in [`Config::host_sockets`](crate::Config).
    Host(usize),
}

/// The address of a socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// `AF_UNSPEC`, with which `connect` dissolves an association.
    Unspecified,
    /// An IP address and port. An IPv4 address is never kept in its mapped form.
    Ip(SocketAddr),
    /// A unix socket without a name.
    Unnamed,
    /// A name in the sandbox's abstract namespace, without the leading NUL.
    Abstract(Box<[u8]>),
    /// A path as the guest gave it and, once looked up, its file.
    Path(Box<[u8]>, Option<SocketFile>),
    /// A netlink port; 0 is the kernel.
    Netlink(u32),
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Result<[u8; N], Errno> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or(Errno::EINVAL)
}

impl Address {
    /// Reads a `sockaddr` that was given to a socket of this family.
    pub fn decode(family: Family, bytes: &[u8]) -> Result<Address, Errno> {
        let number = u16::from_ne_bytes(field(bytes, 0)?);
        if number == 0 {
            return Ok(Address::Unspecified);
        }
        let port = || field(bytes, 2).map(u16::from_be_bytes);
        match (family, Family::from_number(number.into())) {
            (Family::Inet | Family::Inet6, Some(Family::Inet)) if bytes.len() >= 16 => {
                Ok(Address::Ip((field::<4>(bytes, 4)?, port()?).into()))
            }
            (Family::Inet6, Some(Family::Inet6)) => {
                let address = Ipv6Addr::from(field::<16>(bytes, 8)?).to_canonical();
                Ok(Address::Ip((address, port()?).into()))
            }
            (Family::Inet | Family::Inet6, _) if bytes.len() >= 16 => Err(Errno::EAFNOSUPPORT),
            (Family::Unix, Some(Family::Unix)) => match &bytes[2..] {
                name if name.len() > UNIX_PATH_MAX => Err(Errno::EINVAL),
                [] => Ok(Address::Unnamed),
                [0, name @ ..] => Ok(Address::Abstract(name.into())),
                path => {
                    let path = path.split(|&byte| byte == 0).next().unwrap_or(path);
                    Ok(Address::Path(path.into(), None))
                }
            },
            (Family::Netlink, Some(Family::Netlink)) if bytes.len() >= 12 => {
                Ok(Address::Netlink(u32::from_ne_bytes(field(bytes, 4)?)))
            }
            _ => Err(Errno::EINVAL),
        }
    }

    /// The `sockaddr` that a socket of this family reports.
    pub fn encode(&self, family: Family) -> Vec<u8> {
        let number = &family.number().to_ne_bytes()[..];
        match self {
            Address::Unspecified => vec![0; 2],
            Address::Ip(address) => {
                let port = &address.port().to_be_bytes()[..];
                match address.ip() {
                    IpAddr::V4(ip) if family == Family::Inet => {
                        [number, port, &ip.octets(), &[0; 8]].concat()
                    }
                    ip => [number, port, &[0; 4], &as_ipv6(ip).octets(), &[0; 4]].concat(),
                }
            }
            Address::Unnamed => number.to_vec(),
            Address::Abstract(name) => [number, &[0], name].concat(),
            Address::Path(path, _) => [number, path, &[0]].concat(),
            Address::Netlink(port) => [number, &[0; 2], &port.to_ne_bytes(), &[0; 4]].concat(),
        }
    }

    pub(crate) fn ip(&self) -> Option<SocketAddr> {
        match self {
            Address::Ip(address) => Some(*address),
            _ => None,
        }
    }
}

/// The address as an IPv6 socket sees it.
pub(crate) fn as_ipv6(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_mapped_address_is_ipv4_inside_and_mapped_outside() {
        let address = Address::Ip("127.0.0.1:80".parse().unwrap());
        let bytes = address.encode(Family::Inet6);
        assert_eq!(bytes[8..24], Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets());
        assert_eq!(Address::decode(Family::Inet6, &bytes), Ok(address));
        assert_eq!(Address::decode(Family::Inet, &bytes), Err(Errno::EAFNOSUPPORT));
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn what_decodes_survives_encoding(number in prop::sample::select(&[1_u8, 2, 10, 16][..]), rest: Vec<u8>) {
            let family = Family::from_number(number.into()).unwrap();
            if let Ok(address) = Address::decode(family, &[&[number, 0], &rest[..]].concat()) {
                prop_assert_eq!(Address::decode(family, &address.encode(family)), Ok(address));
            }
        }
    }
}
