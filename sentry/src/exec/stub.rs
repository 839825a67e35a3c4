//! The stub's executable, embedded at build time and held in a sealed memory file.
//!
//! The table of answers lies behind it in the same file, as one more segment. So the kernel maps it
//! into every guest at no cost, and only the sentry's own mapping, which is older than the seal, can
//! change it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::stat;
use nix::unistd::{Pid, ftruncate};
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::{LittleEndian as LE, U32, U64, pod};
use vfs::FileId;

use crate::abi::numbers::to_usize;
use crate::answers::StubSymbols;
use crate::answers::layout::TABLE_WORDS;
use crate::arch::MAX_PAGE_SIZE;
use crate::host;

const EXECUTABLE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stub"));
const TABLE_OFFSET: u64 = (EXECUTABLE.len() as u64).next_multiple_of(MAX_PAGE_SIZE);
const TABLE_SIZE: u64 = (TABLE_WORDS * size_of::<u64>()) as u64;

pub struct Stub {
    file: OwnedFd,
    id: FileId,
    pub symbols: StubSymbols,
    /// The table's memory, if there is one.
    pub table: Option<&'static [AtomicU64]>,
}

impl Stub {
    /// How `/proc/PID/maps` names it.
    pub const MAPPED_AS: &[u8] = b"/memfd:usrun-stub (deleted)";

    pub fn new(wants_table: bool) -> Result<Self> {
        let create = |flags| host::memfd(c"usrun-stub", libc::MFD_ALLOW_SEALING | flags);
        // Linux 6.3 added MFD_EXEC; before it, every memory file was executable.
        let file = match create(libc::MFD_EXEC) {
            Err(Errno::EINVAL) => create(0),
            other => other,
        }?;
        let size = TABLE_OFFSET + TABLE_SIZE;
        let (table, seal) = if wants_table && getrlimit(Resource::RLIMIT_FSIZE)?.0 >= size {
            host::write_at_start(&file, &with_table_segment().ok_or(Errno::ENOEXEC)?)?;
            ftruncate(&file, size.cast_signed())?;
            let words = host::map_words(file.as_fd(), TABLE_OFFSET.cast_signed(), TABLE_WORDS)?;
            (Some(words), SealFlag::F_SEAL_FUTURE_WRITE)
        } else {
            host::write_at_start(&file, EXECUTABLE)?;
            (None, SealFlag::F_SEAL_WRITE)
        };
        let fixed = SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(fixed | seal))?;
        let symbol = |name: &str| host::find_symbol(EXECUTABLE, elf::SHT_SYMTAB, name.as_bytes());
        let symbols = StubSymbols::find(symbol).ok_or(Errno::ENOEXEC)?;
        Ok(Self { id: host::id_of(&host::stat_file(&file)?), file, symbols, table })
    }

    /// Whether the stub is what the kernel executed for a process that the tracer holds.
    pub fn runs_in(&self, pid: Pid) -> bool {
        stat(&*format!("/proc/{pid}/exe"))
            .is_ok_and(|exe| host::id_of(&host::stat_of(&exe)) == self.id)
    }

    /// Its device is that of all memory files.
    pub fn id(&self) -> FileId {
        self.id
    }
}

/// The executable, with a segment for the table on the page after its last. That takes the place of
/// the dynamic section's header, which follows those of the segments, and which nothing reads.
fn with_table_segment() -> Option<Vec<u8>> {
    let mut bytes = EXECUTABLE.to_vec();
    let (header, _) = pod::from_bytes::<FileHeader64<LE>>(EXECUTABLE).ok()?;
    let table = bytes.get_mut(to_usize(header.e_phoff.get(LE))..)?;
    let count = header.e_phnum.get(LE).into();
    let (headers, _) = pod::slice_from_bytes_mut::<ProgramHeader64<LE>>(table, count).ok()?;
    let last = headers.iter().rposition(|it| it.p_type.get(LE) == elf::PT_LOAD)?;
    let end = headers[last].p_vaddr.get(LE) + headers[last].p_memsz.get(LE);
    let spare = headers[last..].iter_mut().find(|it| it.p_type.get(LE) == elf::PT_DYNAMIC)?;
    let (address, size) =
        (U64::new(LE, end.next_multiple_of(MAX_PAGE_SIZE)), U64::new(LE, TABLE_SIZE));
    *spare = ProgramHeader64 {
        p_type: U32::new(LE, elf::PT_LOAD),
        p_flags: U32::new(LE, elf::PF_R),
        p_offset: U64::new(LE, TABLE_OFFSET),
        p_vaddr: address,
        p_paddr: address,
        p_filesz: size,
        p_memsz: size,
        p_align: U64::new(LE, MAX_PAGE_SIZE),
    };
    Some(bytes)
}

impl AsFd for Stub {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use object::LittleEndian;
    use object::elf::{ET_DYN, FileHeader64, PT_INTERP, SHT_RELA, SHT_RELR};
    use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

    use super::EXECUTABLE;

    #[test]
    fn the_stub_is_a_static_pie_that_needs_no_relocation() {
        let header = FileHeader64::<LittleEndian>::parse(EXECUTABLE).unwrap();
        assert_eq!(header.e_type(LittleEndian), ET_DYN);
        let segments = header.program_headers(LittleEndian, EXECUTABLE).unwrap();
        assert!(segments.iter().all(|segment| segment.p_type(LittleEndian) != PT_INTERP));
        for section in header.section_headers(LittleEndian, EXECUTABLE).unwrap() {
            let relocates = [SHT_RELA, SHT_RELR].contains(&section.sh_type(LittleEndian));
            assert!(!relocates || section.sh_size(LittleEndian) == 0);
        }
    }
}
