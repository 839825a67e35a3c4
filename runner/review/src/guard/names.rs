//! The names that programs read from any folder, and then run what they say.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;
use vfs::bytes_path::names;

use super::Hold;

/// Paths that are held back at any depth, with all below them and in any case of letters. A `*`
/// stands for any part of one name, and `.EXT` for each of [`EXTENSIONS`].
#[rustfmt::skip]
const HELD: &[(Hold, &[&str])] = &[
    (Hold::Policy, &["usrun.toml", ".usrun.toml", ".usrun"]),
    (Hold::Envrc, &[
        ".envrc", ".envrc.*", ".direnv", ".autoenv", ".autoenv*.zsh", ".shadowenv.d", ".rvmrc",
        "mise.toml", "mise.*.toml", ".mise.toml", ".mise.*.toml", ".mise", ".miserc.toml",
        "mise/config*.toml", "mise/conf.d", ".config/mise", ".rtx.toml", ".rtx.*.toml",
    ]),
    (Hold::GitHook, &[
        ".githooks", ".git-hooks", ".husky", ".huskyrc", ".huskyrc.EXT", "husky.config.EXT",
        ".pre-commit-config.EXT", "prek.toml", ".overcommit.yml", "hk.pkl",
        "lefthook.EXT", ".lefthook.EXT", "lefthook-local.EXT", ".lefthook-local.EXT",
        ".lefthook", ".lefthook-local", ".config/lefthook", ".config/lefthook-local",
        ".lintstagedrc", ".lintstagedrc.EXT", "lint-staged.config.EXT",
        ".simple-git-hooks.EXT", "simple-git-hooks.EXT",
    ]),
    (Hold::AgentSettings, &[
        ".claude", ".claude.json", ".codex", ".cursor", ".gemini", ".windsurf", ".continue",
        ".mcp.EXT", ".aider.conf.EXT", "opencode.EXT", ".opencode.EXT", ".opencode",
        ".github/hooks", ".github/copilot", ".github/mcp.json", ".copilot",
        "crush.json", ".crush.json", ".crush", ".cline", ".clinerules/hooks", ".roo", ".kilocode",
        ".agents", ".amazonq", ".amp", ".augment", ".devin", ".factory", ".goose", ".junie",
        ".kiro", ".openhands", ".pi", ".qwen", ".trae", ".vibe",
    ]),
    (Hold::EditorSettings, &[
        ".vscode", "*.code-workspace", ".idea", ".run", ".fleet", ".theia", ".zed", ".helix",
        ".devcontainer", ".devcontainer.json", "*.sublime-project",
        ".exrc", ".vimrc", ".gvimrc", ".lvimrc", ".vim", ".nvimrc", ".nvim.lua", ".nvim",
        ".lazy.lua", ".neoconf.json", ".dir-locals.el", ".dir-locals-2.el", ".gdbinit", ".lldbinit",
    ]),
];

/// The formats that a tool may take its settings in.
const EXTENSIONS: &[&str] =
    &["json", "jsonc", "json5", "yaml", "yml", "toml", "js", "cjs", "mjs", "ts"];

/// A name that only a `*` matches, and that ends so, is for people to copy.
const SAMPLE_ENDINGS: &[&str] = &[".example", ".sample", ".template", ".dist"];

/// Folders of installed packages. They often ship their authors' settings, which nothing reads.
const PACKAGE_FOLDERS: &[&str] = &["node_modules", "site-packages"];

/// The hooks that git runs, from githooks(5).
#[rustfmt::skip]
const HOOKS: &[&str] = &[
    "applypatch-msg", "commit-msg", "fsmonitor-watchman", "p4-changelist", "p4-post-changelist",
    "p4-pre-submit", "p4-prepare-changelist", "post-applypatch", "post-checkout", "post-commit",
    "post-index-change", "post-merge", "post-receive", "post-rewrite", "post-update",
    "pre-applypatch", "pre-auto-gc", "pre-commit", "pre-merge-commit", "pre-push", "pre-rebase",
    "pre-receive", "prepare-commit-msg", "proc-receive", "push-to-checkout",
    "reference-transaction", "sendemail-validate", "update",
];

