//! Memory that the sentry shares with guests: the table of answers, and the kernel's vDSO.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU64;

use nix::Result;
use nix::errno::Errno;
use object::elf::{FileHeader64, SHT_DYNSYM};
use object::read::elf::{FileHeader, Sym};
use object::{NativeEndian, pod};

/// This kernel's, which on arm64 may be 4, 16 or 64 KiB.
pub fn page_size() -> u64 {
    // SAFETY: the call takes no pointer.
    unsafe { libc::getauxval(libc::AT_PAGESZ) }
}

/// Maps `count` words of a memory file for good. The file must hold them, and never shrink.
pub fn map_words(file: BorrowedFd<'_>, offset: i64, count: usize) -> Result<&'static [AtomicU64]> {
    let (rights, length) = (libc::PROT_READ | libc::PROT_WRITE, count * size_of::<u64>());
    // SAFETY: the mapping is new and is never removed, and any bytes are a valid atomic.
    unsafe {
        let none = std::ptr::null_mut();
        let start = libc::mmap(none, length, rights, libc::MAP_SHARED, file.as_raw_fd(), offset);
        Errno::result(start).map(|start| std::slice::from_raw_parts(start.cast(), count))
    }
}

/// The value of a symbol in the `table` of that type, in a 64-bit ELF file.
pub fn find_symbol(file: &[u8], table: u32, name: &[u8]) -> Option<u64> {
    let sections = FileHeader64::parse(file).ok()?.sections(NativeEndian, file).ok()?;
    let symbols = sections.symbols(NativeEndian, file, table).ok()?;
    let symbol = symbols.iter().find(|it| symbols.symbol_name(NativeEndian, it) == Ok(name))?;
    Some(symbol.st_value(NativeEndian))
}

/// How far into the vDSO a function is. Every 64-bit process has the same one.
pub fn vdso_offset(name: &[u8]) -> Option<u64> {
    // SAFETY: the call takes no pointer.
    let start = usize::try_from(unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) }).ok()?;
    let start = (start != 0).then(|| std::ptr::with_exposed_provenance::<u8>(start))?;
    // SAFETY: the kernel maps the whole file there for good, and its section headers come last.
    let bytes = |length| unsafe { std::slice::from_raw_parts(start, length) };
    let size = size_of::<FileHeader64<NativeEndian>>();
    let (header, _) = pod::from_bytes::<FileHeader64<NativeEndian>>(bytes(size)).ok()?;
    let sections = [header.e_shnum, header.e_shentsize].map(|it| usize::from(it.get(NativeEndian)));
    let length = usize::try_from(header.e_shoff(NativeEndian)).ok()? + sections[0] * sections[1];
    // Old kernels linked it at an address of its own, which is no offset.
    find_symbol(bytes(length), SHT_DYNSYM, name).filter(|&offset| offset < length as u64)
}
