//! The files in `/etc` that a guest needs in place of the host's, to know its user and use `sudo`.

use std::path::Path;

use nix::unistd::{Group, User, getegid, geteuid};

/// No privilege is real, so root may run anything without a password or a session.
const SUDOERS: &str = "Defaults !pam_acct_mgmt, !pam_session, !pam_setcred, !fqdn, !use_pty\n\
    ALL ALL=(ALL:ALL) NOPASSWD: ALL\n";

/// Each path with its content.
pub(super) fn files(view: &vfs::View, is_root: bool) -> Vec<(String, String)> {
    if view.image().is_some() {
        return Vec::new();
    } else if is_root {
        let path = "/etc/sudoers";
        let is_hidden = Path::new(path).exists() && !view.was_shown(path.as_ref());
        return Vec::from_iter(is_hidden.then(|| (path.to_owned(), SUDOERS.to_owned())));
    }
    // The directory service that knows the user is out of the guest's reach.
    let user = with_entry("/etc/passwd", geteuid().as_raw(), || {
        let User { name, uid, gid, gecos, dir, shell, .. } = User::from_uid(geteuid()).ok()??;
        let (gecos, home, shell) = (gecos.to_string_lossy(), dir.display(), shell.display());
        Some(format!("{name}:x:{uid}:{gid}:{gecos}:{home}:{shell}\n"))
    });
    let group = with_entry("/etc/group", getegid().as_raw(), || {
        let Group { name, gid, .. } = Group::from_gid(getegid()).ok()??;
        Some(format!("{name}:x:{gid}:\n"))
    });
    user.into_iter().chain(group).collect()
}

/// The file at `path` with `entry` ahead, if it has none for `id`.
fn with_entry(
    path: &str,
    id: u32,
    entry: impl FnOnce() -> Option<String>,
) -> Option<(String, String)> {
    let (text, id) = (std::fs::read_to_string(path).ok()?, id.to_string());
    if text.lines().any(|line| line.split(':').nth(2) == Some(&id)) {
        return None;
    }
    Some((path.to_owned(), entry()? + &text))
}