/// [`HELD`], arranged so that a name costs one look-up and a few comparisons.
#[derive(Default)]
struct Table {
    exact: FxHashMap<Vec<u8>, Hold>,
    /// What comes before and after the `*`.
    wildcards: Vec<(&'static str, &'static str, Hold)>,
    /// A folder's name, and the pattern of a name in it.
    pairs: Vec<(&'static str, &'static str, Hold)>,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let mut table = Table::default();
    for &(hold, patterns) in HELD {
        for pattern in patterns {
            if let Some((folder, name)) = pattern.split_once('/') {
                table.pairs.push((folder, name, hold));
            } else if let Some((start, end)) = pattern.split_once('*') {
                table.wildcards.push((start, end, hold));
            } else if let Some(stem) = pattern.strip_suffix("EXT") {
                let spellings = EXTENSIONS.iter().map(|extension| format!("{stem}{extension}"));
                table.exact.extend(spellings.map(|name| (name.into_bytes(), hold)));
            } else {
                table.exact.insert(pattern.as_bytes().to_vec(), hold);
            }
        }
    }
    table
});

pub fn is_one_of(name: &[u8], known: &[&str]) -> bool {
    known.iter().any(|known| name.eq_ignore_ascii_case(known.as_bytes()))
}

/// Whether git runs a hook of this name.
pub fn is_hook(name: &[u8]) -> bool {
    is_one_of(name, HOOKS)
}

/// Whether no name below a folder of this name counts. In a git folder, a branch may have any.
pub fn is_opaque(name: &[u8]) -> bool {
    name == b".git" || is_one_of(name, PACKAGE_FOLDERS)
}

fn has_ends(name: &[u8], start: &str, end: &str) -> bool {
    name.strip_prefix(start.as_bytes()).is_some_and(|rest| rest.ends_with(end.as_bytes()))
        && !SAMPLE_ENDINGS.iter().any(|ending| name.ends_with(ending.as_bytes()))
}

/// Why `name` is held in a folder called `folder`.
fn hold_in(folder: &[u8], name: &[u8]) -> Option<Hold> {
    // Most names cost no more than this.
    if !name.contains(&b'.') && !TABLE.pairs.iter().any(|(it, ..)| is_one_of(folder, &[it])) {
        return None;
    }
    let name = name.to_ascii_lowercase();
    let matches = |pattern: &str| match pattern.split_once('*') {
        Some((start, end)) => has_ends(&name, start, end),
        None => name == pattern.as_bytes(),
    };
    let mut wildcards = TABLE.wildcards.iter();
    let mut pairs = TABLE.pairs.iter();
    let found = (wildcards.find(|(start, end, _)| has_ends(&name, start, end)))
        .or_else(|| pairs.find(|(it, pattern, _)| is_one_of(folder, &[it]) && matches(pattern)));
    TABLE.exact.get(&name).or(found.map(|(.., hold)| hold)).copied()
}

/// Why a path of the project, given from its top, is held for a name in it.
pub fn hold(relative: &[u8]) -> Option<Hold> {
    let mut rest = names(relative).take_while(|name| !is_opaque(name)).peekable();
    let mut folder: &[u8] = b"";
    while let Some(name) = rest.next() {
        // These are checkouts, and each is judged as the project is.
        let has_worktrees = name == b".claude" && rest.peek() == Some(&&b"worktrees"[..]);
        if let Some(hold) = hold_in(folder, name).filter(|_| !has_worktrees) {
            return Some(hold);
        }
        folder = name;
    }
    None
}

/// The patterns of the names that are held only in a folder called `name`.
pub fn held_inside(name: &[u8]) -> impl Iterator<Item = (&'static str, Hold)> {
    let pairs = TABLE.pairs.iter().filter(move |(folder, ..)| is_one_of(name, &[folder]));
    pairs.map(|&(_, pattern, hold)| (pattern, hold))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_holds_its_own_spellings() {
        for &(reason, patterns) in HELD {
            for pattern in patterns {
                let name = pattern.replace('*', "x").replace("EXT", "yaml");
                for path in [format!("a/{name}"), format!("{}/b", name.to_uppercase())] {
                    assert_eq!(hold(path.as_bytes()), Some(reason), "{path}");
                }
                assert_eq!(hold(format!("node_modules/a/{name}").as_bytes()), None);
            }
        }
    }

    #[test]
    fn look_alikes_are_not_held() {
        for path in [
            ".envrc.example",
            ".github/CODEOWNERS",
            ".config",
            "bin/mise",
            "mise/src/config.rs",
            "docs/lefthook.md",
            "src/hooks/use.ts",
            "config.toml",
            ".claude/worktrees/a/src/main.rs",
        ] {
            assert_eq!(hold(path.as_bytes()), None, "{path}");
        }
        assert_eq!(hold(b".claude/worktrees/a/.envrc"), Some(Hold::Envrc));
        assert_eq!(hold(b".claude/worktrees/a/.claude/x"), Some(Hold::AgentSettings));
    }
}
