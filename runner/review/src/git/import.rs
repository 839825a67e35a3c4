//! Checking the guest's objects, and packing those that the host's new state needs.

use std::collections::BTreeSet;

use bstr::ByteSlice;
use vfs::bytes_path::{as_path, join};

use super::Outcome;
use super::crossing::Crossing;
use super::export::id_list;
use super::install::{Content, Edit};
use super::sandbox::{Command, Repository};
use super::scratch::{self, read_list};
use super::state::{self, Id, Target};

/// Old tools wrote these, and many histories have them. They are let into a new repository, as a
/// clone would, and never into one of the user's.
const OLD_FAULTS: &str = "badDate=ignore,badEmail=ignore,badName=ignore,badTimezone=ignore,\
    missingAuthor=ignore,missingEmail=ignore,missingNameBeforeEmail=ignore,\
    missingSpaceBeforeDate=ignore,missingSpaceBeforeEmail=ignore,missingTaggerEntry=ignore,\
    badTagName=ignore,badFilemode=ignore,zeroPaddedDate=ignore,zeroPaddedFilemode=ignore";

fn allowing_promises(command: Command, is_partial_clone: bool) -> Command {
    match is_partial_clone {
        true => command.settings(&["remote.usrun.promisor=true"]).arg("--missing=allow-promisor"),
        false => command,
    }
}

impl Repository<'_> {
    /// Packs the new objects in `range` into the repository's own store. Returns the packs' names.
    pub fn pack_into_store(&self, range: &[String], is_partial_clone: bool) -> Outcome<Vec<u8>> {
        let args =
            ["pack-objects", "-q", "--revs", "--local", "--non-empty", "--delta-base-offset"];
        let pack = allowing_promises(self.command(&args), is_partial_clone);
        pack.path(&self.git_dir.join("objects/pack/pack")).input(range, "\n").output()
    }
}

impl Crossing<'_> {
    /// Whether objects may be missing because a remote has promised them.
    fn is_partial_clone(&self) -> bool {
        let settings = if self.is_new() { &self.guest.settings } else { &self.host.settings };
        settings.keys().any(|key| key == "extensions.partialclone" || key.ends_with(b".promisor"))
    }

    /// Whether the guest's pack may hold what such a remote sent.
    fn has_promises(&self) -> bool {
        self.is_partial_clone() && self.export.has_promisor_pack
    }

    /// Brings the guest's new objects into the writer. Each is checked as `git fsck` would.
    pub fn import(&mut self) -> Outcome<()> {
        // A boundary at a commit that the host has would cut off the user's history.
        let hosts = self.hosts_boundaries();
        let claimed: Vec<&Id> = self.export.shallow.difference(&hosts).collect();
        let present = self.repository.resolve(&claimed)?;
        let lacking = claimed.into_iter().zip(present).filter(|(_, found)| found.is_none());
        self.boundaries = lacking.map(|(id, _)| id.clone()).collect();
        if !self.boundaries.is_empty() {
            let file = self.scratch.path();
            scratch::write(&file, lines(hosts.union(&self.boundaries)))?;
            self.repository = self.repository.clone().with("GIT_SHALLOW_FILE", file);
        }

        let known = self.known();
        let (pack, tips) = self.export.pack(&self.linked, &known, self.scratch)?;
        let check = match (self.is_partial_clone(), self.is_new()) {
            (true, _) => "--fsck-objects".to_owned(),
            (false, true) => format!("--strict={OLD_FAULTS}"),
            (false, false) => "--strict".to_owned(),
        };
        let index = self.repository.command(&["index-pack", "--stdin", &check]);
        index.args(self.has_promises().then_some("--promisor")).read_from(pack).run()?;
        let walk = self.repository.command(&["rev-list", "--objects", "--quiet", "--stdin"]);
        allowing_promises(walk, self.is_partial_clone()).input(range(&tips, &known), "\n").run()?;

        // An index that once crossed may have left no tree behind.
        let trees =
            self.repository.resolve(self.base.checkouts.values().map(|it| &it.index.tree))?;
        for (checkout, _) in self.base.checkouts.values_mut().zip(trees).filter(|it| it.1.is_none())
        {
            checkout.index.tree.clone_from(&checkout.tree);
        }
        Ok(())
    }

    fn hosts_boundaries(&self) -> BTreeSet<Id> {
        id_list(&read_list(&as_path(&self.found.git_dir).join("shallow")))
    }

    /// Has git put in the repository one pack of all that the next state needs and it lacks.
    pub fn pack_for_host(&mut self) -> Outcome<()> {
        let (host, next) = (&self.host, &self.next);
        let changed = state::differing(&host.refs, &next.refs);
        let mut tips: BTreeSet<Id> =
            changed.filter_map(|name| Target::id(next.refs.get(name)?)).cloned().collect();
        tips.extend(
            next.stashes.iter().filter(|it| !host.stashes.contains(it)).map(|it| it.id.clone()),
        );
        for name in state::differing(&host.checkouts, &next.checkouts) {
            // An undo needs the old index's tree.
            for checkout in [host, next].into_iter().filter_map(|side| side.checkouts.get(name)) {
                tips.extend(checkout.commit.clone());
                tips.extend(Some(checkout.index.tree.clone()).filter(|it| *it != checkout.tree));
            }
        }
        if tips.is_empty() {
            return Ok(());
        }
        let range = range(&tips, &self.known());
        let names = self.repository.pack_into_store(&range, self.is_partial_clone())?;
        for name in names.lines().filter(|_| self.has_promises()).collect::<Vec<_>>() {
            self.write_file(format!("objects/pack/pack-{}.promisor", state::id(name)?), Vec::new());
        }
        if !self.boundaries.is_empty() {
            let reached =
                self.repository.command(&["rev-list", "--stdin"]).input(&range, "\n").output()?;
            let needed: BTreeSet<Id> =
                id_list(&reached).intersection(&self.boundaries).cloned().collect();
            if !needed.is_empty() {
                self.write_file(
                    "shallow",
                    lines(self.hosts_boundaries().union(&needed)).into_bytes(),
                );
            }
        }
        Ok(())
    }

    pub fn write_file(&mut self, relative: impl AsRef<[u8]>, text: Vec<u8>) {
        let path = join(&self.found.git_dir, relative.as_ref());
        self.plan.edits.push(Edit { path, content: Some(Content::Text(text)) });
    }
}

fn lines<'i>(ids: impl Iterator<Item = &'i Id>) -> String {
    ids.map(|id| format!("{id}\n")).collect()
}

/// What `tips` reach and `known` does not, for `--stdin`.
pub fn range<'i>(
    tips: impl IntoIterator<Item = &'i Id>,
    known: impl IntoIterator<Item = &'i Id>,
) -> Vec<String> {
    tips.into_iter().cloned().chain(known.into_iter().map(|id| format!("^{id}"))).collect()
}
