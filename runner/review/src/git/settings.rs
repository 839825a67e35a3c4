//! Which of a repository's settings cross unasked.
//!
//! Git keeps gaining settings that run or fetch something, so this lists the harmless ones.

use bstr::{BString, ByteSlice};
use vfs::bytes_path::{join, split};

use super::crossing::Crossing;
use super::export::Export;
use super::found::{Found, Presence};
use super::layout::{follow, relative_path};
use super::state::{self, Settings, assign, value};
use super::{Failure, Outcome, RemarkKind, some_of};
use crate::compare::Difference;

/// Each changed value costs a run of git.
const MOST_VALUES: usize = 1000;

/// By section. Only those in [`NAMED`] may have a subsection.
#[rustfmt::skip]
const HARMLESS: &[(&str, &[&str])] = &[
    ("branch", &["merge", "rebase", "description", "autosetupmerge", "vscode-merge-base", "gh-merge-base"]),
    ("user", &["name", "email", "useconfigonly"]),
    ("core", &["autocrlf", "safecrlf", "eol", "quotepath", "filemode", "logallrefupdates"]),
    ("init", &["defaultbranch"]),
    ("pull", &["rebase", "ff"]),
    ("push", &["default", "autosetupremote"]),
    ("merge", &["ff", "conflictstyle"]),
    ("commit", &["gpgsign"]),
    ("tag", &["gpgsign"]),
    ("remote", &["gh-resolved"]),
    ("submodule", &["active"]),
    ("gc", &["auto"]),
    ("maintenance", &["auto"]),
    ("color", &["ui"]),
    ("advice", &["detachedhead"]),
    ("lfs", &["repositoryformatversion", "access"]),
];

/// What a clone writes besides. In the user's repository it would change where work goes.
const HARMLESS_IF_NEW: &[(&str, &[&str])] = &[
    ("remote", &["fetch", "tagopt", "mirror", "prune"]),
    ("core", &["sparsecheckout", "sparsecheckoutcone", "splitindex", "untrackedcache"]),
    ("index", &["sparse", "version"]),
];

/// What `git init` decides for itself. These never cross.
const OWN: &[(&str, &[&str])] = &[
    ("core", &["repositoryformatversion"]),
    ("extensions", &["objectformat", "refstorage", "relativeworktrees"]),
];
const OWN_IF_NEW: &[(&str, &[&str])] = &[
    ("core", &["bare", "worktree", "symlinks", "ignorecase", "precomposeunicode"]),
    ("extensions", &["worktreeconfig"]),
];

/// The sections whose subsection names a branch, a remote or the like, and no command.
const NAMED: [&[u8]; 4] = [b"branch", b"remote", b"submodule", b"lfs"];

fn section_and_name(key: &[u8]) -> (&[u8], &[u8]) {
    (key.split_str(".").next().unwrap_or_default(), key.rsplit_str(".").next().unwrap_or_default())
}

fn is_listed(list: &[(&str, &[&str])], key: &[u8]) -> bool {
    let (section, name) = section_and_name(key);
    (key.len() == section.len() + 1 + name.len() || NAMED.contains(&section))
        && list.iter().any(|(it, names)| {
            it.as_bytes() == section && names.iter().any(|it| it.as_bytes() == name)
        })
}

fn is_own(key: &[u8], is_new: bool) -> bool {
    is_listed(OWN, key) || is_new && is_listed(OWN_IF_NEW, key)
}

/// An address that names no transport helper and is no option.
fn is_plain_address(address: &BString) -> bool {
    let scheme = address.split_once_str("://").map(|(scheme, _)| scheme);
    !address.starts_with(b"-")
        && !address.contains_str("::")
        && scheme.is_none_or(|it| matches!(it, b"https" | b"http" | b"ssh" | b"git" | b"file"))
}

fn is_harmless(key: &BString, base: &Settings, guest: &Settings, is_new: bool) -> bool {
    let mut values = guest.get(key).into_iter().flatten();
    let is_remote = |name: &BString| {
        let url = [b"remote.", &name[..], b".url"].concat();
        name == "." || if is_new { guest } else { base }.contains_key(url.as_bstr())
    };
    match section_and_name(key) {
        (b"branch", b"remote") => values.all(is_remote),
        (b"remote", b"url") => is_new && values.all(is_plain_address),
        (b"submodule", b"url") => !base.contains_key(key) && values.all(is_plain_address),
        // What the user has set, such as who commits, is the user's to change.
        (section, _) if section != b"branch" && base.contains_key(key) && !is_new => false,
        _ => is_listed(HARMLESS, key) || is_new && is_listed(HARMLESS_IF_NEW, key),
    }
}

/// Whether `key` only tells a submodule where the guest has put its files. It does more if hooks
/// are found from there.
fn follows_move(key: &BString, export: &Export, found: &Found, differences: &[Difference]) -> bool {
    let named =
        value(&export.guest.settings, "core.worktree").and_then(|it| follow(&found.git_dir, it));
    let top = found.moved_pointer.map(|pointer| split(&differences[pointer].path).0);
    key == "core.worktree"
        && top.is_some()
        && named.as_deref() == top
        && value(&export.base.settings, "core.hookspath").is_none()
}

