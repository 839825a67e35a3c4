//! The `usrun` command.
//!
//! Its code is built into the library, for the end-to-end tests and the benchmarks to link. Its
//! unit tests compile that code here instead, where the compiler lets it use only the library's
//! public interface and three helpers that know nothing of sandboxes.

#[cfg(not(test))]
use usrun::cli;

#[cfg(test)]
mod cli;
#[cfg(test)]
#[allow(dead_code)]
mod folders;
#[cfg(test)]
#[allow(dead_code)]
mod lock;
#[cfg(test)]
mod server;
#[cfg(test)]
mod threads;

fn main() -> std::process::ExitCode {
    cli::main()
}
