//! The guard's look into commits and indexes. Checking one out writes its files, held or not.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BString, ByteSlice};
use rustc_hash::FxHashMap;
use vfs::bytes_path::{as_path, join, split};

use super::crossing::Crossing;
use super::import::range;
use super::sandbox::fields;
use super::state::{self, Id, Target, text};
use super::trees::Entry;
use super::{Failure, Outcome, some_of};
use crate::{Hold, files};

/// How many held paths are remembered for one commit. Naming them brings out the next.
const MOST_NAMED: usize = 16;

/// Absolute paths that are held and have not been named.
pub type Held = BTreeMap<Vec<u8>, Hold>;

#[derive(Default)]
pub struct Screen {
    /// For each new commit or tag that has any, those of all the new commits that it leads to.
    held: FxHashMap<Id, Held>,
}

impl Screen {
    pub fn held_in(&self, object: &Id) -> Option<&Held> {
        self.held.get(object)
    }
}

impl Crossing<'_> {
    /// Looks at each commit that the host lacks, of the guest's new refs or else of `only`.
    pub fn screen_commits(&mut self, only: Option<&Id>) -> Outcome<()> {
        match self.screen_range(only) {
            // It only marks there, and a whole history may be too long to list.
            Err(Failure::Refused(_)) if self.is_new() => Ok(()),
            other => other,
        }
    }

    fn screen_range(&mut self, only: Option<&Id>) -> Outcome<()> {
        let changed = state::differing(&self.base.refs, &self.guest.refs);
        let mut objects: BTreeSet<&Id> =
            changed.filter_map(|it| self.guest.refs.get(it)?.id()).collect();
        objects.extend(self.new_stashes().map(|stash| &stash.id));
        objects.extend(self.guest.checkouts.values().flat_map(|checkout| &checkout.commit));
        objects.extend(&self.linked);
        let objects = only.map_or(objects, |commit| BTreeSet::from([commit]));
        let peeled =
            self.repository.resolve(objects.iter().map(|id| format!("{id}^{{commit}}")))?;
        let peeled: Vec<(Id, Id)> = objects
            .into_iter()
            .zip(peeled)
            .filter_map(|(id, to)| Some((id.clone(), to?.0)))
            .collect();
        let mut known = self.known();
        if self.is_new() {
            let fetched =
                self.guest.refs.iter().filter(|(name, _)| name.starts_with(b"refs/remotes/"));
            known.extend(fetched.filter_map(|(_, target)| Target::id(target)).cloned());
        }
        let args = ["rev-list", "--reverse", "--topo-order", "--parents", "--stdin"];
        let range = range(peeled.iter().map(|(_, commit)| commit), &known);
        let listed = text(&self.repository.command(&args).input(range, "\n").output()?);
        if listed.is_empty() {
            return Ok(());
        }

        let args = [
            "diff-tree",
            "--stdin",
            "-r",
            "-z",
            "-c",
            "--raw",
            "--root",
            "--no-renames",
            "--no-abbrev",
        ];
        let commits = listed.lines().filter_map(|line| line.split(' ').next());
        let output = self.repository.command(&args).input(commits, "\n").output()?;
        let (mut fields, mut commit) = (fields(&output), Id::new());
        let (mut owners, mut entries) = (Vec::new(), Vec::new());
        while let Some(field) = fields.next() {
            // A colon for each parent, the modes, the names, and a status. The result's come last.
            let parents = field.iter().take_while(|&&byte| byte == b':').count();
            if parents == 0 {
                commit = state::id(field)?;
                continue;
            }
            let words: Vec<&[u8]> = field[parents..].split_str(" ").collect();
            let (Some(mode), Some(id), Some(path)) =
                (words.get(parents), words.get(2 * parents + 1), fields.next())
            else {
                return Err(Failure::Refused("git diff-tree gave an unknown format".to_owned()));
            };
            owners.push(commit.clone());
            entries.push((path.into(), Entry::of(mode, id)));
        }
        let mut own: FxHashMap<Id, Held> = FxHashMap::default();
        for (index, path, hold) in self.held_among(&entries)? {
            own.entry(owners[index].clone()).or_default().insert(path, hold);
        }
        let all = &mut self.screen.held;
        for mut line in listed.lines().map(|line| line.split(' ')) {
            let commit = line.next().unwrap_or_default();
            let inherited = line.filter_map(|parent| all.get(parent)).flatten();
            let inherited = inherited.map(|(path, &hold)| (path.clone(), hold));
            let held: Held = own.remove(commit).into_iter().flatten().chain(inherited).collect();
            if !held.is_empty() {
                all.insert(commit.to_owned(), held.into_iter().take(MOST_NAMED).collect());
            }
        }
        for (tag, commit) in peeled {
            all.extend(all.get(&commit).cloned().map(|held| (tag, held)));
        }
        Ok(())
    }

    /// Those of `entries` that a checkout must not write unasked: their places, paths and reasons.
    pub fn held_among(
        &mut self,
        entries: &[(BString, Option<Entry>)],
    ) -> Outcome<Vec<(usize, Vec<u8>, Hold)>> {
        let request = self.context.request;
        let gitlinks =
            entries.iter().flat_map(|(_, entry)| entry).filter(|entry| entry.is_submodule());
        self.plan.gitlinks.extend(gitlinks.map(|entry| entry.id.clone()));
        let mut verdicts = FxHashMap::default();
        let mut held = Vec::new();
        for (index, (path, entry)) in entries.iter().enumerate() {
            let verdict = verdicts.entry(path).or_insert_with(|| self.hold_of(path));
            let Some((path, hold)) = verdict.clone() else { continue };
            // Taking a hook or a setting away runs nothing, but a policy may be a restriction.
            if entry.is_none() && !matches!(hold, Hold::Policy | Hold::Hidden) {
                continue;
            } else if request.is_named(&path) || hold != Hold::Hidden && request.releases(&path) {
                self.plan.released.push(as_path(&path).to_owned());
            } else {
                held.push((index, path, hold));
            }
        }
        // What the user has checked out already is no news, as when the guest has rebased.
        let head = self.tops.keys().find_map(|name| self.host.checkouts.get(name)?.commit.as_ref());
        if let Some(head) = head {
            let name = |&(index, ..): &(usize, _, _)| match &entries[index].0 {
                path if path.iter().any(u8::is_ascii_control) => head.clone().into_bytes(),
                path => [head.as_bytes(), b":", path].concat(),
            };
            let mut hosts = self.repository.resolve(held.iter().map(name))?.into_iter();
            held.retain(|&(index, ..)| {
                let hosts = hosts.next().flatten().map(|(id, _)| id);
                let guests = entries[index].1.as_ref();
                hosts.as_ref() != guests.map(|entry| &entry.id)
            });
        }
        Ok(held)
    }

    fn hold_of(&self, relative: &[u8]) -> Option<(Vec<u8>, Hold)> {
        let lower = &self.context.overlay.lower;
        self.tops.values().flatten().find_map(|top| {
            let path = join(top, relative);
            let scope = lower.view.scope_of(&path);
            let hold = match scope.is_hidden() {
                true if matches!(files::exists(&path), Ok(false)) => Some(Hold::HiddenPath),
                true => Some(Hold::Hidden),
                false if scope.is_redacted() && lower.redacts(&path) => Some(Hold::Hidden),
                // With it, a checkout could make a git folder that has settings of the guest's.
                false if split(&path).1 == b"HEAD" => Some(Hold::GitCommandSetting),
                false => self.context.request.inspector.hold_by_path(&path),
            };
            Some((path, hold?))
        })
    }

    /// ".envrc (run by the shell...), .env (...)".
    pub fn describe(&self, held: &Held) -> String {
        some_of(held.iter().map(|(path, hold)| format!("{} ({hold})", self.display(path))))
    }
}
