//! The only program that the kernel executes for a guest. It asks the sentry what to be: the
//! loader of a program, or the sandbox's init.
//!
//! It runs inside the sandbox and is not trusted. Nothing relocates it, so no static may hold an
//! address. It stays mapped: the tracer borrows the syscall instruction before its entry, and the
//! program's patched sites jump to its shortcut.

#![no_std]
#![no_main]
#![allow(unsafe_code, unsafe_op_in_unsafe_fn, reason = "all of it is raw syscalls and pointers")]

#[macro_use]
mod sys;
mod abi;
mod answers;
#[cfg_attr(target_arch = "aarch64", path = "../src/arch/aarch64/stub.rs")]
#[cfg_attr(target_arch = "x86_64", path = "../src/arch/x86_64/stub.rs")]
mod arch;
mod file_op;
mod file_record;
mod init;
mod load;
mod tree_op;

use core::mem::MaybeUninit;

#[repr(C)]
struct Answer {
    plan: abi::Plan,
    text: [u8; abi::TEXT_SPACE],
}

/// Static because `AT_EXECFN` points into it for the life of the program.
static mut ANSWER: MaybeUninit<Answer> = MaybeUninit::uninit();

unsafe extern "C" fn start(stack: *mut u64) -> ! {
    let answer = (&raw mut ANSWER).cast::<Answer>();
    sys::must(sys::request(abi::LOAD, answer as u64));
    let Answer { plan, text } = &*answer;
    match plan.action {
        abi::RUN_PROGRAM => load::program(plan, text.as_ptr(), stack),
        abi::RUN_SCRIPT => load::script(plan, text.as_ptr(), stack),
        abi::BE_INIT => init::run(),
        _ => sys::die(),
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: it writes a constant and exits.
    unsafe { sys::die() }
}
