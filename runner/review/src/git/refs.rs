//! Deciding what becomes of branches, tags, notes, remote-tracking refs and stashes.

use bstr::{BString, ByteSlice};

use super::crossing::Crossing;
use super::export::id_list;
use super::import::range;
use super::state::{self, Id, Stash, Target, assign, text};
use super::trees::Replay;
use super::{Outcome, RemarkKind, count, some_of};

/// Where commits get a ref that would otherwise have none.
const KEPT: &str = "refs/usrun/kept/";

#[derive(Clone, Copy, PartialEq, Eq)]
enum RefKind {
    Branch,
    Tag,
    Notes,
    Remote,
}

fn kind_of(name: &[u8]) -> Option<RefKind> {
    match name.strip_prefix(b"refs/")?.split_once_str("/")?.0 {
        b"heads" => Some(RefKind::Branch),
        b"tags" => Some(RefKind::Tag),
        b"notes" => Some(RefKind::Notes),
        b"remotes" => Some(RefKind::Remote),
        _ => None,
    }
}

/// "branch main", "tag v1".
pub fn title(name: &[u8]) -> String {
    match (name.strip_prefix(b"refs/heads/"), name.strip_prefix(b"refs/tags/")) {
        (Some(branch), _) => format!("branch {}", text(branch)),
        (_, Some(tag)) => format!("tag {}", text(tag)),
        _ => text(name),
    }
}

/// What becomes of a branch that the guest has moved.
pub enum Joined {
    /// The host's has it all.
    Same,
    Moved(Id, Option<Replay>),
    /// With the files that do not merge, if it is about files.
    Conflict(Vec<BString>),
}

impl<'a> Crossing<'a> {
    pub fn plan_refs(&mut self) -> Outcome<()> {
        let changed = state::differing(&self.base.refs, &self.guest.refs);
        let changed: Vec<BString> = changed
            .filter(|&it| self.guest.refs.get(it) != self.host.refs.get(it))
            .cloned()
            .collect();
        let ids = changed.iter().map(|name| self.guest.refs.get(name).and_then(Target::id));
        let types =
            self.repository.resolve(ids.map(|id| id.cloned().unwrap_or(self.format.null())))?;
        let mut unfit = Vec::new();
        for (name, object) in changed.iter().zip(types) {
            let is_commit = object.as_ref().is_some_and(|(_, kind)| kind == "commit");
            let is_symbolic = self.host.refs.get(name).and_then(Target::name).is_some();
            let kind = kind_of(name).filter(|&kind| match self.guest.refs.get(name) {
                None => !self.export.is_incomplete,
                Some(Target::Ref(to)) => kind == RefKind::Remote && kind_of(to) == Some(kind),
                Some(_) => !is_symbolic && (is_commit || kind == RefKind::Tag && object.is_some()),
            });
            match kind {
                Some(RefKind::Remote) => self.plan_remote(name)?,
                Some(kind) => self.plan_ref(name, kind)?,
                None if self.guest.refs.contains_key(name) => {
                    self.leave(name);
                    unfit.push(name);
                }
                None => {}
            }
        }
        if !unfit.is_empty() {
            self.remark(RemarkKind::Left, format!("these refs stay behind: {}", some_of(unfit)));
        }
        self.settle_name_clashes(&changed);
        Ok(())
    }

    /// Leaves the guest's change of a ref for a later commit.
    fn leave(&mut self, name: &BString) {
        assign(&mut self.plan.note.refs, name, self.base.refs.get(name));
    }

    /// These can be fetched again, so they never conflict and are never waited for.
    fn plan_remote(&mut self, name: &BString) -> Outcome<()> {
        let [base, guest, host] = [&self.base, self.guest, &self.host].map(|it| it.refs.get(name));
        let id = guest.and_then(Target::id);
        let is_held = !self.is_new() && id.is_some_and(|id| self.screen.held_in(id).is_some());
        let is_newer = match host.and_then(Target::id).zip(id) {
            Some((hosts, guests)) if host != base => self.repository.is_ancestor(hosts, guests)?,
            _ => host == base,
        };
        if is_newer && !is_held {
            assign(&mut self.next.refs, name, guest);
        }
        Ok(())
    }

