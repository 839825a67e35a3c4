//! `/proc/net`: the sandbox's own network.

use nix::Result;
use nix::errno::Errno;
use vfs::{Caller, Node};

use crate::files::{Folder, Special};
use crate::sandbox::Sandbox;

type Content = fn(&Sandbox) -> String;

const FILES: &[(&str, Content)] =
    &[("if_inet6", |_| "00000000000000000000000000000001 01 80 10 80       lo\n".into())];

pub struct Net(pub &'static Sandbox);

impl Folder for Net {
    fn names(&self, _: &Caller) -> Result<Vec<Vec<u8>>> {
        Ok(FILES.iter().map(|(name, _)| Vec::from(*name)).collect())
    }

    fn child(&self, _: &Caller, name: &[u8], path: Vec<u8>) -> Result<Node> {
        let (_, content) =
            FILES.iter().find(|file| file.0.as_bytes() == name).ok_or(Errno::ENOENT)?;
        let sandbox = self.0;
        Ok(Special::text(path, move |_| Ok(content(sandbox).into())).into_node())
    }
}
