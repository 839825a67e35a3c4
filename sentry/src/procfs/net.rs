//! `/proc/net`: the sandbox's own network.

use nix::Result;
use nix::errno::Errno;
use vfs::{Caller, Node};

use crate::fd::{Folder, Synthetic};

pub struct Net(pub &'static netstack::Network);

impl Folder for Net {
    fn names(&self, _: &Caller) -> Result<Vec<Vec<u8>>> {
        Ok(netstack::TABLES.map(Vec::from).into())
    }

    fn child(&self, caller: &Caller, name: &[u8], path: Vec<u8>) -> Result<Node> {
        let name = netstack::TABLES.into_iter().find(|table| table.as_bytes() == name);
        let (name, network, uid) = (name.ok_or(Errno::ENOENT)?, self.0, caller.credentials.uid);
        let text = move || network.lock()?.table(name, uid).map(Vec::from).ok_or(Errno::ENOENT);
        Ok(Synthetic::text(path, move |_| text()).into_node())
    }
}
