//! Does what the kernel's ELF loader would, from a plan that the sentry has checked.

use core::sync::atomic::Ordering::Relaxed;

use crate::abi::{Object, Plan, Segment};
use crate::sys::{self, *};

const PROT_READ: u64 = 1;
const PROT_WRITE: u64 = 2;
const PROT_EXEC: u64 = 4;
const PROT_GROWSDOWN: u64 = 0x0100_0000;
const MAP_FIXED: u64 = 0x10;
const MAP_FIXED_NOREPLACE: u64 = 0x10_0000;
const AT_EMPTY_PATH: u64 = 0x1000;

const AT_PHDR: u64 = 3;
const AT_PHNUM: u64 = 5;
const AT_BASE: u64 = 7;
const AT_ENTRY: u64 = 9;
const AT_UID: u64 = 11;
const AT_EGID: u64 = 14;
const AT_EXECFN: u64 = 31;
const AT_SYSINFO_EHDR: u64 = 33;

/// `stack` is as the kernel left it: the argument count, arguments, environment, auxiliary vector.
pub unsafe fn program(plan: &Plan, path: *const u8, stack: *mut u64) -> ! {
    let page = plan.page_size;
    let bias = map(&plan.program, page);
    let entry = plan.program.entry.wrapping_add(bias);
    let (base, start) = match plan.interpreter.segment_count {
        0 => (0, entry),
        _ => {
            let base = map(&plan.interpreter, page);
            (base, plan.interpreter.entry.wrapping_add(base))
        }
    };
    if plan.executable_stack != 0 {
        let protection = PROT_READ_WRITE | PROT_EXEC | PROT_GROWSDOWN;
        must(syscall!(MPROTECT, stack as u64 & !(page - 1), page, protection));
    }
    syscall!(PRCTL, PR_SET_NAME, plan.name.as_ptr());

    let mut pair = past_null(past_null(stack.add(1)));
    while *pair != 0 {
        *pair.add(1) = match *pair {
            AT_PHDR => plan.program.headers.wrapping_add(bias),
            AT_PHNUM => plan.program.header_count,
            AT_BASE => base,
            AT_ENTRY => entry,
            key @ AT_UID..=AT_EGID => plan.ids[to_usize(key - AT_UID)],
            AT_EXECFN => {
                if plan.program.alignment == 0 {
                    move_heap(&plan.program, stack, *pair.add(1), page);
                }
                path as u64
            }
            AT_SYSINFO_EHDR => {
                crate::answers::VDSO.store(*pair.add(1), Relaxed);
                *pair.add(1)
            }
            _ => *pair.add(1),
        };
        pair = pair.add(2);
    }
    jump(start, stack)
}

/// Puts the heap above a program that lies at its own addresses, where the kernel would have. The
/// strings on the stack end at `strings_end`. A kernel without `PR_SET_MM_MAP` leaves it where it is.
unsafe fn move_heap(program: &Object, stack: *mut u64, strings_end: u64, page: u64) {
    const PR_SET_MM: u64 = 35;
    const PR_SET_MM_MAP: u64 = 14;
    const MAX_GAP: u64 = 32 << 20;
    /// No auxiliary vector and no new executable.
    const NOTHING_ELSE: u64 = 0xffff_ffff << 32;

    let (mut code, mut data) = ([u64::MAX, 0], [0, 0]);
    for segment in program.segments.iter().take(to_usize(program.segment_count)) {
        let end = segment.address + segment.file_size;
        if segment.protection & PROT_EXEC != 0 {
            code = [code[0].min(segment.address), code[1].max(end)];
        }
        data = [data[0].max(segment.address), data[1].max(end)];
    }
    // The stub's own heap is as random as this one should be.
    let gap = syscall!(BRK, 0).cast_unsigned() & (MAX_GAP - page);
    let heap = (program.start + program.span).next_multiple_of(page) + gap;
    let args = *stack.add(1);
    let env = match *past_null(stack.add(1)) {
        0 => strings_end,
        first => first,
    };
    #[rustfmt::skip]
    let map = [
        code[0], code[1], data[0], data[1], heap, heap, stack as u64, args, env, env, strings_end,
        0, NOTHING_ELSE,
    ];
    syscall!(PRCTL, PR_SET_MM, PR_SET_MM_MAP, map.as_ptr(), size_of_val(&map));
}

pub unsafe fn script(plan: &Plan, mut word: *const u8, stack: *mut u64) -> ! {
    let args = sys::allocate((plan.word_count + *stack + 1) * 8) as *mut u64;
    let mut slot = args;
    for _ in 0..plan.word_count {
        *slot = word as u64;
        slot = slot.add(1);
        while word.read_volatile() != 0 {
            word = word.add(1);
        }
        word = word.add(1);
    }
    for index in 1..*stack {
        *slot = stack.add(1 + to_usize(index)).read_volatile();
        slot = slot.add(1);
    }
    let env = past_null(stack.add(1));
    syscall!(EXECVEAT, plan.stub_descriptor, c"".as_ptr(), args, env, AT_EMPTY_PATH);
    sys::die()
}

unsafe fn past_null(mut slot: *mut u64) -> *mut u64 {
    while *slot != 0 {
        slot = slot.add(1);
    }
    slot.add(1)
}

/// Maps an object and closes its descriptor. Returns what to add to its addresses.
unsafe fn map(object: &Object, page: u64) -> u64 {
    let bias = reserve(object, page).wrapping_sub(object.start);
    for segment in object.segments.iter().take(to_usize(object.segment_count)) {
        map_segment(segment, bias, object.descriptor, page);
    }
    syscall!(CLOSE, object.descriptor);
    bias
}

unsafe fn reserve(object: &Object, page: u64) -> u64 {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if object.alignment == 0 {
        let flags = flags | MAP_FIXED_NOREPLACE;
        // If this fails, the program is only slower.
        if let Some(low) = object.low_page(page) {
            syscall!(MMAP, low, page, PROT_READ | PROT_EXEC, flags, NO_FILE);
        }
        return must(syscall!(MMAP, object.start, object.span, 0, flags, NO_FILE));
    }
    let slack = object.alignment - page;
    let found = must(syscall!(MMAP, 0, object.span + slack, 0, flags, NO_FILE));
    (found + slack) & !(object.alignment - 1)
}

unsafe fn map_segment(segment: &Segment, bias: u64, descriptor: u64, page: u64) {
    let address = segment.address.wrapping_add(bias);
    let (start, file_end) = (address & !(page - 1), address + segment.file_size);
    let (protection, flags) = (segment.protection, MAP_PRIVATE | MAP_FIXED);
    let mut mapped_end = start;
    if segment.file_size > 0 {
        mapped_end = file_end.next_multiple_of(page);
        let offset = segment.offset & !(page - 1);
        must(syscall!(MMAP, start, mapped_end - start, protection, flags, descriptor, offset));
        if segment.memory_size > segment.file_size && protection & PROT_WRITE != 0 {
            zero(file_end, mapped_end - file_end);
        }
    }
    let end = (address + segment.memory_size).next_multiple_of(page);
    if end > mapped_end {
        let flags = flags | MAP_ANONYMOUS;
        must(syscall!(MMAP, mapped_end, end - mapped_end, protection, flags, NO_FILE));
    }
}
