//! Keeps a real folder in step with the guest's project, both ways, by comparing each side with
//! what it was when the two last agreed.

mod outward;
mod scan;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use review::Seen;
use review::repository::read_small_file;
use vfs::bytes_path::as_bytes;
use vfs::view::credentials::holds_credential;
use vfs::view::{Reasons, has_env_name, resolve};
use vfs::{Kind, Step};

use self::outward::Folder;
use self::scan::{OWN, Scanner, Sides, Stamp};
use crate::error::{Context, Error, Result};
use crate::overlay::Overlay;
use crate::sandbox::Order;
use crate::text::display;

/// The most bytes of a file in one message.
const CHUNK: u64 = 1 << 20;
/// The longest that the clock which stamps files stands still.
const TICK: Duration = Duration::from_millis(10);

/// A folder that follows an overlay's project. Editors run what they find, so it has the host's
/// version of held and marked files, and neither `.git`, ignored files nor symlinks that lead out.
pub struct Mirror {
    overlay: Overlay,
    folder: Folder,
    scanner: Scanner,
    reasons: Reasons,
    store: Option<review::Overlay>,
    agreed: BTreeMap<PathBuf, Agreed>,
    /// The mirror at the look before. An editor's save takes several steps, so a change counts once
    /// it has been seen twice.
    earlier: BTreeMap<PathBuf, Stamp>,
    /// The guest's held and marked files, as of these stamps of all its files.
    guarded: (BTreeSet<PathBuf>, Vec<Stamp>),
    notices: Vec<String>,
}

/// The two sides of a path when they last agreed.
#[derive(Clone, Default)]
struct Agreed {
    guest: Option<Stamp>,
    mirror: Option<Stamp>,
    /// The guest's file came from the mirror, so it needs no guarding.
    is_users: bool,
}

/// A path at which a side has changed.
struct Pending {
    path: PathBuf,
    /// What the mirror is to show.
    shown: Option<Seen>,
    /// The guest has something else there.
    is_withheld: bool,
    mirror: Option<Stamp>,
    has_guest_changed: bool,
    has_mirror_changed: bool,
}

impl Overlay {
    /// Makes `folder`, which must be new or empty, a mirror of its project. It is filled by
    /// [`Mirror::sync`].
    pub fn mirror(&self, folder: &Path) -> Result<Mirror> {
        let (view, real) =
            (self.view()?, resolve(&std::path::absolute(folder).at("find", folder)?));
        let path = std::env::var_os("PATH").unwrap_or_default();
        let mut on_path =
            std::env::split_paths(&path).filter(|it| it.is_absolute()).map(|it| resolve(&it));
        let problem = if real.starts_with(self.project()) {
            Some("lies in the project")
        } else if real.starts_with(resolve(self.state().path())) {
            Some("lies in usrun's state folder")
        } else if view.is_visible(&real) {
            Some("is visible in the sandbox")
        } else if on_path.any(|it| it.starts_with(&real)) {
            Some("is on PATH, or holds a folder that is")
        } else {
            real.read_dir().is_ok_and(|mut it| it.next().is_some()).then_some("is not empty")
        };
        if let Some(problem) = problem {
            return Err(Error::BadOption(format!(
                "{} {problem}; name a new folder elsewhere",
                display(&real)
            )));
        }
        crate::state::make_private_folder(&real)?;
        let note =
            format!("usrun mirror keeps this folder in step with overlay {}.\n", self.name());
        std::fs::write(real.join(OWN), note).at("write in", &real)?;
        Ok(Mirror {
            overlay: self.clone(),
            folder: Folder(real),
            scanner: Scanner::new(self.project()),
            reasons: Reasons::new(&view).map_err(|error| Error::BadOption(error.to_string()))?,
            store: None,
            agreed: BTreeMap::new(),
            earlier: BTreeMap::new(),
            guarded: Default::default(),
            notices: Vec::new(),
        })
    }
}

impl Mirror {
    /// Whether its overlay is still there, and its folder still a mirror.
    pub fn is_alive(&self) -> bool {
        let now = self.overlay.state().overlay(self.overlay.name());
        now.is_ok_and(|now| now.created() == self.overlay.created())
            && self.folder.0.join(OWN).exists()
    }

