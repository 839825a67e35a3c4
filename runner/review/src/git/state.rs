//! What a repository means, as git reads it: refs, stashes, settings and checkouts.
//!
//! These types are stored, in an overlay's notes and beside an undo log.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Serialize};

use super::sandbox::{Git, Repository, fields};
use super::{Failure, Outcome};

/// An object's name, in hexadecimal.
pub type Id = String;
/// Each setting's values, in order.
pub type Settings = BTreeMap<BString, Vec<BString>>;

pub const STASH: &str = "refs/stash";
const MOST_STASHES: &str = "--max-count=1000";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// All but the stash's.
    pub refs: BTreeMap<BString, Target>,
    /// The oldest first.
    pub stashes: Vec<Stash>,
    pub settings: Settings,
    /// By the worktree's name, which is empty for the main one.
    pub checkouts: BTreeMap<BString, Checkout>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    Object(Id),
    Ref(BString),
}

impl Target {
    pub fn id(&self) -> Option<&Id> {
        if let Target::Object(id) = self { Some(id) } else { None }
    }

    pub fn name(&self) -> Option<&BString> {
        if let Target::Ref(name) = self { Some(name) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stash {
    pub id: Id,
    pub message: BString,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkout {
    pub head: Target,
    /// Missing on a branch that has no commit yet.
    pub commit: Option<Id>,
    /// That commit's tree, or the empty one.
    pub tree: Id,
    pub index: Index,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Index {
    /// What is staged, apart from conflicts.
    pub tree: Id,
    /// The lines of `git ls-files --unmerged`.
    pub unmerged: BTreeSet<BString>,
}

impl Index {
    pub fn of(tree: Id) -> Index {
        Index { tree, unmerged: BTreeSet::new() }
    }

    pub fn unmerged_paths(&self) -> BTreeSet<&[u8]> {
        self.unmerged.iter().filter_map(|line| Some(line.split_once_str("\t")?.1)).collect()
    }
}

/// How a repository stores its objects and refs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Format {
    pub is_sha256: bool,
    pub is_reftable: bool,
}

impl Format {
    pub fn of(settings: &Settings) -> Format {
        Format {
            is_sha256: value(settings, "extensions.objectformat") == Some(b"sha256"),
            is_reftable: value(settings, "extensions.refstorage") == Some(b"reftable"),
        }
    }

    pub fn hash(self) -> &'static str {
        if self.is_sha256 { "sha256" } else { "sha1" }
    }

    pub fn empty_tree(self) -> Id {
        match self.is_sha256 {
            true => "6ef19b41225c5369f1c104d45d8d85efa9b057b53b14b4b9b939dd74decc5321".to_owned(),
            false => "4b825dc642cb6eb9a060e54bf8d69288fbee4904".to_owned(),
        }
    }

    /// The name that stands for no object.
    pub fn null(self) -> Id {
        "0".repeat(self.empty_tree().len())
    }
}

pub fn value<'a>(settings: &'a Settings, key: &str) -> Option<&'a [u8]> {
    Some(settings.get(key.as_bytes())?.last()?)
}

/// The settings in one file, without those that it includes.
pub fn read_settings(git: &Git, file: &Path) -> Outcome<Settings> {
    let mut settings = Settings::new();
    let listed = match git.command(&["config", "-z", "--list", "--file"]).path(file).output() {
        Err(Failure::Refused(_)) if !file.exists() => Vec::new(),
        listed => listed?,
    };
    for entry in fields(&listed) {
        let (key, value) = entry.split_once_str("\n").unwrap_or((entry, b"true"));
        settings.entry(key.into()).or_default().push(value.into());
    }
    Ok(settings)
}

/// What listing the refs tells besides.
#[derive(Default)]
pub struct RefDetails {
    /// For each branch that is checked out, the worktree.
    pub checked_out: BTreeMap<BString, BString>,
    /// Git passed over a ref that it could not read.
    pub is_incomplete: bool,
}

pub fn text(bytes: &[u8]) -> String {
    bytes.to_str_lossy().into_owned()
}

/// Refuses what cannot be an object's name: it will be an argument to git.
pub fn id(bytes: &[u8]) -> Outcome<Id> {
    match matches!(bytes.len(), 40 | 64) && bytes.iter().all(u8::is_ascii_hexdigit) {
        true => Ok(text(bytes)),
        false => Err(Failure::Refused("git named an object wrongly".to_owned())),
    }
}

impl Repository<'_> {
    /// Fills in the refs and the stashes.
    pub fn read_refs(&self, state: &mut State) -> Outcome<RefDetails> {
        let format = "--format=%(refname)%00%(objectname)%00%(symref)%00%(worktreepath)%00";
        let listed = self.command(&["for-each-ref", format]).attempt()?;
        if listed.code != 0 {
            return Err(Failure::Refused(format!("git for-each-ref: {}", listed.complaint)));
        }
        let mut details =
            RefDetails { is_incomplete: !listed.complaint.is_empty(), ..RefDetails::default() };
        for line in listed.stdout.split_str("\0\n") {
            let [name, object, target, worktree] = line.split_str("\0").collect::<Vec<_>>()[..]
            else {
                continue;
            };
            let target = if target.is_empty() {
                Target::Object(id(object)?)
            } else {
                Target::Ref(target.into())
            };
            state.refs.insert(name.into(), target);
            details
                .checked_out
                .extend((!worktree.is_empty()).then(|| (name.into(), worktree.into())));
        }
        if state.refs.remove(STASH.as_bytes()).is_some() {
            let args =
                ["log", "-g", "-z", "--no-show-signature", "--format=%H %gs", MOST_STASHES, STASH];
            for entry in fields(&self.command(&args).arg("--").output()?) {
                let (object, message) = entry.split_once_str(" ").unwrap_or((entry, b""));
                state.stashes.push(Stash { id: id(object)?, message: message.into() });
            }
            state.stashes.reverse();
        }
        Ok(details)
    }

