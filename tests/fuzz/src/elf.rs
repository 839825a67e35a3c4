//! ELF headers. The stub maps what the plan says without checking it, so the plan must be sound.
//!
//! An input is the file's size in eight bytes, and then the file's start. The rest reads as zeros.

use nix::errno::Errno;
use sentry::elf;

const PAGE: u64 = 4096;

pub fn check(input: &[u8]) -> bool {
    let Some((size, start)) = input.split_first_chunk() else { return false };
    let size = u64::from_le_bytes(*size);
    let read = |offset: u64, length: usize| {
        assert!(length <= 1 << 16, "the parser asked for {length} bytes");
        offset.checked_add(length as u64).filter(|&end| end <= size).ok_or(Errno::EIO)?;
        let known = usize::try_from(offset).ok().and_then(|offset| start.get(offset..));
        let mut bytes: Vec<u8> = known.unwrap_or_default().iter().take(length).copied().collect();
        bytes.resize(length, 0);
        Ok(bytes)
    };
    let Ok(elf::Elf { object, interpreter, .. }) = elf::parse(read, size) else { return false };

    let end = object.start + object.span;
    assert!(object.start % PAGE == 0 && object.span % PAGE == 0 && object.span > 0);
    assert!(object.alignment == 0 || object.alignment.is_power_of_two());
    assert!(object.headers == 0 || (object.start..end).contains(&object.headers));
    assert!(object.segment_count > 0);
    for segment in &object.segments[..usize::try_from(object.segment_count).unwrap()] {
        assert!(object.start <= segment.address && segment.address + segment.memory_size <= end);
        assert!(segment.file_size <= segment.memory_size && segment.protection <= 7);
        if segment.file_size > 0 {
            assert!(segment.offset + segment.file_size <= size);
            assert_eq!(segment.offset % PAGE, segment.address % PAGE);
        }
    }
    assert!(interpreter.is_none_or(|path| path.len() < 4096 && !path.contains(&0)));
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |path| {
        let file = std::fs::read(path).unwrap();
        [&(file.len() as u64).to_le_bytes(), &file[..2048]].concat()
    };
    vec![seed("/bin/sh"), seed("/usr/bin/env")]
}
