//! Narrowing a view by another that is not trusted.

use std::collections::BTreeSet;

use super::View;
use crate::bytes_path::{as_bytes, below};

impl View {
    /// Leaves out what `other` hides or does not show. Nothing in `other` shows more, moves the
    /// project or changes the image.
    pub fn narrow(&mut self, other: &View) -> &mut View {
        let within = |paths: &BTreeSet<Vec<u8>>, tops: &BTreeSet<Vec<u8>>| -> Vec<Vec<u8>> {
            let is_covered = |path: &&Vec<u8>| tops.iter().any(|top| below(path, top).is_some());
            paths.iter().filter(is_covered).cloned().collect()
        };
        let common = [within(&self.shown, &other.shown), within(&other.shown, &self.shown)];
        self.shown = common.into_iter().flatten().collect();
        self.shown.insert(as_bytes(&self.project).to_vec());
        self.private.extend(other.private.iter().cloned());
        // A rule that both have stays in its place here, ahead of its exemptions.
        let stricter = other.rules.iter().filter(|rule| rule.hides && !self.rules.contains(rule));
        self.rules.extend(stricter.cloned().collect::<Vec<_>>());
        self
    }
}

#[cfg(test)]
mod tests {
    use super::View;

    #[test]
    fn the_other_view_only_takes_away() {
        let mut view = View::new("/n/project");
        view.show("/n/data").show("/n/tools").hide("/n/project/key").hide("/n/data/keys");
        view.exempt("/n/data/keys/public");
        let mut other = View::new("/n");
        other.exempt("/n/project/key").hide("/n/data/keys").hide("/n/project/notes");
        view.narrow(&other).narrow(View::new("/n/project").show("/n/data"));

        assert_eq!(view.project.to_str(), Some("/n/project"));
        for path in ["/n/project/file", "/n/data/file", "/n/data/keys/public"] {
            assert!(view.is_visible(path), "{path}");
        }
        for path in ["/n/other", "/n/tools", "/n/project/key", "/n/project/notes"] {
            assert!(!view.is_visible(path), "{path}");
        }
    }
}
