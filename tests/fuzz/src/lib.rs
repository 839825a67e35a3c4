//! Fuzz targets for the parsers that read what a guest controls.
//!
//! A target panics if its parser does, or if the result breaks a rule that the parser's users rely
//! on. Where a second reader of the format exists, the two are compared.

mod control;
mod elf;
mod http;
mod inspect;
mod journal;
mod script;
mod terminal;
mod tls;

/// One parser under test.
pub struct Target {
    /// As `scripts/fuzz` takes it.
    pub name: &'static str,
    /// Checks one input, and returns whether the parser accepted it.
    pub check: fn(&[u8]) -> bool,
    /// Inputs that the parser accepts, for the fuzzer to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Every target.
pub const TARGETS: [Target; 7] = [
    Target { name: "elf", check: elf::check, seeds: elf::seeds },
    Target { name: "script", check: script::check, seeds: script::seeds },
    Target { name: "journal", check: journal::check, seeds: journal::seeds },
    Target { name: "http", check: http::check, seeds: http::seeds },
    Target { name: "tls", check: tls::check, seeds: tls::seeds },
    Target { name: "control", check: control::check, seeds: control::seeds },
    Target { name: "terminal", check: terminal::check, seeds: terminal::seeds },
];

#[cfg(test)]
mod tests {
    use super::*;

    /// A seed that is refused at its first byte would leave the fuzzer with nothing to explore.
    #[test]
    fn every_seed_is_accepted() {
        for target in TARGETS {
            let seeds = (target.seeds)();
            assert!(!seeds.is_empty(), "{}", target.name);
            for seed in seeds {
                assert!((target.check)(&seed), "{}: {}", target.name, seed.escape_ascii());
            }
        }
    }
}
