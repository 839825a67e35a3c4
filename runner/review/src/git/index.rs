//! What a git index stages, apart from the file status that `git status` refreshes in it.

use vfs::bytes_path::split;

use crate::git_index::each_entry;

/// The sizes of an object's name under SHA-1 and SHA-256.
const HASH_SIZES: [usize; 2] = [20, 32];

/// Every entry's path, mode, object and flags. `None` if the index is damaged, or is split and so
/// says only part of what is staged.
pub fn staged(index: &[u8]) -> Option<Vec<u8>> {
    HASH_SIZES.into_iter().find_map(|hash_size| {
        let (mut rest, mut staged) = (index, Vec::new());
        each_entry(&mut rest, hash_size, |path, [mode, object]| {
            [mode, object, path, b"\0"].iter().for_each(|part| staged.extend_from_slice(part));
        })
        .ok()?;
        // Only with the right size do the extensions end where the checksum starts.
        while rest.len() != hash_size {
            let (name, after) =
                rest.split_first_chunk::<4>().filter(|(name, _)| *name != b"link")?;
            let (length, after) = after.split_first_chunk::<4>()?;
            name.iter().all(u8::is_ascii_alphabetic).then_some(())?;
            rest = after.get(u32::from_be_bytes(*length) as usize..)?;
        }
        Some(staged)
    })
}

/// The tracked paths that are named like `.env` files, under either hash size.
pub fn env_files(index: &[u8]) -> Vec<Vec<u8>> {
    let mut found = Vec::new();
    for hash_size in HASH_SIZES {
        // What was read before an error counts too.
        drop(each_entry(index, hash_size, |path, _| {
            found.extend(split(path).1.starts_with(b".env").then(|| path.to_vec()));
        }));
    }
    found
}
