//! One row of the table, and the builder that rows are written with.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use nix::errno::Errno;
use syscalls::Sysno;

use super::handler::{Handler, IntoHandler};

/// What becomes of one syscall.
pub struct Row {
    syscall: Sysno,
    /// Why it takes its route.
    pub reason: &'static str,
    /// Where it is known to differ from Linux.
    pub gaps: Option<&'static str>,
    /// The filter lets the call through if all the tests of any one of these hold.
    pub(super) passes_when: Vec<Vec<Test>>,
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
    pub argument: u8,
    pub mask: u64,
    pub value: u64,
    /// How the masked argument must compare with the value, both unsigned.
    pub order: Ordering,
}

impl Test {
    /// The `int` argument has this value.
    pub(super) fn int(argument: u8, value: impl TryInto<u32>) -> Self {
        let value = value.try_into().unwrap_or_else(|_| panic!("a row tests a negative value"));
        Self { argument, mask: u32::MAX.into(), value: value.into(), order: Ordering::Equal }
    }

    /// All 64 bits of the argument are these.
    pub(super) fn equal(argument: u8, value: u64) -> Self {
        Self { argument, mask: u64::MAX, value, order: Ordering::Equal }
    }

    /// The pointer argument is null.
    pub(super) fn null(argument: u8) -> Self {
        Self::clear(argument, u64::MAX)
    }

    /// None of these bits is set in the argument.
    pub(super) fn clear(argument: u8, mask: u64) -> Self {
        Self { argument, mask, value: 0, order: Ordering::Equal }
    }

    /// The unsigned argument is greater than this.
    pub(super) fn above(argument: u8, value: u64) -> Self {
        Self { argument, mask: u64::MAX, value, order: Ordering::Greater }
    }

    /// One of these sets of tests holds unless the `int` argument is in one of the sorted `ranges`.
    fn outside(argument: u8, ranges: &[RangeInclusive<u32>]) -> Vec<Vec<Self>> {
        let bound = |order, value| Self { order, ..Self::int(argument, value) };
        let mut gaps = vec![Vec::new()];
        for (index, range) in ranges.iter().enumerate() {
            gaps[index].push(bound(Ordering::Less, *range.start()));
            gaps.push(vec![bound(Ordering::Greater, *range.end())]);
        }
        gaps
    }

    fn holds(&self, args: &[u64; 6]) -> bool {
        (args[usize::from(self.argument)] & self.mask).cmp(&self.value) == self.order
    }
}

impl Row {
    /// The syscall's name.
    pub fn name(&self) -> &'static str {
        self.syscall.name()
    }

    /// Its number on this architecture.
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

    pub(super) fn pass_when(&mut self, tests: impl Into<Vec<Test>>) -> &mut Self {
        self.passes_when.push(tests.into());
        self
    }

    /// Passes the call when its `int` argument is one of `values`.
    pub(super) fn pass_values<T: TryInto<u32> + Copy>(
        &mut self,
        argument: u8,
        values: &[T],
    ) -> &mut Self {
        self.passes_when.extend(values.iter().map(|&value| vec![Test::int(argument, value)]));
        self
    }

    /// Passes the call when `tests` hold and its descriptor has none of these `numbers`.
    pub(super) fn pass_unless_on(
        &mut self,
        numbers: &[RangeInclusive<u32>],
        tests: &[Test],
    ) -> &mut Self {
        let gaps = Test::outside(0, numbers);
        self.passes_when.extend(gaps.iter().map(|gap| [tests, gap].concat()));
        self
    }

    pub(super) fn gaps(&mut self, gaps: &'static str) -> &mut Self {
        self.gaps = Some(gaps);
        self
    }

    pub(super) fn blocks(&mut self) -> &mut Self {
        self.blocks = true;
        self
    }

    pub(super) fn repeatable(&mut self) -> &mut Self {
        self.repeatable = true;
        self
    }
}

/// Collects rows, each with the reason that was last given.
#[derive(Default)]
pub(super) struct Builder {
    pub rows: Vec<Row>,
    reason: &'static str,
}

impl Builder {
    pub(super) fn because(&mut self, reason: &'static str) {
        self.reason = reason;
    }

    /// Gives the next rows the reason that the row of `syscall` has.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn because_of(&mut self, syscall: Sysno) {
        let row = self.rows.iter().find(|row| row.syscall == syscall);
        self.reason = row.expect("the common rows come first").reason;
    }

    fn add(&mut self, syscall: Sysno, otherwise: Action) -> &mut Row {
        let (reason, gaps, passes_when, index) = (self.reason, None, Vec::new(), self.rows.len());
        let (blocks, repeatable) = (false, false);
        self.rows.push(Row { syscall, reason, gaps, passes_when, otherwise, blocks, repeatable });
        &mut self.rows[index]
    }

    pub(super) fn pass(&mut self, syscalls: &[Sysno]) {
        for &syscall in syscalls {
            self.limit(syscall, Errno::ENOSYS).pass_when([]);
        }
    }

    /// As [`Self::pass`], for calls that a signal can interrupt.
    pub(super) fn pass_blocking(&mut self, syscalls: &[Sysno]) {
        for &syscall in syscalls {
            self.limit(syscall, Errno::ENOSYS).pass_when([]).blocks();
        }
    }

    /// A row that fails with `errno`, but for the arguments that it is then given to pass.
    pub(super) fn limit(&mut self, syscall: Sysno, errno: Errno) -> &mut Row {
        self.add(syscall, Action::Refuse(errno))
    }

    pub(super) fn refuse(&mut self, errno: Errno, syscalls: &[Sysno]) {
        for &syscall in syscalls {
            self.limit(syscall, errno);
        }
    }

    pub(super) fn serve<A>(&mut self, syscall: Sysno, handler: impl IntoHandler<A>) -> &mut Row {
        self.add(syscall, Action::Serve(handler.into_handler()))
    }

    pub(super) fn check<A>(&mut self, syscall: Sysno, handler: impl IntoHandler<A>) -> &mut Row {
        self.add(syscall, Action::Check(handler.into_handler()))
    }
}