    /// Carries over what has changed on either side. Returns what the user should know, a line of
    /// inert text each. After an error it may be called again.
    pub fn sync(&mut self) -> Result<Vec<String>> {
        let (sides, mut pending) = self.look()?;
        let earlier = std::mem::replace(&mut self.earlier, sides.mirror);
        pending.retain(|it| it.mirror.as_ref() == earlier.get(&it.path) || !it.has_mirror_changed);
        if pending.iter().any(|it| it.has_mirror_changed) && self.is_alive() {
            // With the guest at rest, what is looked at is what is replaced.
            self.overlay.clone().while_held(|order| {
                let (sides, mut pending) = self.look()?;
                pending.retain(|it| {
                    it.mirror.as_ref() == self.earlier.get(&it.path) || !it.has_mirror_changed
                });
                let inward = self.settle_conflicts(&mut pending)?;
                self.carry_out(&pending)?;
                self.carry_in(inward, &sides, order)
            })?;
        } else {
            self.carry_out(&pending)?;
        }
        Ok(std::mem::take(&mut self.notices))
    }

    fn store(&mut self) -> Result<review::Overlay> {
        match self.store.take().filter(|store| store.is_current(&self.overlay.store())) {
            Some(store) => Ok(store),
            None => Ok(review::Overlay::open(&self.overlay.store(), &self.overlay.view()?)?),
        }
    }

    fn look(&mut self) -> Result<(Sides, Vec<Pending>)> {
        let (store, project) = (self.store()?, self.overlay.project().to_owned());
        let sides = self.scanner.scan(&store, &self.folder.0)?;
        let stamps: Vec<Stamp> = sides.guest.values().map(Stamp::of).collect();
        if stamps != self.guarded.1 {
            let changes = store.changes(&crate::changes::guard(&self.overlay)?)?.changes;
            let guarded = changes.iter().filter(|it| it.hold.is_some() || it.mark.is_some());
            let paths =
                guarded.filter_map(|it| Some(it.path.strip_prefix(&project).ok()?.to_owned()));
            self.guarded = (paths.collect(), stamps);
        }
        // Leaving out is no deletion.
        for path in sides.left_out.iter().filter(|path| self.agreed.contains_key(*path)) {
            self.notices.push(format!(
                "{} is left out from now on, so edits to it do not cross",
                display(path)
            ));
        }
        self.agreed.retain(|path, _| !path.ancestors().any(|it| sides.left_out.contains(it)));
        let paths: BTreeSet<&PathBuf> = sides
            .guest
            .keys()
            .chain(sides.mirror.keys())
            .chain(self.agreed.keys())
            .chain(&self.guarded.0)
            .collect();
        let mut pending = Vec::new();
        for path in
            paths.into_iter().filter(|path| !path.ancestors().any(|it| sides.left_out.contains(it)))
        {
            let (agreed, own) =
                (self.agreed.get(path).cloned().unwrap_or_default(), sides.guest.get(path));
            let stamp = own.map(Stamp::of);
            let is_users = agreed.is_users && agreed.guest == stamp;
            let is_folder = stamp.as_ref().is_some_and(|it| it.kind == Kind::Directory);
            let is_guarded = !is_users && !is_folder && self.guarded.0.contains(path);
            let shown =
                if is_guarded { store.hosts_at(&project.join(path))? } else { own.cloned() };
            let shown = shown.filter(|it| is_users || !Stamp::of(it).leads_out(path));
            let (shown_stamp, mirror) =
                (shown.as_ref().map(Stamp::of), sides.mirror.get(path).cloned());
            let (has_guest_changed, has_mirror_changed) =
                (shown_stamp != agreed.guest, mirror != agreed.mirror);
            if has_guest_changed || has_mirror_changed {
                let is_withheld = shown_stamp != stamp;
                pending.push(Pending {
                    path: path.clone(),
                    shown,
                    is_withheld,
                    mirror,
                    has_guest_changed,
                    has_mirror_changed,
                });
            }
        }
        self.store = Some(store);
        Ok((sides, pending))
    }

