//! The `futex` operations that the filter does not pass.

use nix::Result;
use nix::errno::Errno;
use syscalls::Sysno;

use super::call::Call;
use crate::abi::Pointer;
use crate::abi::numbers::register;
use crate::task::{InjectedCall, Reply};

/// A shared futex may be in a host file, and a host process that was requeued would never get its
/// wake-up. So those that were to be requeued are woken, which every waiter must be ready for.
pub fn futex(
    call: &Call,
    word: Pointer<u32>,
    operation: i32,
    to_wake: i32,
    to_requeue: i32,
    _other: u64,
    expected: u32,
) -> Result<Reply> {
    match operation {
        libc::FUTEX_REQUEUE | libc::FUTEX_CMP_REQUEUE if to_wake.min(to_requeue) < 0 => {
            return Err(Errno::EINVAL);
        }
        libc::FUTEX_CMP_REQUEUE if call.memory().read(word)? != expected => {
            return Err(Errno::EAGAIN);
        }
        libc::FUTEX_REQUEUE | libc::FUTEX_CMP_REQUEUE => {}
        _ => return Err(Errno::ENOSYS),
    }
    Ok(match to_wake.saturating_add(to_requeue) {
        0 => Reply::OK,
        count => {
            let args = [word.0.0, register(libc::FUTEX_WAKE), register(count)];
            Reply::Inject(InjectedCall::new(Sysno::futex, args))
        }
    })
}
