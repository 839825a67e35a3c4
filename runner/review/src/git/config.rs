//! Telling harmless git settings from those that may name a command.
//!
//! Git keeps gaining settings that run something, so this lists the harmless ones. A line that
//! it cannot read with certainty counts as harmful.

use vfs::bytes_path::names;

/// What `init`, `clone`, `remote`, `branch`, `submodule`, `worktree` and everyday setup write.
const HARMLESS: &[(&str, &[&str])] = &[
    ("core", &["repositoryformatversion", "filemode", "bare", "logallrefupdates", "symlinks"]),
    ("core", &["ignorecase", "precomposeunicode", "autocrlf", "safecrlf", "eol", "quotepath"]),
    ("core", &["sparsecheckout", "sparsecheckoutcone", "untrackedcache", "compression"]),
    ("extensions", &["objectformat", "refstorage", "worktreeconfig", "partialclone"]),
    ("extensions", &["relativeworktrees", "submodulepathconfig"]),
    ("user", &["name", "email", "useconfigonly"]),
    ("remote", &["fetch", "push", "tagopt", "mirror", "prune", "promisor", "partialclonefilter"]),
    ("remote", &["gh-resolved"]),
    ("branch", &["merge", "rebase", "description", "autosetupmerge", "vscode-merge-base"]),
    ("submodule", &["active", "branch"]),
    ("init", &["defaultbranch"]),
    ("pull", &["rebase", "ff"]),
    ("push", &["default", "autosetupremote", "followtags"]),
    ("fetch", &["prune"]),
    ("merge", &["ff", "conflictstyle"]),
    ("rebase", &["autostash", "autosquash"]),
    ("commit", &["gpgsign", "verbose"]),
    ("tag", &["gpgsign"]),
    ("gc", &["auto", "autodetach"]),
    ("maintenance", &["auto"]),
    ("index", &["version", "sparse"]),
    ("color", &["ui"]),
    ("advice", &["detachedhead"]),
    ("lfs", &["repositoryformatversion"]),
];

/// Settings whose value is a remote, which is harmless unless it names a transport helper.
const ADDRESSES: &[(&str, &str)] = &[
    ("remote", "url"),
    ("remote", "pushurl"),
    ("submodule", "url"),
    ("branch", "remote"),
    ("branch", "pushremote"),
];

#[derive(PartialEq, Eq)]
pub struct Setting<'a> {
    pub section: String,
    subsection: &'a [u8],
    pub key: String,
    pub value: &'a [u8],
}

/// Each setting in turn, or the line itself where it is not plain.
pub fn parse(text: &[u8]) -> Vec<Result<Setting<'_>, &[u8]>> {
    let word = |text: &[u8]| {
        let is_word = text.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'-');
        is_word.then(|| String::from_utf8_lossy(text).to_ascii_lowercase())
    };
    let cut = |text, at: u8| {
        let mut parts = <[u8]>::splitn(text, 2, move |&byte| byte == at).map(<[u8]>::trim_ascii);
        (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
    };
    let mut header = None;
    let mut settings = Vec::new();
    let mut is_continued = false;
    for line in text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii) {
        if std::mem::replace(&mut is_continued, line.ends_with(b"\\")) || is_continued {
            // Git may read these lines as one, so the section is no longer certain.
            header = None;
            settings.push(Err(line));
        } else if let Some(rest) = line.strip_prefix(b"[") {
            let inner = rest.strip_suffix(b"]").filter(|inner| !inner.contains(&b']'));
            header = inner.map(|inner| cut(inner, b' ')).and_then(|(a, b)| Some((word(a)?, b)));
            settings.extend(header.is_none().then_some(Err(line)));
        } else if !matches!(line.first(), None | Some(b'#' | b';')) {
            let (key, value) = cut(line, b'=');
            let setting = header.clone().zip(word(key));
            let setting = setting.map(|((section, subsection), key)| Setting {
                section,
                subsection,
                key,
                value,
            });
            settings.push(setting.ok_or(line));
        }
    }
    settings
}