/// Whether the guest has changed a setting that crosses only if the config is named.
pub fn any_held(export: &Export, found: &Found, differences: &[Difference]) -> bool {
    let (base, guest, is_new) =
        (&export.base.settings, &export.guest.settings, found.presence == Presence::New);
    state::differing(base, guest).any(|key| {
        !is_own(key, is_new)
            && !is_harmless(key, base, guest, is_new)
            && !follows_move(key, export, found, differences)
    })
}

impl Crossing<'_> {
    pub fn plan_settings(&mut self) -> Outcome<()> {
        let (base, guest, is_new) =
            (&self.export.base.settings, &self.guest.settings, self.is_new());
        let is_released = self.context.request.releases(&join(&self.found.git_dir, b"config"));
        let (mut held, mut overruled, mut values) = (Vec::new(), Vec::new(), 0);
        // A remote whose address stays is not left without its other settings.
        let is_in_kept_remote = |key: &BString| {
            let remote = key.rsplit_once_str(".").filter(|_| key.starts_with(b"remote."));
            remote.map(|(remote, _)| BString::from([remote, b".url"].concat())).is_some_and(|url| {
                !guest.contains_key(&url)
                    && self.host.settings.get(&url).is_some_and(|it| Some(it) != base.get(&url))
            })
        };
        for key in state::differing(base, guest).filter(|key| !is_own(key, is_new)) {
            let hosts = self.host.settings.get(key);
            let is_moved = follows_move(key, self.export, self.found, self.context.differences)
                && self.found.moved_pointer.is_some_and(self.context.is_asked);
            if hosts == guest.get(key) {
                continue;
            } else if !is_released && !is_moved && !is_harmless(key, base, guest, is_new) {
                assign(&mut self.plan.note.settings, key, base.get(key));
                held.push(key);
            } else if is_new
                || hosts == base.get(key) && !is_in_kept_remote(key)
                || self.is_forced()
            {
                assign(&mut self.next.settings, key, guest.get(key));
                values += guest.get(key).map_or(1, Vec::len);
            } else {
                overruled.push(key);
            }
        }
        if values > MOST_VALUES {
            return Err(Failure::Refused(format!("it changes more than {MOST_VALUES} settings")));
        } else if !overruled.is_empty() {
            self.remark(
                RemarkKind::Notice,
                format!(
                    "you have both set these, or yours hold a credential, and yours stand: {}",
                    some_of(overruled)
                ),
            );
        }
        let changed = some_of(state::differing(&self.host.settings, &self.next.settings));
        if !changed.is_empty() && !is_new {
            self.remark(RemarkKind::Landed, format!("settings: {changed}"));
        }
        self.plan.is_config_held = !held.is_empty();
        if self.plan.is_config_held {
            self.remark(
                RemarkKind::Notice,
                format!("these settings wait until you name the config: {}", some_of(held)),
            );
        }
        if is_new {
            self.set_work_tree();
        }
        Ok(())
    }

    /// Tells a new repository where its files are.
    fn set_work_tree(&mut self) {
        let mut set =
            |key: &str, value: &[u8]| self.next.settings.insert(key.into(), vec![value.into()]);
        if value(&self.guest.settings, "core.bare") != Some(b"true") {
            set("core.bare", b"false");
        }
        let top = self.tops.get(&b""[..]).and_then(Option::as_ref);
        if let Some(top) = top.filter(|_| self.found.pointer.is_some()) {
            set("core.worktree", &relative_path(&self.found.git_dir, top));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn crosses(key: &str, value: &str, is_new: bool) -> bool {
        let base = Settings::from([("remote.origin.url".into(), vec!["/srv/a".into()])]);
        let mut guest = base.clone();
        guest.insert(key.into(), vec![value.into()]);
        is_harmless(&key.into(), &base, &guest, is_new)
    }

    #[test]
    fn only_what_runs_and_fetches_nothing_crosses() {
        assert!(crosses("branch.a.b.remote", "origin", false) && crosses("user.name", "A", false));
        assert!(crosses("remote.up.url", "https://example.test/a", true));
        assert!(!crosses("remote.up.url", "https://example.test/a", false));
        for (key, value) in [
            ("branch.main.remote", "https://example.test/a"),
            ("remote.up.url", "ext::sh"),
            ("remote.up.url", "helper://a"),
            ("submodule.a.url", "-u./x"),
            ("submodule.a.update", "!sh"),
            ("remote.up.promisor", "true"),
            ("extensions.partialclone", "up"),
            ("include.path", "../x"),
            ("core.fsmonitor", "x"),
            ("merge.ff.driver", "x"),
            ("merge.x.ff", "x"),
        ] {
            assert!(!crosses(key, value, true) && !crosses(key, value, false), "{key}");
        }
    }
}
