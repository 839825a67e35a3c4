//! Looks a user up in the texts of `/etc/passwd` and `/etc/group`, as Docker does.

use serde::{Deserialize, Serialize};

/// Linux's NGROUPS_MAX.
const MAX_GROUPS: usize = 65_536;

/// A user inside an image or a sandbox. It has no meaning on the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

/// The lines of an account file that have an id, each with its fields.
fn rows(text: &str) -> impl Iterator<Item = (u32, Vec<&str>)> {
    text.lines().filter(|line| !line.contains('\0')).filter_map(|line| {
        let fields: Vec<&str> = line.splitn(8, ':').collect();
        Some((parse_id(fields.get(2)?)?, fields))
    })
}

/// To the kernel, the highest number means no id.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

/// The id that `wanted` names or is, with its line if it has one.
fn look_up<'a>(wanted: &str, text: &'a str, file: &str) -> Result<(u32, Vec<&'a str>), String> {
    let number = parse_id(wanted);
    let found = rows(text).find(|(id, fields)| number.map_or(fields[0] == wanted, |n| n == *id));
    let found = found.or(number.map(|id| (id, Vec::new())));
    found.ok_or_else(|| format!("{file} has no '{wanted}'"))
}

impl User {
    /// Finds `USER[:GROUP]`, each a name or a number, as `docker run --user` does. `passwd` and
    /// `group` are the texts of those files. A number needs no account, and then has group 0.
    /// The error says which file lacks which name.
    pub fn find(wanted: &str, passwd: &str, group: &str) -> Result<User, String> {
        let (user, own_group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let (uid, account) = look_up(user, passwd, "/etc/passwd")?;
        let name = account.first().copied();
        let mut groups = match own_group {
            "" => vec![account.get(3).and_then(|gid| parse_id(gid)).unwrap_or(0)],
            named => vec![look_up(named, group, "/etc/group")?.0],
        };
        let gid = groups[0];
        let is_member = |members: &&str| members.split(',').any(|member| Some(member) == name);
        let others = rows(group).filter(|(id, fields)| {
            own_group.is_empty() && *id != gid && fields.get(3).is_some_and(is_member)
        });
        groups.extend(others.map(|(id, _)| id).take(MAX_GROUPS - 1));
        let home = account.get(5).map(ToString::to_string);
        Ok(User { uid, gid, groups, name: name.map(Into::into), home })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_are_found_as_docker_finds_them() {
        let passwd = "broken\nroot:x:0:0::/root:/bin/sh\nada:x:1000:100::/home/ada:/bin/sh\n";
        let group = "users:x:100:ada\nstaff:x:50:bob,ada\nother:x:60:adam\n";
        let find =
            |wanted| User::find(wanted, passwd, group).map(|it| (it.uid, it.groups, it.home));
        let home = || Some("/home/ada".to_owned());
        assert_eq!(find("ada").unwrap(), (1000, vec![100, 50], home()));
        assert_eq!(find("1000:other").unwrap(), (1000, vec![60], home()));
        assert_eq!(find("7").unwrap(), (7, vec![0], None));
        assert_eq!(find("7:8").unwrap(), (7, vec![8], None));
        for unknown in ["", "bob", "ada:none", "4294967295", "-1"] {
            assert!(find(unknown).is_err(), "{unknown}");
        }
    }
}
