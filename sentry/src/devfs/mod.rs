//! `/dev`: the harmless devices, and the sandbox's own pseudo-terminals. And the files of `/etc`
//! that usrun supplies.

mod terminals;

use nix::Result;
use nix::errno::Errno;
use nix::sys::stat::stat;
use vfs::Vfs;

pub use terminals::{Terminals, is_master};

use crate::fd::{Body, Synthetic};
use crate::host::{open_host_file, open_without_blocking, stat_of};
use crate::task::PendingCall;

/// The guest gets real descriptors of these.
const PLAIN_DEVICES: [&str; 5] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];
const LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// All that the sentry opens in the host's `/dev`.
pub fn host_paths() -> impl Iterator<Item = &'static str> {
    PLAIN_DEVICES.into_iter().chain(["/dev/ptmx", "/dev/pts"])
}

pub fn mount(
    vfs: &Vfs,
    terminals: &'static Terminals,
    net: &'static netstack::Config,
    notice: &'static str,
    files: &'static [(String, String)],
) -> Result<()> {
    let plain = PLAIN_DEVICES.into_iter().filter_map(|path| {
        let open = move |_: &PendingCall, flags| {
            open_without_blocking(flags, |flags| open_host_file(path, flags))
        };
        device(path, Body::File(Box::new(open)))
    });
    let links = LINKS.into_iter().map(|(path, text)| Synthetic::link(path, text));
    let open_master = move |call: &PendingCall, flags| terminals.open_master(call, flags);
    let master = device("/dev/ptmx", Body::File(Box::new(open_master)));
    for synthetic in plain.chain(links).chain(master).chain(terminals.nodes()) {
        vfs.mount(&vfs::Foreign::path(&synthetic), synthetic.into_node())?;
    }

    let hosts = net.hosts_file.as_deref().map(|text| ("/etc/hosts", text));
    let given = net.trust_files.iter().chain(files);
    let given = given.map(|(path, text)| (&**path, &**text));
    let always =
        [("/etc/resolv.conf", netstack::RESOLV_CONF), (crate::protocol::NOTICE_PATH, notice)];
    for (path, text) in hosts.into_iter().chain(given).chain(always) {
        let mut file = Synthetic::text(path, move |_| Ok(text.into()));
        file.stat.size = text.len() as u64;
        match vfs.mount(path.as_bytes(), file.into_node()) {
            // The user hid all of /etc.
            Ok(()) | Err(Errno::ENOENT) => {}
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

/// Mounts each symlink whose path is free, or an empty folder.
pub fn mount_links(vfs: &Vfs, links: &'static [(String, String)]) -> Result<()> {
    let mut free = links.iter().filter(|(path, _)| vfs.is_vacant(path.as_bytes()));
    free.try_for_each(|(path, text)| {
        vfs.mount(path.as_bytes(), Synthetic::link(path.as_str(), text).into_node())
    })
}

/// A node that looks like the host's device at `path`, if the host has one.
fn device(path: &str, body: Body) -> Option<Synthetic> {
    Some(Synthetic::new(path, stat_of(&stat(path).ok()?), body))
}
