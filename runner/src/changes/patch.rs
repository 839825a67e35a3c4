//! Turns one change into the lines of a git patch, which the caller writes or draws.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use review::{Change, Version};
use similar::{Algorithm, DiffOp};
use vfs::Kind;

use super::{Changes, binary, renamed_from};
use crate::error::{Context, Result};
use crate::text::{self, git_quote};

/// A larger file counts as binary, and is never held in memory.
const LARGEST_TEXT: u64 = 16 << 20;

/// A binary patch names both sides by their hashes, for which every hole must be read. A file
/// with more bytes of holes than this is only said to differ.
const MOST_HOLES: u64 = 256 << 20;

/// Git's rule: a NUL among this many first bytes makes a file binary.
const SNIFFED: usize = 8000;

const CONTEXT_LINES: usize = 3;

/// After this long, a correct patch will do in place of the shortest.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

/// Who a patch is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// `git apply`: binary content is encoded.
    Patch,
    /// A person: binary content, and what git cannot express, is described.
    Reading,
}

/// What a line of a patch is.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum LineKind {
    Header,
    Hunk,
    Context,
    Removed,
    Added,
    Other,
}

impl LineKind {
    /// What a line of this kind starts with.
    pub fn prefix(self) -> &'static str {
        match self {
            LineKind::Context => " ",
            LineKind::Removed => "-",
            LineKind::Added => "+",
            LineKind::Header | LineKind::Hunk | LineKind::Other => "",
        }
    }

    /// Writes a line of this kind as it stands in a patch.
    pub fn write(self, line: &[u8], mut to: impl Write) -> io::Result<()> {
        [self.prefix().as_bytes(), line, b"\n"].into_iter().try_for_each(|part| to.write_all(part))
    }
}

/// Takes each line, without its prefix and newline.
type Sink<'a> = &'a mut dyn FnMut(LineKind, &[u8]) -> Result<()>;

/// How many lines a change has.
#[derive(Clone, Copy, Default, serde::Serialize)]
pub struct Tally {
    /// Lines added.
    pub added: usize,
    /// Lines removed.
    pub removed: usize,
    #[serde(skip)]
    kept: usize,
    /// Whether it is binary, and so has none.
    pub binary: bool,
}

impl Tally {
    /// The share of lines that stayed, for a file that did change.
    pub fn similarity(self) -> usize {
        (self.kept * 100 / (self.kept + self.added.max(self.removed)).max(1)).min(99)
    }
}

/// One end of a change, as git knows files: a regular file or a symlink.
struct Side<'a> {
    name: &'a Path,
    version: &'a Version,
    file: Option<File>,
}

impl Side<'_> {
    fn mode(&self) -> &'static str {
        match self.version.kind {
            Kind::Symlink => "120000",
            _ if self.version.mode & 0o100 != 0 => "100755",
            _ => "100644",
        }
    }

    /// The content from its start. A running guest may add to it, so the size bounds it.
    fn content(&self) -> io::Result<Box<dyn Read + '_>> {
        Ok(match (self.file.as_ref(), &self.version.target) {
            (Some(mut file), _) => {
                file.rewind().map(|()| Box::new(file.take(self.version.size)))?
            }
            (None, Some(target)) => Box::new(target.as_os_str().as_bytes()),
            (None, None) => Box::new(io::empty()),
        })
    }

    /// The content, unless it is binary.
    fn text(&self) -> Result<Option<Vec<u8>>> {
        if self.version.size > LARGEST_TEXT {
            return Ok(None);
        }
        let mut text = Vec::new();
        self.content()
            .and_then(|mut content| content.read_to_end(&mut text))
            .at("read", self.name)?;
        Ok((!text[..text.len().min(SNIFFED)].contains(&0)).then_some(text))
    }

    fn is_too_sparse(&self) -> bool {
        let size = self.version.size;
        size > MOST_HOLES
            && self.file.as_ref().is_some_and(|file| review::hole_bytes(file, size) > MOST_HOLES)
    }

    fn label(&self, side: &str) -> String {
        let name = self.name.as_os_str().as_bytes();
        let name = [side.as_bytes(), b"/", name.strip_prefix(b"/").unwrap_or(name)].concat();
        git_quote(&name).into_owned()
    }
}

impl Changes {
    /// Counts a change's lines.
    pub fn tally(&self, change: &Change) -> Result<Tally> {
        self.diff(change, Style::Reading, &mut |_, _| Ok(()))
    }

