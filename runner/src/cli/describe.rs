//! The words for changes that `status`, `diff`, `review` and the summary share. All of it is
//! inert text.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use usrun::changes::{Entry, Fold, GitCommit, renamed_from};
use usrun::text::{count, display, git_quote};
use usrun::{Change, ChangeKind, Changes, Hold, Kind, Mark, Remark};

/// How many items a line names before it says "and N more".
const NAMED_IN_A_LINE: usize = 4;

/// The letter of `git diff --name-status`.
pub(super) fn letter(change: &Change) -> &'static str {
    match change.kind {
        ChangeKind::Added => "A",
        ChangeKind::Modified => "M",
        ChangeKind::Deleted => "D",
        ChangeKind::TypeChanged => "T",
        ChangeKind::Renamed { .. } => "R",
    }
}

pub(super) fn is_folder(change: &Change) -> bool {
    change
        .new
        .as_ref()
        .or(change.old.as_ref())
        .is_some_and(|version| version.kind == Kind::Directory)
}

pub(super) fn path(changes: &Changes, path: &Path) -> String {
    git_quote(changes.name(path).as_os_str().as_bytes()).into_owned()
}

/// A change's path, with a slash after a folder's, and after a rename's old path and `arrow`.
pub(super) fn name(changes: &Changes, change: &Change, arrow: &str) -> String {
    let mut name = changes.name(&change.path).as_os_str().as_bytes().to_vec();
    name.extend(is_folder(change).then_some(b'/'));
    let from = renamed_from(change).map(|from| path(changes, from) + arrow);
    from.unwrap_or_default() + &git_quote(&name)
}

/// Why a change deserves a look, if it does.
pub(super) fn warning(change: &Change) -> Option<String> {
    let hold = change.hold.filter(|hold| change.in_project || *hold != Hold::OutsideProject);
    hold.map(|hold| format!("held back: {hold}")).or_else(|| Some(mark(change)?.to_string()))
}

/// Its mark, unless any install of packages would bring that. JSON has every mark.
pub(super) fn mark(change: &Change) -> Option<Mark> {
    let (path, is_new) = (&change.path, change.kind == ChangeKind::Added);
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let is_in_package = path.iter().any(|name| name == "node_modules" || name == "site-packages");
    change.mark.filter(|mark| match mark {
        // Python runs these at every start, and two come with each environment.
        _ if name.ends_with(".pth") => {
            !is_new || !["distutils-precedence.pth", "_virtualenv.pth"].contains(&name)
        }
        Mark::CiWorkflow | Mark::InstallScript | Mark::BuildScript => !(is_new && is_in_package),
        Mark::SymlinkLeavesProject => {
            let target = change.new.as_ref().and_then(|new| new.target.as_deref());
            let is_python = |path: &Path| {
                path.parent().is_some_and(|it| it.ends_with("bin"))
                    && path
                        .file_name()
                        .is_some_and(|it| it.as_encoded_bytes().starts_with(b"python"))
            };
            !(is_python(path) && target.is_some_and(is_python))
        }
        Mark::ProgramOnPath => true,
    })
}

/// "a, b, c and 5 more".
pub(super) fn some_of(items: impl IntoIterator<Item = String>) -> String {
    let mut items = items.into_iter();
    let named = items.by_ref().take(NAMED_IN_A_LINE).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// Folded changes that share a line.
pub(super) struct Group<'a> {
    pub(super) title: String,
    pub(super) fold: Fold<'a>,
    pub(super) changes: Vec<&'a Change>,
}

/// A group for each git folder, one for all that git ignores, and one for the outside.
pub(super) fn groups<'a>(changes: &Changes, entries: &[Entry<'a>]) -> Vec<Group<'a>> {
    let mut members: BTreeMap<Fold, Vec<Entry>> = BTreeMap::new();
    for entry in entries {
        match entry.fold {
            Some(Fold::Ignored(_)) => {
                members.entry(Fold::Ignored(Path::new(""))).or_default().push(*entry)
            }
            Some(fold) => members.entry(fold).or_default().push(*entry),
            None => {}
        }
    }
    let group = |(fold, entries): (Fold<'a>, Vec<Entry<'a>>)| {
        let number = count(entries.len(), "change");
        let mut places: Vec<&Path> = entries
            .iter()
            .map(|entry| entry.fold.and_then(Fold::root).unwrap_or(&entry.change.path))
            .collect();
        places.dedup();
        let places = some_of(places.into_iter().map(|place| path(changes, place)));
        let title = match fold {
            Fold::Git(_) => format!("{number} in {places}"),
            Fold::Ignored(_) => format!("{number} that git ignores: {places}"),
            Fold::Outside => format!("{number} outside the project, held back: {places}"),
        };
        Group { title, fold, changes: entries.iter().map(|entry| entry.change).collect() }
    };
    members.into_iter().map(group).collect()
}

/// "2 added, 1 deleted", for the entries that are not folded.
pub(super) fn totals(entries: &[Entry]) -> Vec<String> {
    [("A", "added"), ("MT", "modified"), ("R", "renamed"), ("D", "deleted")]
        .into_iter()
        .map(|(letters, word)| {
            let is_counted =
                |entry: &&Entry| entry.fold.is_none() && letters.contains(letter(entry.change));
            (entries.iter().filter(is_counted).count(), word)
        })
        .filter(|(number, _)| *number > 0)
        .map(|(number, word)| format!("{number} {word}"))
        .collect()
}

/// The commits that the guest made in a group's git folder, or in a submodule's inside it.
pub(super) fn git_commits<'a>(changes: &'a Changes, group: &Group) -> Vec<&'a GitCommit> {
    let is_inside = |commit: &&GitCommit| matches!(group.fold, Fold::Git(root) if commit.git_dir.starts_with(root));
    changes.git_commits().iter().filter(is_inside).collect()
}

/// "1a2b3c4 Its subject".
pub(super) fn git_commit(commit: &GitCommit) -> String {
    format!("{:.7} {}", commit.id, display(&commit.subject))
}

/// A remark, after its repository's name unless that is the project's own.
pub(super) fn remark(remark: &Remark, project: &Path) -> String {
    match remark.git_dir.strip_prefix(project).unwrap_or(&remark.git_dir) {
        name if name == ".git" => display(&remark.text),
        name => format!("{}: {}", display(name), display(&remark.text)),
    }
}
