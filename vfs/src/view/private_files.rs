//! Decides which files the rule for `.env` files and their kin covers. It is asked as each is met,
//! so nothing is scanned.

use std::path::Path;

use crate::bytes_path::{names, split};

/// `.env.example` and its kin document the variables and hold no values.
const EXAMPLE_WORDS: &[&str] = &["defaults", "dist", "example", "sample", "schema", "template"];
/// Files that hold nothing but logins, and are hidden as `.env` files are.
#[rustfmt::skip]
pub const LOGIN_FILES: &[&str] = &[
    ".git-credentials", ".netrc", ".pgpass", ".pypirc", "id_ecdsa", "id_ed25519", "id_rsa",
];
/// Settings that may hold a credential among others, and are shown without it.
#[rustfmt::skip]
pub const SETTINGS_FILES: &[&str] = &[
    ".aider.conf.yml", ".condarc", ".envrc", ".envrc.local", ".mcp.json", ".mise.local.toml",
    ".mise.toml", ".npmrc", ".yarnrc", ".yarnrc.yml", "bunfig.toml", "credentials.toml",
    "gradle.properties", "local.properties", "mise.local.toml", "mise.toml", "pip.conf",
    "settings.local.json",
];
/// What a package ships is public, and goes with the package.
const PACKAGE_FOLDERS: &[&str] = &["node_modules", "site-packages"];

fn is_one_of(name: &[u8], known: &[&str]) -> bool {
    known.iter().any(|known| name == known.as_bytes())
}

/// Whether the host has a file at `path`. Python environments are folders named `.env`.
pub(super) fn is_file(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| !found.is_dir())
}

/// Whether `path` is named as a file of secret variables or of logins, and not as an example:
/// `.env`, `.env.*`, `.env-*`, `.env_*`, `.env~`, `*.env`, `.dev.vars*`, `.netrc` and the like.
pub fn has_env_name(path: &[u8]) -> bool {
    let name = path.rsplit(|byte| *byte == b'/').next().unwrap_or(path);
    let suffix = name.strip_prefix(b".env").or_else(|| name.strip_prefix(b".dev.vars"));
    let is_like = suffix.is_some_and(|suffix| suffix.first().is_none_or(|it| b".-_~".contains(it)))
        // Go's toolchain needs its own.
        || name.ends_with(b".env") && name != b"go.env"
        || is_one_of(name, LOGIN_FILES);
    is_like
        && !name.split(|byte| !byte.is_ascii_alphabetic()).any(|word| {
            EXAMPLE_WORDS.iter().any(|known| word.eq_ignore_ascii_case(known.as_bytes()))
        })
}

/// Whether the file at `path` is one that is shown without its credentials.
pub fn has_settings_name(path: &[u8]) -> bool {
    let (folder, name) = split(path);
    is_settings_file(folder, name)
}

pub(super) fn is_settings_file(folder: &[u8], name: &[u8]) -> bool {
    match name {
        b"config" | b"config.worktree" => names(folder).any(|name| name.ends_with(b".git")),
        _ if is_one_of(name, SETTINGS_FILES) => {
            !names(folder).any(|name| is_one_of(name, PACKAGE_FOLDERS))
        }
        _ => false,
    }
}