    /// Passes `sink` each line of a change's patch, without its prefix and newline.
    pub fn diff(&self, change: &Change, style: Style, sink: Sink) -> Result<Tally> {
        let mut writer = Writer { changes: self, style, sink, tally: Tally::default() };
        let Some(store) = &self.store else { return Ok(writer.tally) };
        if style == Style::Reading
            && let Some(remark) = remark(change)
        {
            let name = git_quote(self.name(&change.path).as_os_str().as_bytes());
            writer.line(LineKind::Header, &format!("# {name}: {remark}"))?;
        }
        let side = |path, version, file| {
            let is_tracked =
                |version: &&Version| matches!(version.kind, Kind::File | Kind::Symlink);
            Option::filter(version, is_tracked).map(|version| Side {
                name: self.name(path),
                version,
                file,
            })
        };
        let old_path = renamed_from(change).unwrap_or(&change.path);
        let old = side(old_path, change.old.as_ref(), store.open_old(change)?);
        let new = side(&change.path, change.new.as_ref(), store.open_new(change)?);
        match (old.as_ref(), new.as_ref()) {
            (Some(old), Some(new))
                if old.version.kind == new.version.kind
                    && old.name.is_absolute() == new.name.is_absolute() =>
            {
                writer.file(Some(old), Some(new), change.content_changed)?;
            }
            (old, new) => {
                if old.is_some_and(|old| old.name.is_relative() || !change.in_project) {
                    writer.file(old, None, true)?;
                }
                writer.file(None, new, true)?;
            }
        }
        Ok(writer.tally)
    }
}

/// What a change does that a git patch has no words for.
fn remark(change: &Change) -> Option<String> {
    let untracked = |version: &Version| match version.kind {
        Kind::File | Kind::Symlink => None,
        Kind::Directory => Some("folder"),
        Kind::Fifo => Some("FIFO"),
        Kind::Socket => Some("socket"),
        Kind::CharDevice | Kind::BlockDevice => Some("device"),
    };
    match (&change.old, &change.new) {
        (Some(old), Some(new)) if old.kind == new.kind && old.mode != new.mode => {
            Some(format!("permissions {:03o} -> {:03o}", old.mode, new.mode))
        }
        (Some(old), Some(new)) if old.kind == new.kind => (!change.content_changed
            && renamed_from(change).is_none())
        .then(|| "extended attributes changed".to_owned()),
        (old, new) => (new.as_ref().and_then(untracked).map(|what| format!("new {what}")))
            .or_else(|| old.as_ref().and_then(untracked).map(|what| format!("deleted {what}"))),
    }
}

struct Writer<'a> {
    changes: &'a Changes,
    style: Style,
    sink: Sink<'a>,
    tally: Tally,
}

