//! Which part of the host a guest sees.
//!
//! A [`View`] is plain data, built by the runner and sent to the sentry. It starts empty:
//!
//! - [`View::show`] adds a host path with all below it. Its ancestors appear, otherwise empty.
//! - [`View::private`] adds an empty folder of the overlay's own, such as `/tmp`.
//! - [`View::hide`] and [`View::exempt`], and their glob forms, take files out and put them back.
//!   They form one ordered list, in which **the last rule that covers a path decides**. Showing
//!   a path does not override them.
//! - [`View::redact`] is a rule of that list too: the file is shown without its credentials.
//!
//! [`View::over_image`] starts from an unpacked image in place of nothing.

#[doc(hidden)]
pub mod compiled;
#[doc(hidden)]
pub mod credentials;
mod image;
mod narrow;
mod overrides;
mod private_files;
mod reasons;

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use self::compiled::{Appearance, CompiledView};
pub(crate) use self::image::Image;
pub use self::overrides::{Override, Overrides};
pub use self::private_files::{LOGIN_FILES, SETTINGS_FILES, has_env_name, has_settings_name};
pub use self::reasons::{Absence, Reasons};
use crate::bytes_path::as_path;

/// Linux's limit on the symlinks in one path.
pub(crate) const MAX_SYMLINKS: usize = 40;

/// A view's pattern cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("the pattern {pattern:?} is not a valid glob: {reason}")]
pub struct ViewError {
    pattern: String,
    reason: String,
}

impl From<globset::Error> for ViewError {
    fn from(error: globset::Error) -> ViewError {
        let pattern = error.glob().unwrap_or_default().to_owned();
        ViewError { pattern, reason: error.kind().to_string() }
    }
}

