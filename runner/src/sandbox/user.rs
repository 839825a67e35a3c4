//! Whom a command runs as, by the sandbox's own `/etc/passwd` and `/etc/group`.

use crate::error::{Error, Result};
use crate::text::display;

/// A user inside a sandbox. It has no meaning on the host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct User {
    /// Its number.
    pub uid: u32,
    /// Its primary group.
    pub gid: u32,
    /// All its groups.
    pub groups: Vec<u32>,
    /// Its name, if it has an account.
    pub name: Option<String>,
    /// Its home folder, if it has an account.
    pub home: Option<String>,
}

impl User {
    /// Finds `USER[:GROUP]`, each a name or a number, as `docker run --user` does. `passwd` and
    /// `group` are the texts of those files. A number needs no account, and then has group 0.
    pub fn find(wanted: &str, passwd: &str, group: &str) -> Result<User> {
        let unknown = |problem| {
            Error::BadOption(format!(
                "the sandbox's {}; add it, or give a number",
                display(problem)
            ))
        };
        let image::User { uid, gid, groups, name, home, .. } =
            image::User::find(wanted, passwd, group).map_err(unknown)?;
        Ok(User { uid, gid, groups, name, home })
    }
}
