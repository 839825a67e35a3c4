//! The one syscall table. The filter, the dispatch, trace names and the docs all come from it.
//!
//! Adding a syscall is one row in `rows.rs` (or `sockets.rs`) and one handler.

pub(crate) mod compact;
pub(crate) mod filter;
mod handler;
mod refusals;
mod rows;
mod sockets;

use std::sync::LazyLock;

use nix::errno::Errno;
use syscalls::Sysno;

pub(crate) use handler::Handler;
use handler::IntoHandler;

/// What becomes of one syscall.
pub struct Row {
    syscall: Sysno,
    /// Why it takes its route.
    pub reason: &'static str,
    /// Where it is known to differ from Linux.
    pub gaps: Option<&'static str>,
    /// The filter lets the call through if all the tests of any one of these hold.
    passes_when: Vec<Vec<Test>>,
    /// What the sentry does with a call that the filter did not let through.
    pub(crate) otherwise: Action,
    /// In the kernel, it may sleep until a signal ends it with EINTR.
    pub(crate) blocks: bool,
    /// Serving it twice is no different from serving it once.
    pub(crate) repeatable: bool,
}

/// Who carries a syscall out. Only the first two routes can reach the host kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The kernel, if the filter accepts its registers.
    Pass,
    /// The kernel or the sentry, depending on its arguments.
    Checked,
    /// The sentry.
    Served,
    /// Nobody: it fails.
    Refused,
}

impl Route {
    /// The word for it in `usrun syscalls` and the docs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Checked => "checked",
            Self::Served => "served",
            Self::Refused => "refused",
        }
    }
}

pub(crate) enum Action {
    Refuse(Errno),
    /// The handler does the work, and may not continue the call in the kernel.
    Serve(Handler),
    /// The handler may continue the call, where no memory or descriptor could make that unsafe.
    Check(Handler),
}

/// A test of one argument register, which the guest cannot change once it is in the call.
#[derive(Clone, Copy)]
pub(crate) struct Test {
    argument: u8,
    mask: u64,
    value: u64,
    /// The argument must exceed the value rather than equal it.
    above: bool,
}

impl Test {
    /// The `int` argument has this value.
    fn int(argument: u8, value: impl TryInto<u32>) -> Self {
        let value = value.try_into().unwrap_or_else(|_| panic!("a row tests a negative value"));
        Self { argument, mask: u32::MAX.into(), value: value.into(), above: false }
    }

    /// The pointer argument is null.
    fn null(argument: u8) -> Self {
        Self::clear(argument, u64::MAX)
    }

    /// None of these bits is set in the argument.
    fn clear(argument: u8, mask: u64) -> Self {
        Self { argument, mask, value: 0, above: false }
    }

    /// The unsigned argument is greater than this.
    fn above(argument: u8, value: u64) -> Self {
        Self { argument, mask: u64::MAX, value, above: true }
    }

    fn holds(&self, args: &[u64; 6]) -> bool {
        let argument = args[usize::from(self.argument)] & self.mask;
        if self.above { argument > self.value } else { argument == self.value }
    }
}

impl Row {
    /// The syscall's name.
    pub fn name(&self) -> &'static str {
        self.syscall.name()
    }

    /// Its number on x86-64.
    pub fn number(&self) -> i32 {
        self.syscall.id()
    }

    /// Who carries the call out.
    pub fn route(&self) -> Route {
        match (&self.otherwise, self.passes_when.is_empty()) {
            (Action::Refuse(_), true) => Route::Refused,
            (Action::Refuse(_), false) => Route::Pass,
            (Action::Serve(_), true) => Route::Served,
            (Action::Serve(_) | Action::Check(_), _) => Route::Checked,
        }
    }

    /// Whether the filter lets a call with these arguments through.
    pub(crate) fn passes(&self, args: &[u64; 6]) -> bool {
        self.passes_when.iter().any(|tests| tests.iter().all(|test| test.holds(args)))
    }

    fn pass_when(&mut self, tests: impl Into<Vec<Test>>) -> &mut Self {
        self.passes_when.push(tests.into());
        self
    }

    /// Passes the call when its `int` argument is one of `values`.
    fn pass_values<T: TryInto<u32> + Copy>(&mut self, argument: u8, values: &[T]) -> &mut Self {
        self.passes_when.extend(values.iter().map(|&value| vec![Test::int(argument, value)]));
        self
    }

    fn gaps(&mut self, gaps: &'static str) -> &mut Self {
        self.gaps = Some(gaps);
        self
    }

    fn blocks(&mut self) -> &mut Self {
        self.blocks = true;
        self
    }

    fn repeatable(&mut self) -> &mut Self {
        self.repeatable = true;
        self
    }
}

/// Collects rows, each with the reason that was last given.
#[derive(Default)]
struct Builder {
    rows: Vec<Row>,
    reason: &'static str,
}

impl Builder {
    fn because(&mut self, reason: &'static str) {
        self.reason = reason;
    }

    fn add(&mut self, syscall: Sysno, otherwise: Action) -> &mut Row {
        let (reason, gaps, passes_when, index) = (self.reason, None, Vec::new(), self.rows.len());
        let (blocks, repeatable) = (false, false);
        self.rows.push(Row { syscall, reason, gaps, passes_when, otherwise, blocks, repeatable });
        &mut self.rows[index]
    }

    fn pass(&mut self, syscalls: &[Sysno]) {
        for &syscall in syscalls {
            self.limit(syscall, Errno::ENOSYS).pass_when([]);
        }
    }

    /// As [`Self::pass`], for calls that a signal can interrupt.
    fn pass_blocking(&mut self, syscalls: &[Sysno]) {
        for &syscall in syscalls {
            self.limit(syscall, Errno::ENOSYS).pass_when([]).blocks();
        }
    }

    /// A row that fails with `errno`, but for the arguments that it is then given to pass.
    fn limit(&mut self, syscall: Sysno, errno: Errno) -> &mut Row {
        self.add(syscall, Action::Refuse(errno))
    }

    fn refuse(&mut self, errno: Errno, syscalls: &[Sysno]) {
        for &syscall in syscalls {
            self.limit(syscall, errno);
        }
    }

    fn serve<A>(&mut self, syscall: Sysno, handler: impl IntoHandler<A>) -> &mut Row {
        self.add(syscall, Action::Serve(handler.into_handler()))
    }

    fn check<A>(&mut self, syscall: Sysno, handler: impl IntoHandler<A>) -> &mut Row {
        self.add(syscall, Action::Check(handler.into_handler()))
    }
}

static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| {
    let mut table = Builder::default();
    rows::add(&mut table);
    sockets::add(&mut table);
    refusals::add(&mut table);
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
    use super::*;

    #[test]
    fn every_syscall_has_exactly_one_row_with_a_reason() {
        let known: Vec<_> = (0..1024).filter_map(Sysno::new).map(|call| call.name()).collect();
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
