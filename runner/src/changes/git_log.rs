//! Names the git commits that a guest made, from the lines that it added to the reflogs.

use std::collections::HashSet;

use review::Change;
use review::repository::read_small_file;

use super::Changes;

const LARGEST_LOG: u64 = 1 << 20;

/// How the reflog's messages begin when a commit was made, and not merely moved to.
const ACTIONS: [&str; 4] = ["am", "cherry-pick", "commit", "revert"];

/// A commit that a guest made.
#[derive(Debug, PartialEq, Eq, serde::Serialize)]
pub struct GitCommit {
    /// Its hash.
    pub id: String,
    /// The first line of its message.
    pub subject: String,
}

impl Changes {
    /// The commits that the reflogs among `changes` gained, oldest first.
    pub fn git_commits(&self, changes: &[&Change]) -> Vec<GitCommit> {
        let is_log =
            |change: &&&Change| change.git_dir.is_some() && change.path.ends_with("logs/HEAD");
        let added = |change: &&Change| {
            let new = self.read_guest_file(&change.path, LARGEST_LOG)?;
            let old_path = super::renamed_from(change).unwrap_or(&change.path);
            let old = if old_path.exists() { read_small_file(old_path)? } else { Vec::new() };
            Some(new_commits(&old, &new))
        };
        changes.iter().filter(is_log).filter_map(added).flatten().collect()
    }
}

fn new_commits(old: &[u8], new: &[u8]) -> Vec<GitCommit> {
    let (old, new) = (String::from_utf8_lossy(old), String::from_utf8_lossy(new));
    let known: HashSet<&str> = old.lines().collect();
    let mut commits: Vec<GitCommit> = Vec::new();
    for line in new.lines().filter(|line| !known.contains(line)) {
        let Some((previous, action, commit)) = parse(line) else { continue };
        if action == "commit (amend)" {
            commits.pop_if(|last| last.id == previous);
        }
        commits.push(commit);
    }
    commits
}

/// Reads "OLD NEW WHO WHEN\tACTION: SUBJECT".
fn parse(line: &str) -> Option<(&str, &str, GitCommit)> {
    let (header, message) = line.split_once('\t')?;
    let mut ids = header.split(' ').take_while(|id| id.bytes().all(|c| c.is_ascii_hexdigit()));
    let (previous, id) = (ids.next()?, ids.next()?);
    let (action, subject) = message.split_once(": ")?;
    let commit = GitCommit { id: id.to_owned(), subject: subject.to_owned() };
    ACTIONS.contains(&action.split(' ').next()?).then_some((previous, action, commit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_new_commits_that_were_not_amended_count() {
        let old = "00 a1 A <a> 1 +0\tcommit (initial): Old\n";
        let new = format!(
            "{old}a1 b2 A <a> 2 +0\tcommit: Draft\nb2 c3 A <a> 3 +0\tcommit (amend): Fix: it\n\
             c3 a1 A <a> 4 +0\tcheckout: moving from x to y\ngarbage\n"
        );
        let expected = GitCommit { id: "c3".into(), subject: "Fix: it".into() };
        assert_eq!(new_commits(old.as_bytes(), new.as_bytes()), [expected]);
    }
}
