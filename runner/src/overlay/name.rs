//! Overlay names: safe as a file name, an argument and a word in a message.

use std::path::Path;

use crate::error::{Error, Result};

const LONGEST: usize = 64;
const LONGEST_STEM: usize = 24;

fn is_allowed(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_valid = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.len() <= LONGEST
        && name.chars().all(is_allowed);
    if is_valid { Ok(()) } else { Err(Error::BadName(name.to_owned())) }
}

/// The project's name with a random ending.
pub(super) fn make_up(project: &Path) -> String {
    let project = project.file_name().unwrap_or_default().to_string_lossy();
    let stem: String = (project.chars().filter(|c| is_allowed(*c)))
        .skip_while(|c| !c.is_ascii_alphanumeric())
        .take(LONGEST_STEM)
        .collect();
    let ending: String = (0..4).map(|_| fastrand::digit(36)).collect();
    format!("{}-{ending}", if stem.is_empty() { "run" } else { &stem })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_be_paths_or_options() {
        for name in ["", ".", "..", "a/b", "-x", "a b", "é", &"x".repeat(65)] {
            assert!(check_name(name).is_err(), "{name}");
        }
    }

    #[test]
    fn any_project_yields_a_valid_name() {
        for project in ["/", "/a/.dot files", "/名前", &format!("/{}", "x".repeat(200))] {
            check_name(&make_up(Path::new(project))).unwrap();
        }
    }
}
