//! The made-up addresses that stand for allowed names inside the guest.
//!
//! The guest never learns a real address, so a connection to one of these says which name it means.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The starts of the addresses: from ranges that are reserved, and from ones that no network has
/// but that look public, for programs that refuse the former.
const RESERVED: (u8, u16) = (198, 0xfd75);
const UNROUTED: (u8, u16) = (28, 0x3ffe);

/// A name keeps its number for the whole run, and there are 65,535.
pub(super) struct Names {
    start: (u8, u16),
    numbers: HashMap<String, u16>,
    names: Vec<String>,
}

impl Names {
    pub fn new(look_public: bool) -> Names {
        let start = if look_public { UNROUTED } else { RESERVED };
        Names { start, numbers: HashMap::new(), names: Vec::new() }
    }

    pub fn addresses_of(&mut self, name: &str) -> Option<(Ipv4Addr, Ipv6Addr)> {
        if !self.numbers.contains_key(name) {
            self.numbers.insert(name.to_owned(), u16::try_from(self.names.len() + 1).ok()?);
            self.names.push(name.to_owned());
        }
        let number = *self.numbers.get(name)?;
        let [high, low] = number.to_be_bytes();
        Some((
            Ipv4Addr::new(self.start.0, 19, high, low),
            Ipv6Addr::new(self.start.1, 0x7372, 0x756e, 1, 0, 0, 0, number),
        ))
    }

    pub fn name_at(&self, address: IpAddr) -> Option<String> {
        let number = match address {
            IpAddr::V4(v4) => match v4.octets() {
                [first, 19, high, low] if first == self.start.0 => u16::from_be_bytes([high, low]),
                _ => return None,
            },
            IpAddr::V6(v6) => match v6.segments() {
                [first, 0x7372, 0x756e, 1, 0, 0, 0, number] if first == self.start.1 => number,
                _ => return None,
            },
        };
        self.names.get(usize::from(number).checked_sub(1)?).cloned()
    }
}