    /// The object that each of `names` stands for, and its type.
    pub fn resolve(
        &self,
        names: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Outcome<Vec<Option<(Id, String)>>> {
        let names: Vec<_> = names.into_iter().collect();
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let command = self.command(&["cat-file", "--batch-check=%(objectname) %(objecttype)"]);
        let output = command.input(&names, "\n").output()?;
        let mut lines = output.lines().map(|line| {
            let (object, kind) =
                line.split_once_str(" ").filter(|(_, kind)| *kind != b"missing")?;
            Some((id(object).ok()?, text(kind)))
        });
        Ok(names.iter().map(|_| lines.next().flatten()).collect())
    }

    /// A checkout of `commit` with nothing staged.
    pub fn clean_checkout(
        &self,
        head: Target,
        commit: Option<Id>,
        format: Format,
    ) -> Outcome<Checkout> {
        let tree = self.resolve(commit.iter().map(|commit| format!("{commit}^{{tree}}")))?;
        let tree = match (tree.into_iter().next().flatten(), &commit) {
            (Some((tree, _)), _) => tree,
            (None, None) => format.empty_tree(),
            (None, Some(commit)) => return Err(Failure::Refused(format!("{commit} is missing"))),
        };
        Ok(Checkout { head, commit, index: Index::of(tree.clone()), tree })
    }

    /// Reads this worktree's HEAD, as a checkout with nothing staged.
    pub fn read_head(&self, state: &State, format: Format) -> Outcome<Checkout> {
        let branch = self.command(&["symbolic-ref", "-q", "HEAD"]).attempt()?;
        if branch.code == 0 {
            let name = branch.stdout.strip_suffix(b"\n").unwrap_or_default();
            let commit = state.refs.get(name).and_then(Target::id).cloned();
            return self.clean_checkout(Target::Ref(name.into()), commit, format);
        }
        let commit =
            id(self.command(&["rev-parse", "--verify", "HEAD^{commit}"]).output()?.trim_ascii())?;
        self.clean_checkout(Target::Object(commit.clone()), Some(commit), format)
    }

    /// Reads an index, which git may rewrite.
    pub fn read_index(&self, file: &Path) -> Outcome<Index> {
        let command = |args| self.command(args).variable("GIT_INDEX_FILE", file);
        let write_tree = || command(&["write-tree", "--missing-ok"]);
        let first = write_tree().attempt()?;
        if first.code == 0 {
            return Ok(Index::of(id(first.stdout.trim_ascii())?));
        }
        let unmerged = command(&["ls-files", "-z", "--unmerged"]).output()?;
        let mut index =
            Index { tree: Id::new(), unmerged: fields(&unmerged).map(Into::into).collect() };
        let remove = command(&["update-index", "-z", "--force-remove", "--stdin"]);
        remove.input(index.unmerged_paths(), "\0").run()?;
        index.tree = id(write_tree().output()?.trim_ascii())?;
        Ok(index)
    }
}

/// The keys at which two maps differ.
pub fn differing<'a, V: PartialEq>(
    one: &'a BTreeMap<BString, V>,
    other: &'a BTreeMap<BString, V>,
) -> impl Iterator<Item = &'a BString> {
    let keys: BTreeSet<&BString> = one.keys().chain(other.keys()).collect();
    keys.into_iter().filter(|&key| one.get(key) != other.get(key))
}

/// Gives `key` a value, or none.
pub fn assign<V: Clone>(map: &mut BTreeMap<BString, V>, key: &BString, value: Option<&V>) {
    match value {
        Some(value) => map.insert(key.clone(), value.clone()),
        None => map.remove(key),
    };
}
