//! Comparing, editing and merging trees, and replaying commits. All of it happens among objects.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bstr::{BString, ByteSlice};
use vfs::bytes_path::{as_bytes, as_path, join};

use super::import::range;
use super::sandbox::{Command, Output, Repository, fields};
use super::scratch::{self, Scratch};
use super::state::{self, Format, Id, text};
use super::tree::{Folder, Item};
use super::{Failure, Outcome};
use crate::Overlay;

/// A branch with more new commits than this is merged, which takes one step.
const MOST_REPLAYED: usize = 200;

/// For commits that only carry a tree through a merge.
const NOBODY: [(&str, &str); 4] = [
    ("GIT_AUTHOR_NAME", "usrun"),
    ("GIT_AUTHOR_EMAIL", "usrun@localhost"),
    ("GIT_COMMITTER_NAME", "usrun"),
    ("GIT_COMMITTER_EMAIL", "usrun@localhost"),
];

/// A file in a tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub mode: String,
    pub id: Id,
}

impl Entry {
    /// From the mode and the name in a raw diff, which are zeros for a missing file.
    pub fn of(mode: &[u8], id: &[u8]) -> Option<Entry> {
        (mode != b"000000").then(|| Entry { mode: text(mode), id: text(id) })
    }

    pub fn is_submodule(&self) -> bool {
        self.mode == "160000"
    }
}

/// For each path, the entry before and after.
pub type Diff = BTreeMap<BString, [Option<Entry>; 2]>;
/// A merge's result, or the paths that conflict.
pub type Merged<T> = Result<T, Vec<BString>>;

/// A line for `git update-index --index-info`.
pub fn index_line(path: &[u8], entry: Option<&Entry>, format: Format) -> Vec<u8> {
    let start = match entry {
        Some(Entry { mode, id }) => format!("{mode} {id}\t"),
        None => format!("0 {}\t", format.null()),
    };
    [start.as_bytes(), path].concat()
}

/// How a branch took in the other side's commits.
pub enum Replay {
    Commits(usize),
    Merge,
}

fn as_nobody(command: Command) -> Command {
    NOBODY.iter().fold(command, |command, (name, value)| command.variable(name, value))
}