    /// Takes out and returns what goes to the guest. What stays goes to the mirror.
    fn settle_conflicts(&mut self, pending: &mut Vec<Pending>) -> Result<Vec<Pending>> {
        let mut inward = Vec::new();
        for mut it in std::mem::take(pending) {
            let is_contested = it.is_withheld || it.has_guest_changed && it.shown.is_some();
            if !it.has_mirror_changed {
                pending.push(it);
            } else if !is_contested {
                inward.push(it);
            } else if self.are_alike(&it) {
                let agreed = Agreed {
                    guest: it.shown.as_ref().map(Stamp::of),
                    mirror: it.mirror,
                    is_users: false,
                };
                self.agreed.insert(it.path, agreed);
            } else {
                if it.mirror.take().is_some() {
                    let kept =
                        self.folder.set_aside(&it.path).at("move", self.folder.0.join(&it.path))?;
                    self.note_conflict(&it.path, &kept);
                }
                self.agreed.retain(|path, _| !path.starts_with(&it.path));
                pending.push(Pending { has_mirror_changed: false, ..it });
            }
        }
        Ok(inward)
    }

    fn note_conflict(&mut self, path: &Path, kept: &Path) {
        self.notices.push(format!(
            "{} changed on both sides; yours is now {}",
            display(path),
            display(kept)
        ));
    }

    fn are_alike(&self, Pending { path, shown, mirror, .. }: &Pending) -> bool {
        let Some(((seen, mirror), store)) =
            shown.as_ref().zip(mirror.as_ref()).zip(self.store.as_ref())
        else {
            return false;
        };
        let own = Stamp::of(seen);
        let text = |mut file: File| {
            let mut text = Vec::new();
            file.read_to_end(&mut text).ok().map(|_| text)
        };
        (own.kind, &own.target, own.data.map(|it| it.1))
            == (mirror.kind, &mirror.target, mirror.data.map(|it| it.1))
            && store.open_seen(seen).is_ok_and(|data| {
                data.is_none_or(|data| {
                    text(data) == File::open(self.folder.0.join(path)).ok().and_then(text)
                })
            })
    }

    /// A path that fails is tried again at the next look.
    fn carry_out(&mut self, pending: &[Pending]) -> Result<()> {
        let store = self.store()?;
        let outward = || pending.iter().filter(|it| !it.has_mirror_changed);
        let is_folder = |it: &Stamp| it.kind == Kind::Directory;
        for Pending { path, mirror, .. } in outward().rev().filter(|it| it.shown.is_none()) {
            let removed = mirror.as_ref().map_or(Ok(()), |known| self.folder.remove(path, known));
            // A folder with files of the user's is then new.
            if removed.is_ok() || mirror.as_ref().is_some_and(is_folder) {
                self.agreed.remove(path);
            }
        }
        let now = vfs::Time::now().seconds;
        if outward()
            .any(|it| it.shown.as_ref().is_some_and(|it| it.stat().mtime.seconds + 1 >= now))
        {
            // A write within the tick of the last one may leave a file's stamp the same.
            std::thread::sleep(TICK);
        }
        for (Pending { path, mirror, is_withheld, .. }, seen) in
            outward().filter_map(|it| Some((it, it.shown.as_ref()?)))
        {
            let (stamp, Ok(data)) = (Stamp::of(seen), store.open_seen(seen)) else { continue };
            self.folder.prepare(&stamp, data.as_ref()).at("write in", &self.folder.0)?;
            // The guard has judged the file as it was at the look, and no later text.
            let is_as_judged = || {
                let now = store.seen_at(&self.overlay.project().join(path)).ok().flatten();
                *is_withheld || now.as_ref().map(Stamp::of).as_ref() == Some(&stamp)
            };
            if is_as_judged()
                && let Ok((placed, kept)) = self.folder.place(path, mirror.as_ref())
            {
                kept.into_iter().for_each(|kept| self.note_conflict(path, &kept));
                self.agreed.insert(
                    path.clone(),
                    Agreed { guest: Some(stamp), mirror: placed, is_users: false },
                );
            }
        }
        self.store = Some(store);
        Ok(())
    }

