//! Says why a view leaves a path out.

use std::path::{Path, PathBuf};

use super::compiled::{Appearance, CompiledView};
use super::{Pattern, View, ViewError};
use crate::bytes_path::{as_bytes, as_path};

/// Why a path is not in a view.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Absence {
    /// Nothing shows it.
    NotShown,
    /// It is a private `.env` file.
    EnvFile,
    /// A rule hides it.
    Hidden {
        /// How many rules the view had before this one; see [`View::rule_count`].
        rank: usize,
        /// The rule's path or glob.
        pattern: PathBuf,
    },
}

/// A view, compiled to explain many paths.
pub struct Reasons {
    view: CompiledView,
    patterns: Vec<Pattern>,
}

impl View {
    /// How many rules hide or exempt so far.
    pub fn rule_count(&self) -> usize {
        self.rules.len()
    }
}

impl Reasons {
    /// Compiles `view`.
    pub fn new(view: &View) -> Result<Reasons, ViewError> {
        let patterns = view.rules.iter().map(|rule| rule.pattern.clone()).collect();
        Ok(Reasons { view: CompiledView::new(view)?, patterns })
    }

    /// Whether the guest reads `path` without the credentials that may be in it.
    pub fn is_redacted(&self, path: &Path) -> bool {
        self.view.scope_of(as_bytes(path)).is_redacted()
    }

    /// Whether the guest sees the host's own file or folder at `path`.
    pub fn is_shown(&self, path: &Path) -> bool {
        let scope = self.view.scope_of(as_bytes(path));
        scope.is_shown() && !scope.is_in_image()
    }

    /// Why the guest does not see the host's `path`, unless it does.
    pub fn absence(&self, path: &Path) -> Option<Absence> {
        let scope = self.view.scope_of(as_bytes(path));
        let Some(rank) = scope.hidden_by() else {
            let is_absent = self.view.appearance(&scope) == Appearance::Absent;
            return is_absent.then_some(Absence::NotShown);
        };
        let pattern = match self.patterns.get(rank)? {
            Pattern::EnvFiles { .. } => return Some(Absence::EnvFile),
            Pattern::Path(path) | Pattern::Inode { path, .. } => as_path(path).to_owned(),
            Pattern::Redacted(_) | Pattern::NoRedaction | Pattern::NotPrivate(_) => return None,
            Pattern::Glob { base, glob } => as_path(base).join(glob),
        };
        Some(Absence::Hidden { rank, pattern })
    }
}
