//! The stub's executable, embedded at build time and held in a sealed memory file.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::stat::stat;
use nix::unistd::Pid;
use vfs::FileId;

use crate::host;

const EXECUTABLE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stub"));

pub struct Stub {
    file: OwnedFd,
    id: FileId,
}

impl Stub {
    /// How `/proc/PID/maps` names it.
    pub const MAPPED_AS: &[u8] = b"/memfd:usrun-stub (deleted)";

    pub fn new() -> Result<Self> {
        let create = |flags| host::memfd(c"usrun-stub", libc::MFD_ALLOW_SEALING | flags);
        // Linux 6.3 added MFD_EXEC; before it, every memory file was executable.
        let file = match create(libc::MFD_EXEC) {
            Err(Errno::EINVAL) => create(0),
            other => other,
        }?;
        host::write_at_start(&file, EXECUTABLE)?;
        let size = SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK;
        fcntl(&file, FcntlArg::F_ADD_SEALS(size | SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_SEAL))?;
        Ok(Self { id: host::id_of(&host::stat_file(&file)?), file })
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