/// Whether `new`, the settings in `git_dir`, could make git run something that `old` did not.
pub fn adds_risk(old: &[u8], new: &[u8], git_dir: &[u8]) -> bool {
    let (old_settings, new_settings) = (parse(old), parse(new));
    // A line that is not plain means something else in another place, so it must stay in its own.
    let first_unclear = new_settings.iter().position(Result::is_err).unwrap_or(new_settings.len());
    let unclear = new_settings.iter().rposition(Result::is_err).map(|last| first_unclear..=last);
    let is_moved = unclear.is_some_and(|span| {
        let span = &new_settings[first_unclear.saturating_sub(1)..=*span.end()];
        !old_settings.windows(span.len()).any(|window| window == span)
    });
    is_moved
        || (new_settings.iter().filter(|setting| !old_settings.contains(setting)))
            .any(|setting| !setting.as_ref().is_ok_and(|setting| is_harmless(setting, git_dir)))
}

fn is_harmless(setting: &Setting, git_dir: &[u8]) -> bool {
    let (section, key, value) = (setting.section.as_str(), setting.key.as_str(), setting.value);
    let is_literal = !value.iter().any(|byte| b"\"\\".contains(byte));
    if ADDRESSES.contains(&(section, key)) {
        let helper = value.split(|&byte| byte == b'/').next().unwrap_or_default();
        return is_literal
            && !value.starts_with(b"-")
            && !helper.windows(2).any(|two| two == b"::");
    }
    if (section, key) == ("core", "worktree") {
        // A submodule's leads from `.git/modules` back into the work tree, and no further up.
        let depth = names(git_dir).rev().position(|name| name == b".git").unwrap_or(0);
        let mut steps = names(value).skip_while(|&name| name == b"..").peekable();
        let climbs = names(value).take_while(|&name| name == b"..").count();
        return is_literal
            && (depth >= 2 && climbs == depth + 1 && !value.starts_with(b"/"))
            && steps.peek().is_some()
            && steps.all(|name| name != b".." && name != b".git");
    }
    HARMLESS.iter().any(|(known, keys)| *known == section && keys.contains(&key))
}

#[cfg(test)]
mod tests {
    use super::adds_risk;

    const CLONED: &str = "[core]\n\tbare = false\n[remote \"origin\"]\n\turl = https://a.test/b\n\
        \tfetch = +refs/heads/*:refs/remotes/origin/*\n[branch \"main\"]\n\tremote = origin\n";

    fn is_held(old: &str, added: &str) -> bool {
        adds_risk(old.as_bytes(), format!("{old}{added}").as_bytes(), b"/p/.git")
    }

    #[test]
    fn everyday_settings_go_through() {
        assert!(!is_held("", CLONED));
        assert!(!is_held(CLONED, "[user]\n\tname = A \"B\" C\n# note\n"));
        let own = "[alias]\n\tlong = !one \\\n two\n[core]\n\tpager = less\n";
        assert!(!is_held(own, "[user]\n\temail = a@b.test\n"));
        let submodule = b"[core]\n\tworktree = ../../../lib\n";
        assert!(!adds_risk(b"", submodule, b"/p/.git/modules/lib"));
    }

    #[test]
    fn commands_and_unclear_lines_are_held() {
        for added in [
            "[core]\n\tfsmonitor = ./x\n",
            "[CORE]\n\tHooksPath = x\n",
            "[core] pager = x\n",
            "[core]\n\tworktree = ../../elsewhere\n",
            "[include]\n\tpath = ../x\n",
            "[filter \"a\"]\n\tclean = x\n",
            "[remote \"b\"]\n\turl = ext::x\n",
            "[remote \"b\"]\n\turl = ext\":\":x\n",
            "[submodule \"b\"]\n\tupdate = !x\n",
            "[alias]\n\tname = \\\n[user]\n\tname = !x\n",
        ] {
            assert!(is_held(CLONED, added), "{added}");
        }
    }
}