    fn plan_ref(&mut self, name: &BString, kind: RefKind) -> Outcome<()> {
        let [base, guest, host] = [&self.base, self.guest, &self.host]
            .map(|it| it.refs.get(name).and_then(Target::id).cloned());
        let title = title(name);
        if guest.as_ref().is_some_and(|id| self.waits(&title, id)) {
            self.leave(name);
            return Ok(());
        } else if let Some(reason) = self.busy.get(name) {
            self.remark(RemarkKind::Blocked, format!("{title} stays behind, as {reason}"));
            self.leave(name);
            return Ok(());
        }
        let joined = match (&guest, &host) {
            (Some(guest), None) => Joined::Moved(guest.clone(), None),
            (Some(guest), Some(_)) if host == base => Joined::Moved(guest.clone(), None),
            (Some(guest), Some(host)) if kind != RefKind::Tag => {
                self.join(base.as_ref(), host, guest)?
            }
            _ => Joined::Conflict(Vec::new()),
        };
        let original = guest.clone();
        let (next, replay) = match joined {
            Joined::Same => return Ok(()),
            Joined::Moved(next, replay) => (Some(next), replay),
            Joined::Conflict(_) if host == base || self.is_forced() => (guest, None),
            Joined::Conflict(paths) => {
                self.conflict(name);
                let is_on = |it: &&BString| {
                    self.host.checkouts.get(*it).is_some_and(|it| it.head.name() == Some(name))
                };
                if let Some(worktree) = self.tops.keys().find(is_on).cloned() {
                    self.refuse_unwritten(&worktree, &paths);
                }
                return Ok(());
            }
        };
        assign(&mut self.next.refs, name, next.clone().map(Target::Object).as_ref());
        self.displaced.extend(host.clone().map(|id| (name.clone(), id)));
        if let Some((Replay::Commits(_), (original, host))) =
            replay.as_ref().zip(original.zip(host.as_ref()))
        {
            self.note_refs_left(name, &original, host)?;
        }
        let what = match (replay, next, host) {
            (Some(replay), ..) => replayed(&replay),
            (None, None, _) => "deleted".to_owned(),
            (None, Some(_), None) => "created".to_owned(),
            (None, Some(next), Some(_)) => format!("moved to {next:.7}"),
        };
        if !self.is_new() {
            self.remark(RemarkKind::Landed, format!("{title}: {what}"));
        }
        Ok(())
    }

    /// Names the guest's other refs that lie on commits of `name` which have been copied onto `host`.
    fn note_refs_left(&mut self, name: &BString, original: &Id, host: &Id) -> Outcome<()> {
        let others: Vec<(&BString, &Id)> = state::differing(&self.base.refs, &self.guest.refs)
            .filter_map(|other| Some((other, self.guest.refs.get(other)?.id()?)))
            .filter(|(other, _)| *other != name)
            .collect();
        if others.is_empty() {
            return Ok(());
        }
        let copied =
            text(&self.repository.command(&["rev-list", original, "--not", host]).output()?);
        let commits =
            self.repository.resolve(others.iter().map(|(_, id)| format!("{id}^{{commit}}")))?;
        let left = others
            .iter()
            .zip(commits)
            .filter(|(_, it)| it.as_ref().is_some_and(|it| copied.contains(&it.0)));
        let left = some_of(left.map(|((other, _), _)| title(other)));
        if !left.is_empty() {
            self.remark(
                RemarkKind::Notice,
                format!("these stay on the commits from before the replay: {left}"),
            );
        }
        Ok(())
    }

    /// Whether what leads to `object` must wait for the user to name a path. It says so.
    pub fn waits(&mut self, title: &str, object: &Id) -> bool {
        let Some(held) = self.screen.held_in(object) else { return false };
        let held = self.describe(held);
        if self.is_new() {
            self.remark(RemarkKind::Notice, format!("worth a look: {title} changes {held}"));
        } else {
            self.remark(
                RemarkKind::Blocked,
                format!("{title} waits until you name what it changes: {held}"),
            );
        }
        !self.is_new()
    }

    /// Joins two tips that have both moved from `base`.
    pub fn join(&self, base: Option<&Id>, host: &Id, guest: &Id) -> Outcome<Joined> {
        let repository = &self.repository;
        let has_grown = |tip| base.map_or(Ok(true), |base| repository.is_ancestor(base, tip));
        Ok(if repository.is_ancestor(guest, host)? {
            // The guest may have taken back commits that the user has built on since.
            let is_rewound = base.map_or(Ok(false), |base| repository.is_ancestor(base, host))?
                && !has_grown(guest)?;
            if is_rewound { Joined::Conflict(Vec::new()) } else { Joined::Same }
        } else if repository.is_ancestor(host, guest)? && has_grown(host)? {
            Joined::Moved(guest.clone(), None)
        } else {
            let refs = self.guest.refs.iter().chain(&self.host.refs);
            let remote = refs.filter(|(name, _)| kind_of(name) == Some(RefKind::Remote));
            let published: Vec<&Id> = remote.filter_map(|(_, target)| target.id()).collect();
            match repository.replay(base, host, guest, &published)? {
                Ok((tip, _)) if tip == *host => Joined::Same,
                Ok((tip, replay)) => Joined::Moved(tip, Some(replay)),
                Err(paths) => Joined::Conflict(paths),
            }
        })
    }

    /// The ref of the host's next state that is a folder of `name`, or lies in it.
    pub fn clash(&self, name: &BString) -> Option<BString> {
        let folders = name.find_iter("/").map(|end| BString::from(&name[..end]));
        let prefix = BString::from([name, &b"/"[..]].concat());
        let inside = self.next.refs.range(prefix.clone()..).next().map(|(other, _)| other.clone());
        let inside = inside.filter(|other| other.starts_with(&prefix));
        folders.filter(|folder| self.next.refs.contains_key(folder)).chain(inside).next()
    }

