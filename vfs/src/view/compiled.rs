//! A view, compiled to answer one name at a time. It never changes, and asks the host nothing
//! except about a file that is named like a `.env` file, and where a credential has hard links.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;

use globset::{Candidate, GlobSet, GlobSetBuilder};

use super::private_files::{has_env_name, is_file, is_settings_file};
use super::{Pattern, View, ViewError, compile_glob};
use crate::bytes_path::{as_path, below, join, names};

/// How a host path appears to the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Appearance {
    /// It does not exist.
    Absent,
    /// As on the host.
    Shown,
    /// As a folder that holds only the way to what is shown below it.
    Passage,
    /// As an empty folder of the overlay's own, with this mode.
    Private(u32),
}

/// What the view has decided about a path, and hands down to the names below it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scope {
    /// The path's place in the tree of paths that the view names, if it has one.
    node: Option<usize>,
    shown: bool,
    private: bool,
    in_image: bool,
    /// The last rule that covers the path, and whether it hides.
    ruling: Option<(usize, bool)>,
    is_redacted: bool,
}

impl Scope {
    /// Whether the file is read without the credentials in it.
    pub fn is_redacted(&self) -> bool {
        self.is_redacted
    }

    /// Whether a rule hides the path, as opposed to its never having been shown.
    pub fn is_hidden(&self) -> bool {
        self.ruling.is_some_and(|(_, hides)| hides)
    }

    /// The rank of the rule that hides the path.
    pub fn hidden_by(&self) -> Option<usize> {
        self.ruling.and_then(|(rank, hides)| hides.then_some(rank))
    }

    /// Whether the host's own file is what the guest sees.
    pub fn is_shown(&self) -> bool {
        self.shown && !self.is_hidden()
    }

    /// Whether files made here stay in the overlay for good.
    pub fn is_private(&self) -> bool {
        self.private
    }

    /// Whether the path is an image's and not the host's.
    pub fn is_in_image(&self) -> bool {
        self.in_image
    }
}

#[derive(Default)]
struct TrieNode {
    children: BTreeMap<Box<[u8]>, usize>,
    shown: bool,
    private: Option<u32>,
    committable: bool,
    not_private: bool,
    ruling: Option<(usize, bool)>,
    /// The rank of the rule that redacts it.
    redaction: Option<usize>,
    leads_to_visible: bool,
    leads_to_private: bool,
}

struct Globs {
    base: Vec<u8>,
    set: GlobSet,
    rulings: Vec<(usize, bool)>,
}

pub struct CompiledView {
    nodes: Vec<TrieNode>,
    globs: Vec<Globs>,
    /// The folders below which `.env` files are hidden, each with its rule's rank.
    env_files: Vec<(Vec<u8>, usize)>,
    /// The files that are hidden under any name, each with its rule's rank.
    inodes: BTreeMap<(u64, u64), usize>,
    may_redact: bool,
    has_image: bool,
}

impl CompiledView {
    pub fn new(view: &View) -> Result<CompiledView, ViewError> {
        let nodes = vec![TrieNode::default()];
        let has_image = view.image.is_some();
        let (globs, env_files, inodes) = Default::default();
        let mut compiled =
            CompiledView { nodes, globs, env_files, inodes, may_redact: true, has_image };
        let mut globs: BTreeMap<&[u8], (GlobSetBuilder, Vec<_>)> = BTreeMap::new();
        for (rank, rule) in view.rules.iter().enumerate() {
            match &rule.pattern {
                Pattern::Path(path) => {
                    compiled.mark(path, |_| {}).ruling = Some((rank, rule.hides))
                }
                Pattern::EnvFiles { base } => compiled.env_files.push((base.clone(), rank)),
                Pattern::Redacted(path) => compiled.mark(path, |_| {}).redaction = Some(rank),
                Pattern::NotPrivate(path) => compiled.mark(path, |_| {}).not_private = true,
                Pattern::NoRedaction => compiled.may_redact = false,
                Pattern::Inode { device, number, .. } => {
                    compiled.inodes.insert((*device, *number), rank);
                }
                Pattern::Glob { base, glob } => {
                    let (set, rulings) =
                        globs.entry(base).or_insert_with(|| (GlobSetBuilder::new(), Vec::new()));
                    set.add(compile_glob(glob)?);
                    rulings.push((rank, rule.hides));
                }
            }
        }
        for (base, (set, rulings)) in globs {
            compiled.globs.push(Globs { base: base.to_vec(), set: set.build()?, rulings });
        }
        for path in &view.shown {
            compiled.mark(path, |_| {}).shown = true;
        }
        for path in view.image.as_ref().map_or(&view.shown, |image| &image.committable) {
            compiled.mark(path, |_| {}).committable = true;
        }
        for (path, mode) in &view.private {
            compiled.mark(path, |on_the_way| on_the_way.leads_to_private = true).private =
                Some(*mode);
        }
        for path in view.shown.iter().chain(&view.passed) {
            if !compiled.scope_of(path).is_hidden() {
                compiled.mark(path, |on_the_way| on_the_way.leads_to_visible = true);
            }
        }
        Ok(compiled)
    }

