//! The made-up addresses that stand for allowed names inside the guest.
//!
//! The guest never learns a real address, so a connection to one of these says which name it means.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// A name keeps its number for the whole run, and there are 65,535.
#[derive(Default)]
pub(super) struct Names {
    numbers: HashMap<String, u16>,
    names: Vec<String>,
}

impl Names {
    pub fn addresses_of(&mut self, name: &str) -> Option<(Ipv4Addr, Ipv6Addr)> {
        if !self.numbers.contains_key(name) {
            self.numbers.insert(name.to_owned(), u16::try_from(self.names.len() + 1).ok()?);
            self.names.push(name.to_owned());
        }
        let number = *self.numbers.get(name)?;
        let [high, low] = number.to_be_bytes();
        Some((
            Ipv4Addr::new(198, 19, high, low),
            Ipv6Addr::new(0xfd75, 0x7372, 0x756e, 1, 0, 0, 0, number),
        ))
    }

    pub fn name_at(&self, address: IpAddr) -> Option<String> {
        let number = match address {
            IpAddr::V4(v4) => match v4.octets() {
                [198, 19, high, low] => u16::from_be_bytes([high, low]),
                _ => return None,
            },
            IpAddr::V6(v6) => match v6.segments() {
                [0xfd75, 0x7372, 0x756e, 1, 0, 0, 0, number] => number,
                _ => return None,
            },
        };
        self.names.get(usize::from(number).checked_sub(1)?).cloned()
    }
}
