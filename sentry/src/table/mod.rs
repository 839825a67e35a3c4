//! The one syscall table. The filter, the dispatch, trace names and the docs all come from it.
//!
//! Adding a syscall is one row and one handler. The row goes in `common.rs`, `sockets.rs` or
//! `refusals.rs`, or in `x86_64.rs` if arm64 lacks the call. arm64 has none of its own.

mod common;
pub(crate) mod compact;
pub(crate) mod filter;
mod handler;
mod refusals;
mod row;
mod sockets;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::sync::LazyLock;

pub(crate) use self::row::Action;
use self::row::Builder;
pub use self::row::{Route, Row};

static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| {
    let mut table = Builder::default();
    common::add(&mut table);
    sockets::add(&mut table);
    refusals::add(&mut table);
    #[cfg(target_arch = "x86_64")]
    x86_64::add(&mut table);
    table.rows.sort_unstable_by_key(Row::number);
    table.rows
});

/// Every row, by number.
pub fn rows() -> &'static [Row] {
    &ROWS
}

/// The row of a syscall number. One without a row gets ENOSYS.
pub(crate) fn row(number: i32) -> Option<&'static Row> {
    // Numbers are dense up to a gap, so most rows lie at their own index.
    let at_index = usize::try_from(number).ok().and_then(|index| ROWS.get(index));
    at_index
        .filter(|row| row.number() == number)
        .or_else(|| ROWS.get(ROWS.binary_search_by_key(&number, Row::number).ok()?))
}

#[cfg(test)]
mod tests {
    use syscalls::Sysno;

    use super::*;

    #[test]
    fn every_syscall_has_exactly_one_row_with_a_reason() {
        // Only 32-bit programs have the numbers in between.
        let numbers = (0..403).chain(424..1024);
        let known: Vec<_> = numbers.filter_map(Sysno::new).map(|call| call.name()).collect();
        assert_eq!(rows().iter().map(Row::name).collect::<Vec<_>>(), known);
        for expected in rows() {
            assert!(!expected.reason.is_empty(), "{}", expected.name());
            assert_eq!(row(expected.number()).unwrap().name(), expected.name());
        }
        assert!([-1, 400, 1000, 0x4000_0000].into_iter().all(|number| row(number).is_none()));
    }

    #[test]
    fn at_most_100_syscalls_reach_the_host_kernel() {
        let open =
            rows().iter().filter(|row| matches!(row.route(), Route::Pass | Route::Checked)).count();
        assert!(open <= 100, "{open}");
    }
}
