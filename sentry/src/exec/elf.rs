//! Checks an ELF file and turns it into the stub's plan. It takes bytes, and does no I/O itself.

use nix::Result;
use nix::errno::Errno::{self, ENOEXEC};
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::FileHeader;

use super::abi::{MAX_SEGMENTS, Object, Segment};
use crate::abi::numbers::to_usize;
use crate::arch::{ADDRESS_SPACE, ELF_MACHINE};
use crate::host::page_size;

const MAX_HEADER_BYTES: usize = 65536;
const MAX_ALIGNMENT: u64 = 1 << 30;

#[derive(Debug)]
pub struct Elf {
    pub object: Object,
    pub interpreter: Option<Vec<u8>>,
    pub executable_stack: bool,
}

/// `read` returns exactly the bytes at an offset and of a length, or fails.
pub fn parse(read: impl Fn(u64, usize) -> Result<Vec<u8>>, file_size: u64) -> Result<Elf> {
    let bytes = read(0, size_of::<FileHeader64<LE>>()).map_err(|_| ENOEXEC)?;
    let header = FileHeader64::<LE>::parse(&*bytes).map_err(|_| ENOEXEC)?;
    let (kind, count) = (header.e_type.get(LE), usize::from(header.e_phnum.get(LE)));
    let length = count * size_of::<ProgramHeader64<LE>>();
    if header.e_machine.get(LE) != ELF_MACHINE
        || ![elf::ET_EXEC, elf::ET_DYN].contains(&kind)
        || usize::from(header.e_phentsize.get(LE)) != size_of::<ProgramHeader64<LE>>()
        || length > MAX_HEADER_BYTES
    {
        return Err(ENOEXEC);
    }
    let table = read(header.e_phoff.get(LE), length).map_err(|_| ENOEXEC)?;
    let headers: &[ProgramHeader64<LE>] =
        object::pod::slice_from_all_bytes(&table).map_err(|()| ENOEXEC)?;
    let of_type = |wanted| headers.iter().filter(move |header| header.p_type.get(LE) == wanted);

    let segments = of_type(elf::PT_LOAD).map(|header| segment(header, file_size));
    let mut object = layout(&segments.collect::<Result<Vec<_>>>()?, header.e_phoff.get(LE))?;
    (object.entry, object.header_count) = (header.e_entry.get(LE), count as u64);
    if kind == elf::ET_DYN {
        let wanted = of_type(elf::PT_LOAD).map(|header| header.p_align.get(LE));
        let sound = wanted.filter(|&align| align.is_power_of_two() && align <= MAX_ALIGNMENT);
        object.alignment = sound.fold(page_size(), u64::max);
    }
    let interpreter = of_type(elf::PT_INTERP).next().map(|header| interpreter(header, &read));
    let executable_stack =
        of_type(elf::PT_GNU_STACK).any(|header| header.p_flags.get(LE) & elf::PF_X != 0);
    Ok(Elf { object, interpreter: interpreter.transpose()?, executable_stack })
}

fn segment(header: &ProgramHeader64<LE>, size_of_file: u64) -> Result<Segment> {
    let (address, offset) = (header.p_vaddr.get(LE), header.p_offset.get(LE));
    let (file_size, memory_size) = (header.p_filesz.get(LE), header.p_memsz.get(LE));
    let within = |start: u64, size, end| start.checked_add(size).is_some_and(|sum| sum <= end);
    let in_file =
        address % page_size() == offset % page_size() && within(offset, file_size, size_of_file);
    if file_size > memory_size
        || !within(address, memory_size, ADDRESS_SPACE)
        || file_size > 0 && !in_file
    {
        return Err(ENOEXEC);
    }
    let rights = [(elf::PF_R, 1), (elf::PF_W, 2), (elf::PF_X, 4)];
    let granted = rights.iter().filter(|(flag, _)| header.p_flags.get(LE) & flag != 0);
    let protection = granted.map(|(_, protection)| protection).sum();
    Ok(Segment { address, offset, file_size, memory_size, protection })
}

fn layout(segments: &[Segment], headers_at: u64) -> Result<Object> {
    let start = segments.iter().map(|segment| segment.address).min().ok_or(ENOEXEC)?;
    let start = start - start % page_size();
    let end =
        segments.iter().map(|segment| segment.address + segment.memory_size).fold(0, u64::max);
    if segments.len() > MAX_SEGMENTS || end == start {
        return Err(ENOEXEC);
    }
    let headers = segments.iter().find_map(|segment| {
        let inside = headers_at.checked_sub(segment.offset)?;
        (inside < segment.file_size).then(|| segment.address + inside)
    });
    let (span, segment_count) = (end.next_multiple_of(page_size()) - start, segments.len() as u64);
    let headers = headers.unwrap_or(0);
    let mut object = Object { start, span, headers, segment_count, ..Object::default() };
    object.segments[..segments.len()].copy_from_slice(segments);
    Ok(object)
}

fn interpreter(
    header: &ProgramHeader64<LE>,
    read: impl Fn(u64, usize) -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let length = to_usize(header.p_filesz.get(LE));
    if !(2..=4096).contains(&length) {
        return Err(ENOEXEC);
    }
    let mut path = read(header.p_offset.get(LE), length).map_err(|_| Errno::EIO)?;
    if path.last() != Some(&0) {
        return Err(ENOEXEC);
    }
    path.truncate(path.iter().take_while(|&&byte| byte != 0).count());
    Ok(path)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse_bytes(file: &[u8]) -> Result<Elf> {
        let read = |offset, length| {
            let rest = file.get(to_usize(offset)..).and_then(|rest| rest.get(..length));
            rest.map(<[u8]>::to_vec).ok_or(Errno::EIO)
        };
        parse(read, file.len() as u64)
    }

    #[test]
    fn a_dynamic_program_names_its_interpreter() {
        let shell = std::fs::read("/bin/sh").unwrap();
        let elf = parse_bytes(&shell).unwrap();
        assert!(elf.interpreter.unwrap().starts_with(b"/lib"));
        assert!((elf.object.start..elf.object.start + elf.object.span).contains(&elf.object.entry));
        assert_eq!(parse_bytes(&shell[..5000]).unwrap_err(), ENOEXEC);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 3000,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn damaged_headers_give_an_error_or_a_plan_within_bounds(
            damage in prop::collection::vec((0..800usize, any::<u8>()), 1..12),
        ) {
            let mut file = std::fs::read("/bin/sh").unwrap();
            damage.into_iter().for_each(|(at, byte)| file[at] = byte);
            if let Ok(Elf { object, .. }) = parse_bytes(&file) {
                for segment in &object.segments[..to_usize(object.segment_count)] {
                    prop_assert!(segment.address >= object.start);
                    prop_assert!(segment.address + segment.memory_size <= object.start + object.span);
                }
            }
        }
    }
}