impl Repository<'_> {
    pub fn diff(&self, old: &Id, new: &Id) -> Outcome<Diff> {
        let mut diff = Diff::new();
        if old != new {
            let args =
                ["diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none", old, new];
            let output = self.command(&args).output()?;
            let mut fields = fields(&output);
            while let Some((head, path)) = fields.next().zip(fields.next()) {
                if let [old_mode, new_mode, old, new, _] =
                    head[1..].split_str(" ").collect::<Vec<_>>()[..]
                {
                    diff.insert(path.into(), [Entry::of(old_mode, old), Entry::of(new_mode, new)]);
                }
            }
        }
        Ok(diff)
    }

    /// `tree` with these lines of [`index_line`] applied.
    pub fn edit_tree(&self, scratch: &Scratch, tree: &Id, lines: &[Vec<u8>]) -> Outcome<Id> {
        if lines.is_empty() {
            return Ok(tree.clone());
        }
        let index = scratch.path();
        let command = |args| self.plain_command(args, &index);
        command(&["read-tree"]).arg(tree).run()?;
        command(&["update-index", "-z", "--index-info"]).input(lines, "\0").run()?;
        command(&["write-tree", "--missing-ok"]).line()
    }

    pub fn is_ancestor(&self, one: &Id, of: &Id) -> Outcome<bool> {
        Ok(one == of || self.command(&["merge-base", "--is-ancestor", one, of]).succeeds()?)
    }

    pub fn merge_base(&self, one: &Id, other: &Id) -> Outcome<Option<Id>> {
        Ok(state::id(self.command(&["merge-base", one, other]).attempt()?.stdout.trim_ascii()).ok())
    }

    fn commit_tree(&self, tree: &str, parents: &[&Id], message: &str) -> Command<'_> {
        let parents = parents.iter().flat_map(|parent| ["-p", parent]);
        self.command(&["commit-tree", "--no-gpg-sign", "-m", message, tree]).args(parents)
    }

    /// Makes a commit that is meant to last: the user's, if git knows who that is.
    pub fn commit(&self, tree: &Id, parents: &[&Id], message: &str) -> Outcome<Id> {
        match self.commit_tree(tree, parents, message).settings(&["user.useConfigOnly=true"]).line()
        {
            Err(Failure::Refused(_)) => self.carrier(tree, parents, message),
            made => made,
        }
    }

    fn carrier(&self, tree: &str, parents: &[&Id], message: &str) -> Outcome<Id> {
        as_nobody(self.commit_tree(tree, parents, message)).line()
    }

    fn merge_commits(&self, ours: &Id, theirs: &Id) -> Outcome<Merged<Id>> {
        let args =
            ["merge-tree", "--write-tree", "-z", "--name-only", "--no-messages", ours, theirs];
        // The files in the work tree do not follow a renamed folder either.
        let merged = self.command(&args).settings(&["merge.directoryRenames=false"]).attempt()?;
        let mut fields = fields(&merged.stdout);
        match (&merged, fields.next()) {
            (Output { code: 0, .. }, Some(tree)) => Ok(Ok(state::id(tree)?)),
            (Output { code: 1, .. }, Some(_)) => Ok(Err(fields.map(Into::into).collect())),
            (Output { code: 129, .. }, _) => Err(Failure::Refused(
                "merging with your work takes git 2.38 or later; upgrade git, or use --branch"
                    .into(),
            )),
            _ => Err(Failure::Refused(format!("git merge-tree: {}", merged.complaint))),
        }
    }

    pub fn merge_trees(&self, base: &Id, ours: &Id, theirs: &Id) -> Outcome<Merged<Id>> {
        if base == theirs || ours == theirs {
            return Ok(Ok(ours.clone()));
        } else if base == ours {
            return Ok(Ok(theirs.clone()));
        }
        let base = self.carrier(base, &[], "base")?;
        self.merge_commits(
            &self.carrier(ours, &[&base], "ours")?,
            &self.carrier(theirs, &[&base], "theirs")?,
        )
    }

    fn tree_of(&self, commit: &Id) -> Outcome<Id> {
        self.command(&["rev-parse", &format!("{commit}^{{tree}}")]).line()
    }

    /// Puts on top of `onto` what `tip` has gained since `base`. What the `published` commits lead
    /// to is not rewritten, but merged.
    pub fn replay(
        &self,
        base: Option<&Id>,
        onto: &Id,
        tip: &Id,
        published: &[&Id],
    ) -> Outcome<Merged<(Id, Replay)>> {
        if self.merge_base(onto, tip)?.is_none() {
            return Ok(Err(Vec::new()));
        }
        let args = ["rev-list", "--reverse", "--topo-order", "--parents", tip, "--not", onto];
        let listed = text(&self.command(&args).args(base).output()?);
        let commits: Vec<Vec<&str>> =
            listed.lines().map(|line| line.split(' ').collect()).collect();
        let is_published = || -> Outcome<bool> {
            let args = ["rev-list", "--count", "--ignore-missing", "--stdin"];
            let own = range([tip], published.iter().copied().chain([onto]).chain(base));
            Ok(self.command(&args).input(own, "\n").line()? != commits.len().to_string())
        };
        let needs_merge = commits.len() > MOST_REPLAYED
            || commits.iter().any(|it| it.len() != 2)
            || !published.is_empty() && is_published()?;
        let replayed = if needs_merge {
            // It would bring back the commits that the user has amended or reset away.
            if !base.map_or(Ok(true), |base| self.is_ancestor(base, onto))? {
                return Ok(Err(Vec::new()));
            }
            match self.merge_commits(onto, tip)? {
                Ok(tree) => Ok((
                    self.commit(&tree, &[onto, tip], "Merge the sandbox's work")?,
                    Replay::Merge,
                )),
                Err(paths) => Err(paths),
            }
        } else {
            self.pick(onto, &commits)?
        };
        // If the guest has rewritten commits that the user built on, copying its new ones may
        // bring back what it took out.
        if let (Ok((result, _)), Some(base)) = (&replayed, base)
            && !self.is_ancestor(base, tip)?
        {
            let [base, onto, tip, result] = [base, onto, tip, result].map(|it| self.tree_of(it));
            match self.merge_trees(&base?, &onto?, &tip?)? {
                Ok(tree) if tree == result? => {}
                other => return Ok(Err(other.err().unwrap_or_default())),
            }
        }
        Ok(replayed)
    }

    /// Whether `branch` has a commit with the same patch as `commit`.
    fn has_copy(&self, branch: &Id, commit: &Id) -> Outcome<bool> {
        Ok(self
            .command(&["cherry", branch, commit, &format!("{commit}^")])
            .output()?
            .starts_with(b"-"))
    }

    /// `commits` are each a commit and its parent.
    fn pick(&self, onto: &Id, commits: &[Vec<&str>]) -> Outcome<Merged<(Id, Replay)>> {
        let (mut tip, mut tree, mut count) = (onto.clone(), self.tree_of(onto)?, 0);
        for line in commits {
            let (commit, parent) = (line[0].to_owned(), line[1].to_owned());
            let merged =
                match self.merge_commits(&self.carrier(&tree, &[&parent], "ours")?, &commit)? {
                    Ok(merged) => merged,
                    Err(_) if self.has_copy(onto, &commit)? => continue,
                    Err(paths) => return Ok(Err(paths)),
                };
            // The user has the same change already.
            if merged == tree && self.tree_of(&commit)? != self.tree_of(&parent)? {
                continue;
            }
            let original = self.command(&["cat-file", "commit", &commit]).output()?;
            let (head, message) = original.split_once_str("\n\n").unwrap_or((&original, b""));
            // A signature would not hold for the copy.
            let kept = ["author ", "committer ", "encoding "];
            let people = head.lines().filter(|line| kept.iter().any(|it| line.starts_with_str(it)));
            tip = (self.command(&["hash-object", "-t", "commit", "-w", "--stdin"]))
                .input([format!("tree {merged}\nparent {tip}")], "\n")
                .input(people.chain([&b""[..]]), "\n")
                .input([message], "")
                .line()?;
            (tree, count) = (merged, count + 1);
        }
        Ok(Ok((tip, Replay::Commits(count))))
    }
}

