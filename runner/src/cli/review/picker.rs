//! What the review shows and what the user has picked, apart from any terminal.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use usrun::changes::{GitCommit, LineKind, Style};
use usrun::text::{clock_time, count, escape_content};
use usrun::{Change, Changes, Checkpoint};

use crate::cli::describe::{self, Group};
use crate::cli::history;

/// The most lines that the right pane holds; `usrun diff` has no limit.
const MOST_LINES: usize = 20_000;
const LONGEST_LINE: usize = 2000;
const SIDEWAYS_STEP: u16 = 16;

/// A line of the list: one change, a fold, one of the guest's commits, or a checkpoint.
pub(super) struct Item<'a> {
    pub(super) letter: &'static str,
    pub(super) title: String,
    pub(super) warning: Option<String>,
    pub(super) is_picked: bool,
    content: Content<'a>,
}

enum Content<'a> {
    One(&'a Change),
    Fold(Group<'a>),
    /// It is picked along with the fold that is this many lines above it.
    Commit(&'a GitCommit, usize),
    /// A line of the timeline, which cannot be picked.
    Checkpoint(&'a Checkpoint),
}

impl<'a> Item<'a> {
    fn changes(&self) -> &[&'a Change] {
        match &self.content {
            Content::One(change) => std::slice::from_ref(change),
            Content::Fold(group) => &group.changes,
            Content::Commit(..) | Content::Checkpoint(_) => &[],
        }
    }

    fn is_picked_by_default(&self) -> bool {
        !self.is_checkpoint() && self.changes().iter().all(|change| change.hold.is_none())
    }

    pub(super) fn is_checkpoint(&self) -> bool {
        matches!(self.content, Content::Checkpoint(_))
    }
}

pub(super) enum Decision {
    Commit,
    Leave,
}

pub(super) struct Picker<'a> {
    changes: &'a Changes,
    /// Never empty.
    pub(super) items: Vec<Item<'a>>,
    pub(super) current: usize,
    /// The right pane for the current item, as inert text.
    pub(super) detail: Vec<(LineKind, String)>,
    pub(super) top: usize,
    pub(super) left: u16,
    /// The right pane's height at the last drawing.
    pub(super) page: usize,
    pub(super) is_confirming: bool,
}

impl<'a> Picker<'a> {
    /// Starts with what a plain commit would take. `None` if there are no changes.
    pub(super) fn new(changes: &'a Changes, history: &'a [Checkpoint]) -> Option<Picker<'a>> {
        let entries = changes.entries();
        let single = entries.iter().filter(|entry| entry.fold.is_none()).map(|entry| Item {
            letter: describe::letter(entry.change),
            title: describe::name(changes, entry.change, " => "),
            warning: describe::warning(entry.change),
            is_picked: false,
            content: Content::One(entry.change),
        });
        let folded = describe::groups(changes, &entries).into_iter().flat_map(|group| {
            let marked =
                group.changes.iter().filter_map(|change| describe::warning(change)).count();
            let warning = (marked > 0).then(|| format!("{} marked", count(marked, "file")));
            let commits = describe::git_commits(changes, &group).into_iter().zip(1..);
            let commits = commits.map(|(commit, distance)| Item {
                letter: "+",
                title: format!("  {}", describe::git_commit(commit)),
                warning: None,
                is_picked: false,
                content: Content::Commit(commit, distance),
            });
            let fold = Item {
                letter: "+",
                title: group.title.clone(),
                warning,
                is_picked: false,
                content: Content::Fold(group),
            };
            std::iter::once(fold).chain(commits)
        });
        let mut items: Vec<Item> = single.chain(folded).collect();
        items.iter_mut().for_each(|item| item.is_picked = item.is_picked_by_default());
        items.first()?;
        items.extend(history.iter().rev().map(|checkpoint| Item {
            letter: "@",
            title: format!(
                "{} {} {}",
                checkpoint.id,
                clock_time(checkpoint.time),
                history::title(checkpoint)
            ),
            warning: None,
            is_picked: false,
            content: Content::Checkpoint(checkpoint),
        }));
        let mut picker = Picker {
            changes,
            items,
            current: 0,
            detail: Vec::new(),
            top: 0,
            left: 0,
            page: 1,
            is_confirming: false,
        };
        picker.go_to(0);
        Some(picker)
    }

    pub(super) fn press(&mut self, key: KeyEvent) -> ControlFlow<Decision> {
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return if key.code == KeyCode::Char('c') {
                ControlFlow::Break(Decision::Leave)
            } else {
                ControlFlow::Continue(())
            };
        } else if std::mem::take(&mut self.is_confirming) {
            return if key.code == KeyCode::Char('y') {
                ControlFlow::Break(Decision::Commit)
            } else {
                ControlFlow::Continue(())
            };
        }
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return ControlFlow::Break(Decision::Leave),
            KeyCode::Char('c') => self.is_confirming = self.picked_changes() > 0,
            KeyCode::Char('j') | KeyCode::Down => self.go_to(self.current + 1),
            KeyCode::Char('k') | KeyCode::Up => self.go_to(self.current.saturating_sub(1)),
            KeyCode::Char('g') | KeyCode::Home => self.go_to(0),
            KeyCode::Char('G') | KeyCode::End => self.go_to(usize::MAX),
            KeyCode::Char('f') | KeyCode::PageDown => {
                self.top = (self.top + self.page).min(self.detail.len().saturating_sub(self.page));
            }
            KeyCode::Char('b') | KeyCode::PageUp => self.top = self.top.saturating_sub(self.page),
            KeyCode::Char('l') | KeyCode::Right => {
                self.left = self.left.saturating_add(SIDEWAYS_STEP)
            }
            KeyCode::Char('h') | KeyCode::Left => {
                self.left = self.left.saturating_sub(SIDEWAYS_STEP)
            }
            KeyCode::Char(' ') => {
                let index = self.deciding(self.current);
                let item = &mut self.items[index];
                let is_barred =
                    |change: &&Change| change.hold.is_some_and(|hold| !hold.can_be_released());
                item.is_picked = !item.is_picked && !item.changes().iter().all(is_barred);
            }
            KeyCode::Char('a') => {
                let is_empty = self.picked_changes() == 0;
                self.items
                    .iter_mut()
                    .for_each(|item| item.is_picked = is_empty && item.is_picked_by_default());
            }
            _ => {}
        }
        for index in 0..self.items.len() {
            self.items[index].is_picked = self.items[self.deciding(index)].is_picked;
        }
        ControlFlow::Continue(())
    }

    /// The item whose pick stands for the one at `index`.
    fn deciding(&self, index: usize) -> usize {
        match self.items[index].content {
            Content::Commit(_, distance) => index - distance,
            _ => index,
        }
    }

    pub(super) fn picked_changes(&self) -> usize {
        self.items.iter().filter(|item| item.is_picked).map(|item| item.changes().len()).sum()
    }

    /// The paths to commit: none if the picks are those of a plain commit, and `None` if they
    /// come to nothing.
    pub(super) fn picked_paths(&self) -> Option<Vec<PathBuf>> {
        if self.items.iter().all(|item| item.is_picked == item.is_picked_by_default()) {
            return Some(Vec::new());
        }
        let paths = |is_picked: bool| {
            let items = self.items.iter().filter(move |item| item.is_picked == is_picked);
            items.flat_map(Item::changes).map(|change| &*change.path)
        };
        // Naming a folder would take all that is in it.
        let spared: HashSet<&Path> = paths(false).flat_map(Path::ancestors).collect();
        let picked: Vec<PathBuf> =
            paths(true).filter(|path| !spared.contains(path)).map(Path::to_owned).collect();
        (!picked.is_empty()).then_some(picked)
    }

    fn go_to(&mut self, index: usize) {
        (self.current, self.top, self.left) = (index.min(self.items.len() - 1), 0, 0);
        let mut detail = Vec::new();
        match &self.items[self.current].content {
            Content::One(change) => {
                let outcome = self.changes.diff(change, Style::Reading, &mut |kind, line| {
                    if detail.len() <= MOST_LINES {
                        detail.push((kind, format!("{}{}", kind.prefix(), inert(line))));
                    }
                    Ok(())
                });
                detail.extend(outcome.err().map(|error| (LineKind::Removed, error.to_string())));
            }
            Content::Commit(commit, _) => match self.changes.show_commit(commit) {
                Ok(text) => {
                    let lines = text.split(|&byte| byte == b'\n').take(MOST_LINES + 1);
                    detail.extend(lines.map(|line| (kind_of(line), inert(line))));
                }
                Err(error) => detail.push((LineKind::Removed, inert(error.to_string().as_bytes()))),
            },
            Content::Checkpoint(checkpoint) => {
                let way = format!(
                    "{}; `usrun rewind --to {}` comes back here",
                    history::changes(checkpoint),
                    checkpoint.id
                );
                detail.push((LineKind::Header, way));
                detail.extend(
                    checkpoint
                        .commands
                        .iter()
                        .map(|it| (LineKind::Hunk, format!("$ {}", inert(it.as_bytes())))),
                );
                detail.extend(checkpoint.paths.iter().map(|path| (LineKind::Other, inert(path))));
            }
            Content::Fold(group) => {
                let mut members = group.changes.clone();
                members.sort_by_key(|change| change.mark.is_none());
                detail.extend(members.into_iter().take(MOST_LINES + 1).map(|change| {
                    let line = format!(
                        "{} {}",
                        describe::letter(change),
                        describe::name(self.changes, change, " => ")
                    );
                    match describe::warning(change) {
                        Some(warning) => (LineKind::Removed, format!("{line} ({warning})")),
                        None => (LineKind::Other, line),
                    }
                }));
            }
        }
        if detail.len() > MOST_LINES {
            detail.push((LineKind::Header, "[cut; `usrun diff` shows the rest]".to_owned()));
        }
        self.detail = detail;
    }
}

fn inert(line: &[u8]) -> String {
    let text = escape_content(&line[..line.len().min(LONGEST_LINE)]).replace('\t', "    ");
    if line.len() > LONGEST_LINE { text + " [cut]" } else { text }
}

/// What a line of `git show` is. Those of the message are indented.
fn kind_of(line: &[u8]) -> LineKind {
    match line.first() {
        Some(b'+') => LineKind::Added,
        Some(b'-') => LineKind::Removed,
        Some(b'@') => LineKind::Hunk,
        Some(b' ') | None => LineKind::Context,
        Some(_) => LineKind::Header,
    }
}
