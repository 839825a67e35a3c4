//! Reads a new program's arguments from the stack that the kernel built. No code of the guest's
//! has run in that address space yet, so they are the ones that the program gets.

use crate::abi::Address;
use crate::abi::MIN_PAGE_SIZE;
use crate::abi::numbers::to_usize;
use crate::task::Task;

/// The most bytes of one program's arguments that are noted.
const MAX_BYTES: usize = 32 << 10;

/// The arguments, and whether some are missing or cut short.
pub fn read(task: &Task) -> (Vec<Vec<u8>>, bool) {
    let stack = Address(task.process.image().stack);
    let Ok([count, first]) = task.memory().read::<[u64; 2]>(stack.cast()) else {
        return (Vec::new(), true);
    };
    let (count, mut text, mut complete) = (to_usize(count), Vec::new(), 0);
    // The strings lie end to end, and the page after the last may be unmapped.
    while complete < count && text.len() < MAX_BYTES {
        let next = Address(first).offset(text.len());
        let length = (MIN_PAGE_SIZE - to_usize(next.0) % MIN_PAGE_SIZE).min(MAX_BYTES - text.len());
        let Ok(bytes) = task.memory().read_bytes(next, length) else { break };
        complete += bytes.iter().filter(|&&byte| byte == 0).count();
        text.extend(bytes);
    }
    (text.split(|&byte| byte == 0).take(count).map(Vec::from).collect(), complete < count)
}