/// Some files of a work tree, as git would stage them.
pub struct WorkFiles<'a> {
    pub repository: &'a Repository<'a>,
    pub overlay: &'a Overlay,
    pub scratch: &'a Scratch,
    pub top: Folder,
}

impl WorkFiles<'_> {
    /// A new folder with the files named `rules` that bear on `paths`.
    fn with_rules(&self, rules: &[u8], paths: &[&BString]) -> Outcome<std::path::PathBuf> {
        let copy = self.scratch.folder()?;
        let folders: BTreeSet<&Path> =
            paths.iter().flat_map(|path| as_path(path).ancestors().skip(1)).collect();
        for folder in folders {
            let item = self.overlay.item_below(&self.top, &join(as_bytes(folder), rules));
            if let Some(data) = item.and_then(Item::data) {
                self.overlay.copy_data(&data, &copy.join(folder).join(as_path(rules)))?;
            }
        }
        Ok(copy)
    }

    /// Those of `paths` that git ignores.
    pub fn ignored(&self, paths: &[&BString]) -> Outcome<BTreeSet<BString>> {
        let command = self.repository.command(&["check-ignore", "-z", "--no-index", "--stdin"]);
        let output = (command.work_tree(&self.with_rules(b".gitignore", paths)?))
            .input(paths.iter().map(|path| [b"./", &path[..]].concat()), "\0")
            .attempt()?;
        match output.code {
            0 | 1 => Ok(fields(&output.stdout).map(|path| path[2..].into()).collect()),
            _ => Err(Failure::Refused(format!("git check-ignore: {}", output.complaint))),
        }
    }

    /// The entry of each of `paths` that is a file or a symlink. The objects are stored.
    pub fn stage(&self, paths: &[&BString]) -> Outcome<BTreeMap<BString, Entry>> {
        let copy = self.with_rules(b".gitattributes", paths)?;
        let (mut staged, mut inputs) = (Vec::new(), Vec::new());
        for &path in paths {
            let (mode, input) = match self.overlay.item_below(&self.top, path) {
                Some(Item::File(data, mode)) => {
                    if !as_path(path).ends_with(".gitattributes") {
                        self.overlay.link_data(&data, &copy.join(as_path(path)))?;
                    }
                    (if mode & 0o100 == 0 { "100644" } else { "100755" }, path.to_vec())
                }
                Some(Item::Symlink(target)) => {
                    let name = format!(".git-symlink-{}", staged.len());
                    scratch::write(&copy.join(&name), target)?;
                    ("120000", name.into_bytes())
                }
                _ => continue,
            };
            staged.push((path.clone(), mode));
            inputs.push(super::quote(&input));
        }
        if staged.is_empty() {
            return Ok(BTreeMap::new());
        }
        let command = self.repository.command(&["hash-object", "-w", "--stdin-paths"]);
        let ids = command.work_tree(&copy).input(inputs, "\n").output()?;
        let entry =
            |((path, mode), id): ((_, &str), _)| (path, Entry { mode: mode.into(), id: text(id) });
        Ok(staged.into_iter().zip(ids.lines()).map(entry).collect())
    }
}