impl Writer<'_> {
    fn line(&mut self, kind: LineKind, text: &str) -> Result<()> {
        (self.sink)(kind, text.as_bytes())
    }

    fn file(
        &mut self,
        old: Option<&Side>,
        new: Option<&Side>,
        content_changed: bool,
    ) -> Result<()> {
        let (Some(first), Some(last)) = (old.or(new), new.or(old)) else { return Ok(()) };
        let mut headers = vec![format!("diff --git {} {}", first.label("a"), last.label("b"))];
        if old.is_none() {
            headers.push(format!("new file mode {}", last.mode()));
        } else if new.is_none() {
            headers.push(format!("deleted file mode {}", first.mode()));
        } else if first.mode() != last.mode() {
            headers.push(format!("old mode {}", first.mode()));
            headers.push(format!("new mode {}", last.mode()));
        }
        if first.name != last.name {
            headers.push(format!("rename from {}", git_quote(first.name.as_os_str().as_bytes())));
            headers.push(format!("rename to {}", git_quote(last.name.as_os_str().as_bytes())));
        }
        let text = |side: Option<&Side>| match side.filter(|_| content_changed) {
            Some(side) => side.text(),
            None => Ok(Some(Vec::new())),
        };
        let texts = text(old)?.zip(text(new)?);
        let is_same = texts.as_ref().is_some_and(|(before, after)| before == after);
        if is_same && headers.len() == 1 {
            return Ok(());
        }
        headers.iter().try_for_each(|header| self.line(LineKind::Header, header))?;
        match texts {
            _ if is_same => Ok(()),
            None => self.binary(old, new),
            Some((before, after)) => {
                for (marker, side, letter) in [("---", old, "a"), ("+++", new, "b")] {
                    let label = side.map_or("/dev/null".to_owned(), |side| side.label(letter));
                    let end = if label.contains(' ') { "\t" } else { "" };
                    self.line(LineKind::Header, &format!("{marker} {label}{end}"))?;
                }
                self.hunks(&before, &after)
            }
        }
    }

    fn binary(&mut self, old: Option<&Side>, new: Option<&Side>) -> Result<()> {
        self.tally.binary = true;
        let size = |side: Option<&Side>| side.map_or(0, |side| side.version.size);
        if self.style == Style::Reading {
            return self.line(
                LineKind::Other,
                &format!("Binary file: {} -> {} bytes", size(old), size(new)),
            );
        }
        if let Some(sparse) = [old, new].into_iter().flatten().find(|side| side.is_too_sparse()) {
            tracing::warn!(
                "the patch lacks the content of {}, which has over {} MiB of holes; a commit takes it",
                text::display(sparse.name),
                MOST_HOLES >> 20
            );
            let label = |side: Option<&Side>, letter| {
                side.map_or("/dev/null".to_owned(), |side| side.label(letter))
            };
            let line = format!("Binary files {} and {} differ", label(old, "a"), label(new, "b"));
            return self.line(LineKind::Other, &line);
        }
        let Changes { is_sha256, store, .. } = self.changes;
        let is_sha256 = *is_sha256.get_or_init(|| store.as_ref().is_some_and(|it| it.is_sha256()));
        let id = |side: Option<&Side>| match side {
            Some(side) => (side
                .content()
                .and_then(|content| binary::blob_id(content, side.version.size, is_sha256)))
            .at("read", side.name),
            None => Ok("0".repeat(if is_sha256 { 64 } else { 40 })),
        };
        self.line(LineKind::Header, &format!("index {}..{}", id(old)?, id(new)?))?;
        self.line(LineKind::Other, "GIT binary patch")?;
        for side in [new, old] {
            self.line(LineKind::Other, &format!("literal {}", size(side)))?;
            let name = side.map_or(Path::new(""), |side| side.name);
            let content = side.map(Side::content).transpose().at("read", name)?;
            for line in binary::literal_lines(content.unwrap_or(Box::new(io::empty()))) {
                (self.sink)(LineKind::Other, &line.at("read", name)?)?;
            }
            self.line(LineKind::Other, "")?;
        }
        Ok(())
    }

    fn hunks(&mut self, before: &[u8], after: &[u8]) -> Result<()> {
        let [old, new]: [Vec<&[u8]>; 2] =
            [before, after].map(|text| text.split_inclusive(|byte| *byte == b'\n').collect());
        let deadline = Some(Instant::now() + DIFF_TIMEOUT);
        let steps = similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
        let removed_before = self.tally.removed;
        for hunk in similar::group_diff_ops(steps, CONTEXT_LINES) {
            let (Some(first), Some(last)) = (hunk.first(), hunk.last()) else { continue };
            let old_range = hunk_range(first.old_range().start, last.old_range().end);
            let new_range = hunk_range(first.new_range().start, last.new_range().end);
            self.line(LineKind::Hunk, &format!("@@ -{old_range} +{new_range} @@"))?;
            for step in hunk {
                if let DiffOp::Equal { .. } = step {
                    self.content(LineKind::Context, &old[step.old_range()])?;
                    continue;
                }
                self.tally.removed += step.old_range().len();
                self.tally.added += step.new_range().len();
                self.content(LineKind::Removed, &old[step.old_range()])?;
                self.content(LineKind::Added, &new[step.new_range()])?;
            }
        }
        self.tally.kept += old.len() - (self.tally.removed - removed_before);
        Ok(())
    }

    fn content(&mut self, kind: LineKind, lines: &[&[u8]]) -> Result<()> {
        for line in lines {
            (self.sink)(kind, line.strip_suffix(b"\n").unwrap_or(line))?;
            if !line.ends_with(b"\n") {
                self.line(LineKind::Other, r"\ No newline at end of file")?;
            }
        }
        Ok(())
    }
}

fn hunk_range(start: usize, end: usize) -> String {
    match end - start {
        0 => format!("{start},0"),
        1 => end.to_string(),
        length => format!("{},{length}", start + 1),
    }
}
