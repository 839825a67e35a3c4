//! Decides which files the rule for `.env` files covers. It is asked as each is met, so nothing is
//! scanned.

use std::path::Path;

use crate::bytes_path::as_bytes;

/// `.env.example` and its kin document the variables and hold no values.
const EXAMPLE_WORDS: &[&str] = &["defaults", "dist", "example", "sample", "schema", "template"];

/// Whether the host has such a file at `path`. Python environments are folders of that name.
pub(super) fn is_env_file(path: &Path) -> bool {
    has_env_name(as_bytes(path)) && path.symlink_metadata().is_ok_and(|found| !found.is_dir())
}

/// Whether `path` ends in `.env`, `.env.*`, `.env-*` or `.env_*`, and is not named as an example.
pub fn has_env_name(path: &[u8]) -> bool {
    let name = path.rsplit(|byte| *byte == b'/').next().unwrap_or(path);
    let Some(suffix) = name.strip_prefix(b".env") else { return false };
    matches!(suffix.first(), None | Some(b'.' | b'-' | b'_'))
        && !suffix.split(|byte| !byte.is_ascii_alphabetic()).any(|word| {
            EXAMPLE_WORDS.iter().any(|known| word.eq_ignore_ascii_case(known.as_bytes()))
        })
}
