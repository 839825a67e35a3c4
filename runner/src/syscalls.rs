//! The sentry's table of syscalls, for reading.

use serde::Serialize;

/// How the sentry handles one syscall.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Syscall {
    /// Its name.
    pub name: &'static str,
    /// Its number on this architecture.
    pub number: i32,
    /// Where a call goes, in the words of the manual's page on syscalls.
    pub route: &'static str,
    /// Why it goes there.
    pub reason: &'static str,
    /// What of it is not supported.
    pub gaps: Option<&'static str>,
}

/// Every syscall that has a row, by number. Any other fails with ENOSYS.
pub fn syscalls() -> Vec<Syscall> {
    let mut rows: Vec<Syscall> = (sentry::table::rows().iter())
        .map(|row| Syscall {
            name: row.name(),
            number: row.number(),
            route: row.route().name(),
            reason: row.reason,
            gaps: row.gaps,
        })
        .collect();
    rows.sort_by_key(|row| row.number);
    rows
}
