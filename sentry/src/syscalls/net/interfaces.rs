//! The ioctls that ask a socket about the network's interfaces.

use std::net::Ipv4Addr;

use netstack::{Family, INTERFACES, Interface};
use nix::Result;
use nix::errno::Errno;
use zerocopy::IntoBytes;

use super::socket::Socket;
use crate::abi::numbers::{low_i32, low_u32, to_usize};
use crate::abi::{Address, Fd};
use crate::syscalls::call::Call;
use crate::task::Reply;

const NAME_SIZE: usize = libc::IFNAMSIZ;
const REQUEST_SIZE: usize = size_of::<libc::ifreq>();
const SIOCATMARK: u64 = 0x8905;

fn sockaddr(address: Ipv4Addr) -> Vec<u8> {
    netstack::Address::Ip((address, 0).into()).encode(Family::Inet)
}

fn padded(bytes: &[u8], size: usize) -> Vec<u8> {
    bytes.iter().copied().chain(std::iter::repeat(0)).take(size).collect()
}

fn name(interface: &Interface) -> Vec<u8> {
    padded(interface.name.as_bytes(), NAME_SIZE)
}

/// Serves a request of the socket class, `0x89xx`.
pub fn interface_ioctl(call: &Call, fd: Fd, request: u32, argument: Address) -> Result<Reply> {
    Socket::of(call, fd)
        .map_err(|errno| if errno == Errno::ENOTSOCK { Errno::ENOTTY } else { errno })?;
    let memory = call.memory();
    let value: fn(&Interface) -> Vec<u8> = match request.into() {
        libc::SIOCGIFCONF => return list(call, argument),
        // There is never urgent data.
        SIOCATMARK => return memory.write(argument.cast(), &0_i32).map(|()| Reply::OK),
        libc::SIOCGIFNAME => {
            let index: i32 = memory.read(argument.offset(NAME_SIZE).cast())?;
            let interface = INTERFACES.iter().find(|interface| i32::from(interface.index) == index);
            return memory
                .write_bytes(argument, &name(interface.ok_or(Errno::ENODEV)?))
                .map(|()| Reply::OK);
        }
        libc::SIOCGIFINDEX => |interface| i32::from(interface.index).as_bytes().into(),
        libc::SIOCGIFFLAGS => |interface| interface.flags.as_bytes()[..2].into(),
        libc::SIOCGIFMTU => |interface| interface.mtu.as_bytes().into(),
        libc::SIOCGIFMETRIC => |_| vec![0; 4],
        libc::SIOCGIFMAP => |_| vec![0; REQUEST_SIZE - NAME_SIZE],
        libc::SIOCGIFTXQLEN => |_| 1000_i32.as_bytes().into(),
        libc::SIOCGIFADDR | libc::SIOCGIFDSTADDR => |interface| sockaddr(interface.v4.addr()),
        libc::SIOCGIFNETMASK => |interface| sockaddr(interface.v4.netmask()),
        libc::SIOCGIFBRDADDR => |interface| {
            sockaddr(if interface.is_loopback() {
                Ipv4Addr::UNSPECIFIED
            } else {
                interface.v4.broadcast()
            })
        },
        libc::SIOCGIFHWADDR => {
            |interface| [interface.hardware_type.as_bytes(), &interface.hardware_address].concat()
        }
        // The interfaces have no hardware to ask.
        libc::SIOCETHTOOL | libc::SIOCGMIIPHY => {
            return named_interface(call, argument).and(Err(Errno::EOPNOTSUPP));
        }
        libc::SIOCSIFFLAGS | libc::SIOCSIFADDR | libc::SIOCSIFMTU | libc::SIOCADDRT => {
            return Err(Errno::EPERM);
        }
        _ => return Err(Errno::ENOTTY),
    };
    memory.write_bytes(argument.offset(NAME_SIZE), &value(named_interface(call, argument)?))?;
    Ok(Reply::OK)
}

/// The interface that a `struct ifreq` names.
fn named_interface(call: &Call, request: Address) -> Result<&'static Interface> {
    let asked = call.memory().read_bytes(request, NAME_SIZE)?;
    let asked = asked.split(|&byte| byte == 0).next();
    let interface = INTERFACES.iter().find(|interface| Some(interface.name.as_bytes()) == asked);
    interface.ok_or(Errno::ENODEV)
}

/// Fills a `struct ifconf`, or without a buffer says how large one must be.
fn list(call: &Call, argument: Address) -> Result<Reply> {
    let [room, buffer] = call.memory().read::<[u64; 2]>(argument.cast())?;
    let entry = |interface| {
        padded(&[name(interface), sockaddr(interface.v4.addr())].concat(), REQUEST_SIZE)
    };
    let mut entries: Vec<u8> = INTERFACES.iter().flat_map(entry).collect();
    if buffer != 0 {
        entries.truncate(to_usize(low_u32(room).into()) / REQUEST_SIZE * REQUEST_SIZE);
        call.memory().write_bytes(Address(buffer), &entries)?;
    }
    call.memory().write(argument.cast(), &low_i32(entries.len() as u64)).map(|()| Reply::OK)
}