    fn carry_in(
        &mut self,
        inward: Vec<Pending>,
        sides: &Sides,
        order: &mut dyn FnMut(Order) -> Result<()>,
    ) -> Result<()> {
        let project = self.overlay.project().to_owned();
        let removed: BTreeSet<&PathBuf> =
            inward.iter().filter(|it| it.mirror.is_none()).map(|it| &it.path).collect();
        let mut done = Vec::new();
        for Pending { path, shown, mirror, .. } in &inward {
            let (inside, outside) = (project.join(path), self.folder.0.join(path));
            let is_private = self.reasons.absence(&inside).is_some()
                || shown.is_none()
                    && mirror.as_ref().is_some_and(|it| it.kind == Kind::File)
                    && has_env_name(as_bytes(path))
                || self.reasons.is_redacted(&inside)
                    && read_small_file(&outside).is_some_and(|it| holds_credential(&it));
            let below = |it: &&PathBuf| it.starts_with(path);
            let holds_more =
                sides.left_out.range(path.clone()..).take_while(below).next().is_some()
                    || sides
                        .guest
                        .range(path.clone()..)
                        .map(|it| it.0)
                        .skip(1)
                        .take_while(below)
                        .any(|it| !removed.contains(it));
            let is_folder = |kind: Option<Kind>| kind == Some(Kind::Directory);
            let loses_folder = is_folder(shown.as_ref().map(|it| it.stat().kind()))
                && !is_folder(mirror.as_ref().map(|it| it.kind));
            if is_private && mirror.is_some() {
                self.notices.push(format!(
                    "{} stays out of the sandbox, which hides such files",
                    display(path)
                ));
            } else if loses_folder && holds_more && mirror.is_none() {
                // The folder comes back.
                self.agreed.remove(path);
                continue;
            } else if !(loses_folder && holds_more) {
                let mut send = |step| order(Order::Steps(vec![(as_bytes(&inside).to_vec(), step)]));
                let mode = self
                    .agreed
                    .get(path)
                    .and_then(|it| Some((it.mirror.as_ref()?.mode, it.guest.as_ref()?.mode)));
                match mirror {
                    None => send(Step::Remove)?,
                    Some(stamp) => {
                        let mode = mode
                            .filter(|(own, _)| *own == stamp.mode)
                            .map_or(stamp.mode, |(_, guests)| guests);
                        send_file(&outside, stamp, mode, &mut send)?;
                    }
                }
            }
            done.push((path, mirror, !is_private));
        }
        let store = self.store()?;
        for (path, mirror, is_users) in done {
            let guest = store.seen_at(&project.join(path))?.as_ref().map(Stamp::of);
            self.agreed.insert(path.clone(), Agreed { guest, mirror: mirror.clone(), is_users });
        }
        self.agreed.retain(|_, it| it.guest.is_some() || it.mirror.is_some());
        self.store = Some(store);
        Ok(())
    }
}

fn send_file(
    path: &Path,
    stamp: &Stamp,
    mode: u32,
    send: &mut dyn FnMut(Step) -> Result<()>,
) -> Result<()> {
    match (&stamp.target, stamp.kind) {
        (Some(target), _) => {
            send(Step::Make { mode: libc::S_IFLNK | 0o777, data: as_bytes(target).to_vec() })
        }
        (None, Kind::Directory) => {
            send(Step::Make { mode: libc::S_IFDIR | 0o755, data: Vec::new() })
        }
        (None, _) => {
            let file = File::from(
                vfs::host::open(as_bytes(path), nix::fcntl::OFlag::O_NONBLOCK).at("open", path)?,
            );
            let next = || {
                let mut data = Vec::new();
                (&file).take(CHUNK).read_to_end(&mut data).at("read", path).map(|_| data)
            };
            send(Step::Make { mode: libc::S_IFREG | mode, data: next()? })?;
            while let Some(data) = Some(next()?).filter(|data| !data.is_empty()) {
                send(Step::Append(data))?;
            }
            Ok(())
        }
    }
}
