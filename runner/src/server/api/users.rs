//! Finds the user that a request names, in the sandbox's own account files.

use std::sync::Arc;

use usrun::text::display;
use usrun::{Command, User};

use super::files::read_text;
use crate::server::problem::{Outcome, Problem};
use crate::server::tenant::{Slot, Tenant};

const MAX_ACCOUNT_FILE: usize = 4 << 20;
/// For an image without accounts.
const ROOT: &str = "\nroot:x:0:0";

/// Makes `command` run as the user, if one is named, with the variables of a login.
pub(super) async fn as_user(
    tenant: &Arc<Tenant>,
    slot: &Arc<Slot>,
    command: Command,
    wanted: Option<&str>,
) -> Outcome<Command> {
    let Some(wanted) = wanted else { return Ok(command) };
    if tenant.config.policy.root() != Some(&true) {
        return Err(Problem::forbidden("the operator's policy has no root, so give no `user`"));
    }
    let passwd = read_text(tenant, slot, "/etc/passwd", MAX_ACCOUNT_FILE).await? + ROOT;
    let group = read_text(tenant, slot, "/etc/group", MAX_ACCOUNT_FILE).await? + ROOT;
    let user = User::find(wanted, &passwd, &group).map_err(|problem| {
        Problem::invalid(format!("the sandbox's {}; add it, or give a number", display(problem)))
    })?;
    // Root keeps the sandbox's home folder, since its own may not exist.
    let home = user.home.as_ref().filter(|_| user.uid != 0);
    let name = user.name.as_ref();
    let variables = [("HOME", home), ("USER", name), ("LOGNAME", name)];
    let set = variables.into_iter().filter_map(|(name, value)| Some((name, value?)));
    Ok(set.fold(command.user(&user), |all, (name, value)| all.env(name, value)))
}
