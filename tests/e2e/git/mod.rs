//! Git's part of a commit, with real git on both sides.

mod branch;
#[cfg(target_arch = "x86_64")]
mod faults;
mod formats;
mod guard;
mod landing;
mod made;
mod merging;
pub(crate) mod model;
mod released;
mod review;
mod rewind;
mod scribbles;
mod undo;

use crate::harness::{Host, Output};

/// `save FILE [TEXT]` adds a line to a file, and commits that alone with the line as its message.
const SAVE: &str = r#"save() { mkdir -p "$(dirname "$1")"; echo "${2-$1}" >>"$1"; git add -f "$1"; git commit -qm "${2-$1}" -- "$1"; }; "#;

/// Prints all that a repository and its work tree mean.
const DESCRIBE: &str = r#"
    git for-each-ref --format='%(refname) %(objectname)' refs/heads refs/tags refs/notes
    git symbolic-ref -q HEAD || git rev-parse HEAD
    git stash list --format='%H %gs'
    git ls-files --stage
    find . -name .git -prune -o -type f -print0 | sort -z | xargs -0r grep -aH ''
"#;

/// Fails unless the repository is sound, and has no lock or temporary file.
const CHECK: &str = r#"
    git fsck --strict --no-dangling --no-progress
    if find . -name '*.lock' -o -name '.usrun-*' | grep .; then false; fi
"#;

trait Git {
    /// Runs a script as the user, and returns what it prints.
    fn user(&self, script: &str) -> String;
    /// Runs a script in the overlay `name`, and returns what it prints.
    fn agent(&self, name: &str, script: &str) -> String;
    /// Makes the project a repository with the commit "first", of the file `file`.
    fn init(&self);
    fn land(&self, name: &str) -> Output;
    /// The subjects on a branch, the newest first.
    fn log(&self, branch: &str) -> String;
    fn status(&self) -> String;
    fn describe(&self) -> String;
    fn has_overlay(&self, name: &str) -> bool;
}

impl Git for Host {
    #[track_caller]
    fn user(&self, script: &str) -> String {
        self.native(&format!("{SAVE}{script}")).ok()
    }

    #[track_caller]
    fn agent(&self, name: &str, script: &str) -> String {
        self.sandboxed(&["--name", name], &format!("{SAVE}{script}")).ok()
    }

    #[track_caller]
    fn init(&self) {
        // Git would tidy up in the background, after the command that a test waits for.
        self.user("git config --global maintenance.auto false; git init -qb main; save file first");
    }

    fn land(&self, name: &str) -> Output {
        self.usrun(&["commit", name])
    }

    #[track_caller]
    fn log(&self, branch: &str) -> String {
        self.user(&format!("{CHECK}git log --format=%s {branch} -- | paste -sd' '"))
            .trim()
            .to_owned()
    }

    #[track_caller]
    fn status(&self) -> String {
        self.user("git status --short")
    }

    #[track_caller]
    fn describe(&self) -> String {
        self.user(&format!("{CHECK}{DESCRIBE}"))
    }

    fn has_overlay(&self, name: &str) -> bool {
        self.state.join("overlays").join(name).exists()
    }
}

#[cfg(not(target_arch = "x86_64"))]
#[test]
#[ignore = "injects its faults through x86-64's registers"]
fn faults() {
    unimplemented!()
}