    /// No repository can have both `a` and `a/b`.
    fn settle_name_clashes(&mut self, changed: &[BString]) {
        for name in
            changed.iter().filter(|&name| !self.host.refs.contains_key(name)).collect::<Vec<_>>()
        {
            while let Some(other) = self.clash(name).filter(|_| self.next.refs.contains_key(name)) {
                if self.is_forced() && !self.busy.contains_key(&other) {
                    let id = self.next.refs.remove(&other).as_ref().and_then(Target::id).cloned();
                    self.displaced.extend(id.map(|id| (other, id)));
                    continue;
                } else if kind_of(name) != Some(RefKind::Remote) {
                    self.conflict(name);
                }
                self.next.refs.remove(name);
            }
        }
    }

    pub fn new_stashes(&self) -> impl Iterator<Item = &'a Stash> {
        let is_in = |stashes: &[Stash], id: &Id| stashes.iter().any(|stash| stash.id == *id);
        (self.guest.stashes.iter()).filter(move |it| {
            !is_in(&self.base.stashes, &it.id) && !is_in(&self.host.stashes, &it.id)
        })
    }

    pub fn plan_stashes(&mut self) -> Outcome<()> {
        let new: Vec<&Stash> = self.new_stashes().collect();
        let parents = self.repository.resolve(new.iter().map(|stash| format!("{}^2", stash.id)))?;
        for (stash, index) in new.into_iter().zip(parents) {
            let title = format!("stash \"{}\"", stash.message);
            if index.is_none() {
                self.remark(RemarkKind::Left, format!("{title} is no stash, and stays behind"));
            } else if !self.waits(&title, &stash.id) {
                self.next.stashes.push(stash.clone());
                self.remark(RemarkKind::Landed, format!("{title}: added"));
                continue;
            } else {
                self.withhold_stashed(stash)?;
            }
            self.plan.note.stashes.retain(|other| other != stash);
        }
        let is_dropped =
            |it: &&Stash| self.base.stashes.contains(it) && !self.guest.stashes.contains(it);
        if let dropped @ 1.. = self.host.stashes.iter().filter(is_dropped).count() {
            let text = format!("the guest dropped {dropped} of your stashes, which you still have");
            self.remark(RemarkKind::Notice, text);
        }
        Ok(())
    }

    /// Gives `id` a ref that is named after `what`, and returns that.
    pub fn keep(&mut self, what: &[u8], id: &Id) -> BString {
        let what = what.strip_prefix(b"refs/").unwrap_or(what);
        let name = BString::from(
            [KEPT.as_bytes(), &id.as_bytes()[..12], b"-", &what.replace("/", "-")].concat(),
        );
        self.next.refs.insert(name.clone(), Target::Object(id.clone()));
        name
    }

    /// Gives a ref to each commit that would cross only as another repository's gitlink.
    pub fn keep_linked(&mut self) -> Outcome<()> {
        if self.linked.is_empty() {
            return Ok(());
        }
        let mut reached = self.known();
        reached.extend(self.next.refs.values().filter_map(Target::id).cloned());
        reached.extend(self.next.checkouts.values().filter_map(|checkout| checkout.commit.clone()));
        let loose = self.repository.command(&["rev-list", "--stdin"]);
        let loose = id_list(&loose.input(range(&self.linked, &reached), "\n").output()?);
        for id in loose.intersection(&self.linked.clone()) {
            if !self.waits(&format!("the submodule's commit {id:.7}"), id) {
                let kept = self.keep(b"gitlink", id);
                self.remark(
                    RemarkKind::Notice,
                    format!("a commit that only the outer repository names is kept as {kept}"),
                );
            }
        }
        Ok(())
    }

    /// Makes sure that no commit of the user's is left without a ref.
    pub fn keep_displaced(&mut self) -> Outcome<()> {
        for (name, id) in std::mem::take(&mut self.displaced) {
            // After `--force` the user is told where the commits are, even if another ref has them.
            let is_lasting = |other: &BString| match self.is_forced() {
                true => *other == name,
                false => kind_of(other).is_some(),
            };
            let tips = self
                .next
                .refs
                .iter()
                .filter(|(name, _)| is_lasting(name))
                .filter_map(|it| it.1.id());
            let heads =
                self.next.checkouts.values().filter(|_| !self.is_forced() || name == "HEAD");
            let tips = tips.chain(heads.flat_map(|checkout| &checkout.commit));
            let lost = self.repository.command(&["rev-list", "--max-count=1", "--stdin"]);
            if !lost.input(range([&id], tips), "\n").output()?.is_empty() {
                let kept = self.keep(&name, &id);
                let text =
                    format!("the commits that {} no longer has are kept as {kept}", title(&name));
                self.remark(RemarkKind::Notice, text);
            }
        }
        Ok(())
    }
}

pub fn replayed(replay: &Replay) -> String {
    match replay {
        Replay::Commits(number) => format!("{} replayed on yours", count(*number, "commit")),
        Replay::Merge => "merged with yours".to_owned(),
    }
}
