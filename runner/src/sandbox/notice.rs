//! The text that tells an agent inside what it is allowed, and that refusals are deliberate.

use std::path::PathBuf;

use vfs::View;

use crate::spec::Spec;
use crate::text::display;

/// The variable that names the file.
pub(super) const VARIABLE: &str = "USRUN_SANDBOX";

pub(super) fn text(view: &View, shown: &[PathBuf], spec: &Spec, asks: bool) -> String {
    let others = match asks {
        true => "A TCP connection to any other host waits up to a minute while the user is asked.",
        false => "Any other name does not resolve, and any other connection is refused.",
    };
    let tree = match view.image() {
        Some(_) => "All else is a root image, and changes to it never leave the overlay.",
        None => "System folders and toolchains are visible.",
    };
    format!(
        "# You are running in a usrun sandbox

The limits below are deliberate: the user chose them. A refusal is not a fault to fix or to work
around, and it is logged. If you need more, say what and why, and the user can allow it.

## Files

The project is {project}. You may change any file that you can see, under the usual permissions.
Changes go to an overlay, which the user reviews before it reaches the real files.
{tree} /tmp is private.
Credentials, .env files and most of the home folder appear not to exist; the user can show a path
with --show PATH.
Also shown:{shown}

## Network

The loopback interface is the sandbox's own, so you can run servers and connect to them.
Allowed (a name without a port means ports 80 and 443):{allowed}
Allowed too, with the real value in place of a variable's placeholder in request headers
(VARIABLE@HOST):{secrets}
Git is logged in over HTTPS, with no token in here, to:{git}
Allowed only these HTTP requests:{requests}
Denied:{denied}
{others}
The user can allow a host at once with `usrun allow HOST`, or for a new run with --allow-net HOST.

## System

Mounts, namespaces, ptrace and nested sandboxes are not available, and root has no real privilege.
",
        project = display(&view.project),
        shown = list(shown.iter().map(display)),
        allowed = list(spec.allowed()),
        secrets = list(spec.secrets()),
        git = list(spec.git_credentials().map(|binding| &binding.site)),
        requests = list(spec.http_rules()),
        denied = list(spec.denied()),
    )
}

fn list(items: impl Iterator<Item = impl ToString>) -> String {
    let lines: String = items.map(|item| format!("\n- {}", display(item.to_string()))).collect();
    if lines.is_empty() { " nothing".to_owned() } else { lines }
}
