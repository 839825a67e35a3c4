//! The TCP ports on which the host listens, found without connecting to any.
//!
//! They only decide whether a refusal on the loopback is worth telling the user about.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

/// Reading the tables takes milliseconds, and a guest may try ports in a tight loop.
const CACHE_TIME: Duration = Duration::from_secs(1);
const LISTENING: &str = "0A";

#[derive(Default)]
pub(super) struct Listeners {
    read_at: Option<Instant>,
    ports: Vec<u16>,
}

impl Listeners {
    pub fn has(&mut self, port: u16) -> bool {
        if self.read_at.is_none_or(|at| at.elapsed() > CACHE_TIME) {
            let tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(File::open);
            self.ports = tables.flat_map(ports_in).collect();
            self.read_at = Some(Instant::now());
        }
        self.ports.contains(&port)
    }
}

/// Listeners come first, so the many connections of a busy host are not read.
fn ports_in(table: File) -> impl Iterator<Item = u16> {
    BufReader::new(table).lines().skip(1).map_while(|row| {
        match row.ok()?.split_whitespace().collect::<Vec<_>>()[..] {
            [_, local, _, LISTENING, ..] => u16::from_str_radix(local.split_once(':')?.1, 16).ok(),
            _ => None,
        }
    })
}