/// The part of the host that a guest sees. See the [module](self) for the rules.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    /// The folder whose changes are committed by default: absolute, without symlinks.
    #[serde(with = "path_bytes")]
    pub project: PathBuf,
    pub(crate) shown: BTreeSet<Vec<u8>>,
    /// Folders that a shown path passes through before it leaves them by `..`.
    pub(crate) passed: BTreeSet<Vec<u8>>,
    pub(crate) private: Vec<(Vec<u8>, u32)>,
    pub(crate) rules: Vec<Rule>,
    pub(crate) root_owner: Option<(u32, u32)>,
    pub(crate) image: Option<Image>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Rule {
    pub(crate) pattern: Pattern,
    pub(crate) hides: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Pattern {
    Path(Vec<u8>),
    /// Matched against the part of a path that lies below `base`.
    Glob {
        base: Vec<u8>,
        glob: String,
    },
    /// The files below `base` that [`has_env_name`] accepts. It also redacts those that
    /// [`has_settings_name`] does.
    EnvFiles {
        base: Vec<u8>,
    },
    /// A file that is redacted. The rule neither hides it nor takes it out of an earlier one.
    Redacted(Vec<u8>),
    /// The file with this device and inode number, under any name. `path` is the one that is known.
    Inode {
        device: u64,
        number: u64,
        path: Vec<u8>,
    },
    /// Ends all redaction.
    NoRedaction,
    /// A folder below a private one that is not private itself. The rule hides and shows nothing.
    NotPrivate(Vec<u8>),
}

impl View {
    /// A view of `project` alone.
    pub fn new(project: impl AsRef<Path>) -> View {
        let mut view = View {
            project: Route::to(project.as_ref()).end,
            shown: BTreeSet::new(),
            passed: BTreeSet::new(),
            private: Vec::new(),
            rules: Vec::new(),
            root_owner: None,
            image: None,
        };
        view.show(project);
        view
    }

    /// Shows `path`, all below it, and every symlink on the way to it. It need not exist yet.
    /// In an image the symlinks are left out, since they would cover the image's own files.
    pub fn show(&mut self, path: impl AsRef<Path>) -> &mut View {
        let mut route = Route::to(path.as_ref());
        if self.image.is_some() {
            route = Route::direct(route.end);
        }
        self.shown.extend(route.links.iter().chain([&route.end]).map(|path| bytes(path)));
        self.passed.extend(route.left.iter().map(|path| bytes(path)));
        self
    }

    /// Makes the folder `path` exist, with nothing in it but what is shown.
    pub fn show_empty(&mut self, path: impl AsRef<Path>) -> &mut View {
        let route = self.route_inside(path.as_ref());
        self.shown.extend(route.links.iter().map(|path| bytes(path)));
        self.passed.extend(route.left.iter().chain([&route.end]).map(|path| bytes(path)));
        self
    }

    /// Makes `path` a folder that starts empty but for what is shown below it, and whose files
    /// never reach the host. If `path` itself is shown too, the host's folder wins.
    pub fn private(&mut self, path: impl AsRef<Path>, mode: u32) -> &mut View {
        let route = self.route_inside(path.as_ref());
        self.shown.extend(route.links.iter().map(|path| bytes(path)));
        self.private.push((bytes(&route.end), mode));
        self
    }

    /// Lets the changes below `path`, which has no symlinks, reach the host although it lies in a
    /// private folder.
    pub fn make_not_private(&mut self, path: &Path) -> &mut View {
        self.rules.push(Rule { pattern: Pattern::NotPrivate(bytes(path)), hides: false });
        self
    }

    /// Hides `path` and all below it. If it is a symlink, its target is hidden too.
    pub fn hide(&mut self, path: impl AsRef<Path>) -> &mut View {
        self.add_path_rules(path.as_ref(), true)
    }

    /// Shows `path` and all below it, even if earlier rules hide it or a folder above it.
    pub fn exempt(&mut self, path: impl AsRef<Path>) -> &mut View {
        self.show(&path).add_path_rules(path.as_ref(), false)
    }

    /// Hides or exempts `path` exactly as it is named: no symlink is followed, and nothing shown.
    pub fn add_rule(&mut self, path: &Path, hides: bool) -> &mut View {
        self.rules.push(Rule { pattern: Pattern::Path(bytes(path)), hides });
        self
    }

    /// Hides what matches `glob` below the folder `base`. `*` stays within one name and `**`
    /// spans folders, so `**/.env` matches at any depth.
    pub fn hide_glob(
        &mut self,
        base: impl AsRef<Path>,
        glob: &str,
    ) -> Result<&mut View, ViewError> {
        self.add_glob_rule(base.as_ref(), glob, true)
    }

    /// Hides the file at `path` under its other names too, if it has any.
    pub fn hide_hard_links(&mut self, path: &Path, found: &std::fs::Metadata) -> &mut View {
        if found.is_file() && found.nlink() > 1 {
            let (device, number) = (found.dev(), found.ino());
            let pattern = Pattern::Inode { device, number, path: bytes(path) };
            self.rules.push(Rule { pattern, hides: true });
        }
        self
    }

    /// Has the file at `path`, which has no symlinks, read without the credentials in it.
    pub fn redact(&mut self, path: &Path) -> &mut View {
        self.rules.push(Rule { pattern: Pattern::Redacted(bytes(path)), hides: false });
        self
    }

    /// Has every file read as it is. This is for a sandbox that runs nothing of a guest's, and
    /// whose writes must keep the credentials.
    pub fn stop_redacting(&mut self) -> &mut View {
        self.rules.push(Rule { pattern: Pattern::NoRedaction, hides: false });
        self
    }

    /// Whether `path`, which has no symlinks, was itself [shown](Self::show).
    pub fn was_shown(&self, path: &Path) -> bool {
        self.shown.contains(path.as_os_str().as_bytes())
    }

    /// Hides the `.env` files below the folder `base`, and redacts well-known settings there.
    pub fn hide_env_files(&mut self, base: impl AsRef<Path>) -> &mut View {
        let pattern = Pattern::EnvFiles { base: bytes(&Route::to(base.as_ref()).end) };
        self.rules.push(Rule { pattern, hides: true });
        self
    }

    /// Takes what matches `glob` below `base` out of earlier rules, if its folder is visible.
    pub fn exempt_glob(
        &mut self,
        base: impl AsRef<Path>,
        glob: &str,
    ) -> Result<&mut View, ViewError> {
        self.add_glob_rule(base.as_ref(), glob, false)
    }

    /// Makes the host's files of this real user and group appear to belong to root.
    pub fn appear_as_root(&mut self, uid: u32, gid: u32) -> &mut View {
        self.root_owner = Some((uid, gid));
        self
    }

    /// Whether the real user's files appear as root's.
    pub fn is_as_root(&self) -> bool {
        self.root_owner.is_some()
    }

    /// The host paths below which the sentry reads files and lists folders. None lies below
    /// another, none is a symlink, and all exist at the time of the call.
    pub fn readable_roots(&self) -> Vec<PathBuf> {
        let shown: BTreeSet<&Path> =
            self.shown.iter().map(|path| as_path(path)).chain(self.image()).collect();
        shown
            .iter()
            .filter(|path| !path.ancestors().skip(1).any(|above| shown.contains(above)))
            .filter(|path| path.symlink_metadata().is_ok_and(|found| !found.is_symlink()))
            .map(|path| path.to_path_buf())
            .collect()
    }

    /// Whether the guest sees the host's file or folder at `path`, which has no symlinks.
    pub fn is_visible(&self, path: impl AsRef<Path>) -> bool {
        CompiledView::new(self).is_ok_and(|compiled| {
            let appearance = compiled.appearance(&compiled.scope_of(&bytes(path.as_ref())));
            matches!(appearance, Appearance::Shown | Appearance::Passage)
        })
    }

    /// How the guest's tree resolves `path`. An image's symlinks need no showing.
    fn route_inside(&self, path: &Path) -> Route {
        match self.image {
            Some(_) => Route::direct(Route::through(path, |at| self.on_host(at).read_link()).end),
            None => Route::to(path),
        }
    }

    fn add_path_rules(&mut self, path: &Path, hides: bool) -> &mut View {
        let name_and_target = |end: &dyn Fn(&Path) -> PathBuf| {
            let named = path.parent().zip(path.file_name());
            named.map(|(parent, name)| end(parent).join(name)).into_iter().chain([end(path)])
        };
        let mut paths: BTreeSet<PathBuf> = name_and_target(&resolve).collect();
        if self.image.is_some() {
            paths.extend(name_and_target(&|path| self.route_inside(path).end));
        }
        for path in paths {
            self.add_rule(&path, hides);
        }
        self
    }

    fn add_glob_rule(
        &mut self,
        base: &Path,
        glob: &str,
        hides: bool,
    ) -> Result<&mut View, ViewError> {
        compile_glob(glob)?;
        let pattern = Pattern::Glob { base: bytes(&Route::to(base).end), glob: glob.to_owned() };
        self.rules.push(Rule { pattern, hides });
        Ok(self)
    }
}

pub(crate) fn compile_glob(glob: &str) -> Result<globset::Glob, ViewError> {
    Ok(globset::GlobBuilder::new(glob).literal_separator(true).build()?)
}

/// `path` without symlinks, as far as it exists.
pub fn resolve(path: &Path) -> PathBuf {
    Route::to(path).end
}

/// How the host resolves a path. Unlike `canonicalize`, it tolerates a missing tail.
#[doc(hidden)]
pub struct Route {
    pub end: PathBuf,
    pub links: Vec<PathBuf>,
    left: Vec<PathBuf>,
}

impl Route {
    fn direct(end: PathBuf) -> Route {
        Route { end, links: Vec::new(), left: Vec::new() }
    }

    pub fn to(path: &Path) -> Route {
        Route::through(path, Path::read_link)
    }

    pub fn through(path: &Path, read_link: impl Fn(&Path) -> std::io::Result<PathBuf>) -> Route {
        let mut route = Route::direct(PathBuf::from("/"));
        let mut rest = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        loop {
            let mut components = rest.components();
            let Some(first) = components.next() else { return route };
            let mut after = components.as_path().to_owned();
            match first {
                Component::RootDir => route.end = PathBuf::from("/"),
                Component::CurDir | Component::Prefix(_) => {}
                Component::ParentDir => {
                    route.left.push(route.end.clone());
                    route.end.pop();
                }
                Component::Normal(name) => {
                    let next = route.end.join(name);
                    match read_link(&next) {
                        Ok(target) if route.links.len() < MAX_SYMLINKS => {
                            after = target.join(after);
                            route.links.push(next);
                        }
                        _ => route.end = next,
                    }
                }
            }
            rest = after;
        }
    }
}

fn bytes(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().to_vec()
}

/// For `#[serde(with)]`: stores a `PathBuf` as bytes, since serde's own form needs UTF-8.
pub mod path_bytes {
    use std::ffi::OsString;
    use std::os::unix::ffi::{OsStrExt, OsStringExt};
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    /// Writes the path's bytes.
    pub fn serialize<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().as_bytes().serialize(to)
    }

    /// Reads the path's bytes.
    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
        Vec::deserialize(from).map(|bytes| OsString::from_vec(bytes).into())
    }
}