    /// Adds `path` to the trie, and visits it and each folder above it.
    fn mark(&mut self, path: &[u8], visit: impl Fn(&mut TrieNode)) -> &mut TrieNode {
        let mut at = 0;
        for name in names(path) {
            let next = self.nodes.len();
            at = *self.nodes[at].children.entry(name.into()).or_insert(next);
            if at == next {
                self.nodes.push(TrieNode::default());
            }
            visit(&mut self.nodes[at]);
        }
        &mut self.nodes[at]
    }

    pub fn root(&self) -> Scope {
        let root = &self.nodes[0];
        let (shown, private, in_image) =
            (root.shown || self.has_image, self.has_image, self.has_image);
        Scope { node: Some(0), shown, private, in_image, ruling: root.ruling, is_redacted: false }
    }

    /// The scope of `name` in the folder at `folder`, whose scope is `above`.
    pub fn child(&self, above: &Scope, folder: &[u8], name: &[u8]) -> Scope {
        let node = above.node.and_then(|at| self.nodes[at].children.get(name).copied());
        let mut scope = Scope { node, ..*above };
        if let Some(node) = node.map(|at| &self.nodes[at]) {
            if node.shown {
                (scope.shown, scope.in_image) = (true, false);
                scope.private &= !node.committable;
            } else if node.private.is_some() {
                (scope.shown, scope.private) = (false, true);
            }
            scope.private &= !node.not_private;
            scope.ruling = scope.ruling.max(node.ruling);
        }
        let mut redaction = node.and_then(|at| self.nodes[at].redaction);
        let last_env_rule = || {
            let mut rules = self.env_files.iter().rev();
            rules.find(|(base, _)| below(folder, base).is_some()).map(|(_, rank)| *rank)
        };
        if has_env_name(name) {
            let rank = last_env_rule().filter(|_| is_file(as_path(&join(folder, name))));
            scope.ruling = scope.ruling.max(rank.map(|rank| (rank, true)));
        } else if is_settings_file(folder, name) {
            redaction = redaction.max(last_env_rule());
        }
        if !self.inodes.is_empty()
            && scope.is_shown()
            && !scope.in_image
            && let Ok(found) = as_path(&join(folder, name)).symlink_metadata()
        {
            let rank = self.inodes.get(&(found.dev(), found.ino()));
            scope.ruling = scope.ruling.max(rank.map(|&rank| (rank, true)));
        }
        for globs in &self.globs {
            let Some(rest) = below(folder, &globs.base) else { continue };
            let relative = join(rest, name);
            let relative = relative.strip_prefix(b"/").unwrap_or(&relative);
            let matches = globs.set.matches_candidate(&Candidate::new(as_path(relative)));
            let rulings = matches.into_iter().map(|index| globs.rulings[index]);
            let ruling = rulings.filter(|&(_, hides)| hides || !above.is_hidden()).max();
            scope.ruling = scope.ruling.max(ruling);
        }
        scope.is_redacted = self.may_redact && redaction > scope.ruling.map(|(rank, _)| rank);
        scope
    }

    pub fn scope_of(&self, path: &[u8]) -> Scope {
        let mut folder = b"/".to_vec();
        names(path).fold(self.root(), |above, name| {
            let scope = self.child(&above, &folder, name);
            folder = join(&folder, name);
            scope
        })
    }

    pub fn appearance(&self, scope: &Scope) -> Appearance {
        match scope.node.map(|at| &self.nodes[at]) {
            _ if scope.is_shown() => Appearance::Shown,
            Some(TrieNode { private: Some(mode), shown: false, .. }) => Appearance::Private(*mode),
            Some(node) if node.leads_to_visible || node.leads_to_private => Appearance::Passage,
            _ if scope.node == Some(0) => Appearance::Passage,
            _ => Appearance::Absent,
        }
    }

    /// Whether the folder must exist for the guest even if the host or the image lacks it.
    pub fn must_exist(&self, scope: &Scope) -> bool {
        let node = scope.node.map(|at| &self.nodes[at]);
        node.is_some_and(|at| at.leads_to_private || scope.in_image && at.leads_to_visible)
    }

    /// The names in this folder that the view mentions.
    pub fn names_in(&self, scope: &Scope) -> impl Iterator<Item = &[u8]> {
        scope.node.into_iter().flat_map(|at| self.nodes[at].children.keys()).map(|n| &**n)
    }
}
