//! What a git setting would make git run.
//!
//! Git keeps gaining settings that name a command, so every value counts as one unless its key is
//! known to hold data. A value is not run or expanded: each word that could be a path is taken
//! for one, since a wrong guess only names a file that nobody has.

use vfs::bytes_path::split;

use super::names::is_one_of;

/// Sections and keys whose values are only read, also where they name a file.
const DATA_SECTIONS: &[&str] =
    &["branch", "color", "commit", "http", "mailmap", "maintenance", "safe", "url", "user"];
#[rustfmt::skip]
const DATA_KEYS: &[&str] = &[
    "allowedsignersfile", "attributesfile", "excludesfile", "fetch", "ignorerevsfile", "orderfile",
    "push", "pushurl", "revocationfile", "signaturefile", "url", "worktree",
];

/// Programs that run the file named after them, less any version number.
#[rustfmt::skip]
const INTERPRETERS: &[&str] = &[
    ".", "awk", "bash", "bun", "dash", "deno", "env", "exec", "fish", "lua", "node", "perl", "php",
    "pwsh", "python", "ruby", "run", "sed", "sh", "source", "tsx", "zsh",
];

const SEPARATORS: &[u8] = b";&|()`\n";
const QUOTES: &[u8] = b"'\"";

#[derive(Debug, PartialEq, Eq)]
pub enum Named {
    /// A folder whose files git runs by their names.
    Hooks(Vec<u8>),
    /// More settings, from the folder of the file that names them.
    Include(Vec<u8>),
    /// A program or a script. A relative one is found from the top of the work tree.
    File(Vec<u8>),
    /// A program to look for on PATH.
    Program(Vec<u8>),
}

pub fn named_by(key: &str, value: &[u8]) -> Vec<Named> {
    let section = key.split('.').next().unwrap_or_default();
    let name = key.rsplit('.').next().unwrap_or_default();
    match (section, name) {
        _ if value.is_empty() => Vec::new(),
        ("core", "hookspath") => vec![Named::Hooks(value.to_vec())],
        ("init", "templatedir") => {
            vec![
                Named::Hooks([value, b"/hooks"].concat()),
                Named::File([value, b"/config"].concat()),
            ]
        }
        ("include" | "includeif", "path") => vec![Named::Include(value.to_vec())],
        ("alias", _) => {
            // A program of this name goes before the alias.
            let mut named = vec![Named::Program(format!("git-{name}").into_bytes())];
            named.extend(value.strip_prefix(b"!").into_iter().flat_map(in_command));
            named
        }
        ("credential", "helper") if !value.starts_with(b"!") && !value.starts_with(b"/") => {
            in_command(&[b"git-credential-", value].concat())
        }
        _ if DATA_SECTIONS.contains(&section) || DATA_KEYS.contains(&name) => {
            value.strip_prefix(b"ext::").map_or_else(Vec::new, in_command)
        }
        _ => in_command(value.strip_prefix(b"!").unwrap_or(value)),
    }
}

fn in_command(command: &[u8]) -> Vec<Named> {
    // Some settings are one path, and quotes may hold one with spaces.
    let whole = command.split(|byte| QUOTES.contains(byte)).map(<[u8]>::trim_ascii);
    let spaced = whole.filter(|text| text.contains(&b' ') && text.contains(&b'/'));
    let mut named: Vec<Named> = spaced.map(|text| Named::File(expand(text))).collect();

    let plain: Vec<u8> = command.iter().copied().filter(|byte| !QUOTES.contains(byte)).collect();
    let mut parts = plain.split_inclusive(|byte| SEPARATORS.contains(byte)).peekable();
    // `$(git rev-parse --show-toplevel)/tool` is a path from the top.
    let mut follows_substitution = false;
    while let Some(part) = parts.next() {
        let part_of_path = part.strip_prefix(b"/").filter(|_| follows_substitution);
        follows_substitution = matches!(part.last(), Some(b')' | b'`')) && parts.peek().is_some();
        let is_gap = |byte: &u8| byte.is_ascii_whitespace() || SEPARATORS.contains(byte);
        let words = part_of_path.unwrap_or(part).split(is_gap).filter(|word| !word.is_empty());
        let (mut is_first, mut is_script) = (true, part_of_path.is_some());
        for word in words {
            let is_option = word.starts_with(b"-") || word.contains(&b'=');
            let path = word.rsplit(|byte| b"=<".contains(byte)).next().unwrap_or(word);
            if path.contains(&b'/') || is_script && !is_option {
                named.push(Named::File(expand(path)));
            }
            if is_option || matches!(word, b"{" | b"then" | b"do" | b"else") {
                continue;
            } else if (is_first || is_script) && !word.contains(&b'/') {
                named.push(Named::Program(word.to_vec()));
            }
            (is_first, is_script) = (false, is_interpreter(word));
        }
    }
    named
}

fn is_interpreter(word: &[u8]) -> bool {
    let name = if word.contains(&b'/') { split(word).1 } else { word };
    let end = name.iter().position(u8::is_ascii_digit).unwrap_or(name.len());
    is_one_of(&name[..end], INTERPRETERS)
}

/// A path that starts with `$HOME` is in the home folder, and one with any other variable is
/// taken to start from the top.
fn expand(path: &[u8]) -> Vec<u8> {
    let slash = path.iter().position(|&byte| byte == b'/');
    match slash.map(|slash| path.split_at(slash)) {
        Some((b"$HOME" | b"${HOME}", rest)) => [b"~", rest].concat(),
        Some(([b'$', ..], rest)) => rest[1..].to_vec(),
        _ => path.to_vec(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_is_found_however_the_command_names_it() {
        for (value, file) in [
            ("tools/x", "tools/x"),
            ("./x %f", "./x"),
            ("python3.12 -u x.py --flag", "x.py"),
            ("/usr/bin/env A=1 node x.js", "x.js"),
            ("!f() { cat | sh 'x'; }; f", "x"),
            ("sh -c 'tools/x \"$1\"' -", "tools/x"),
            ("\"my tools/x\" --go", "my tools/x"),
            ("\"$(git rev-parse --show-toplevel)\"/x", "x"),
            ("`pwd`/tools/x", "tools/x"),
            ("${GIT_PREFIX:-.}/tools/x", "tools/x"),
            ("$HOME/app/x", "~/app/x"),
            ("node --require=./x.js", "./x.js"),
        ] {
            let named = named_by("filter.a.clean", value.as_bytes());
            assert!(named.contains(&Named::File(file.into())), "{value}: {named:?}");
        }
    }

    #[test]
    fn data_and_arguments_are_no_scripts() {
        for (key, value) in [
            ("commit.template", "docs/message"),
            ("blame.ignorerevsfile", "tools/revs"),
            ("submodule.lib.url", "./lib"),
            ("alias.history", "log -- src/main.rs"),
            ("alias.test", "!cargo test README"),
            ("filter.lfs.clean", "git-lfs clean -- %f"),
        ] {
            let named = named_by(key, value.as_bytes());
            assert!(named.iter().all(|it| matches!(it, Named::Program(_))), "{key}: {named:?}");
        }
    }
}
