//! A server for one client on the same machine, as the SDKs start it.
//!
//! The client writes its [`Grants`] as a line of JSON to standard input. The answer is a line too:
//! `unix:PATH`, or why the server did not start. When the input closes, however the client ends,
//! the server does and removes its files.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write, stdin, stdout};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use serde::Deserialize;
use tokio::sync::oneshot;
use usrun::{Context, Result};

use super::front::{Address, LISTENING, Server};
use super::tenant_config::Limits;
use crate::threads;

/// Under root, the uid is one that nobody has and that exists in a rootless container.
const CONFIG: &str = "version = 1
state = 'state'
drain = '1s'
first_uid = 65533
[tenants.local]
policy = 'policy.toml'
registries = ['*']
idle = '365d'
max_sandboxes = 4096
max_running = 4096
max_commands = 4096
max_requests = 4096
max_storage = '1000T'
";

/// What the client, who is also the operator, allows itself.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Grants {
    token: String,
    allow_net: Vec<String>,
    limits: Limits,
}

impl Grants {
    fn write_to(self, folder: &Path) -> Result<()> {
        let Limits { memory, pids, cpus, disk } = self.limits;
        let list = |texts| serde_json::Value::from(texts).to_string();
        let mut policy = format!("network.allow = {}\n", list(self.allow_net));
        let limits = [
            memory.map(|bytes| format!("limits.memory = {bytes}\n")),
            pids.map(|count| format!("limits.pids = {count}\n")),
            cpus.map(|count| format!("limits.cpus = {count}\n")),
            disk.map(|bytes| format!("limits.disk = {bytes}\n")),
        ];
        policy.extend(limits.into_iter().flatten());
        let digest = ring::digest::digest(&ring::digest::SHA256, self.token.as_bytes());
        let digest: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let config = format!("{CONFIG}token_sha256 = ['{digest}']\n");
        [("policy.toml", policy), ("server.toml", config)]
            .into_iter()
            .try_for_each(|(name, text)| fs::write(folder.join(name), text).at("write in", folder))
    }
}

fn answer(line: &str) {
    _ = writeln!(stdout(), "{}", line.replace('\n', " "));
}

pub(crate) fn serve_privately() -> Result<()> {
    let folder = std::env::temp_dir().join(format!("usrun-{:012x}", fastrand::u64(..1 << 48)));
    let made = DirBuilder::new().mode(0o700).create(&folder).at("create", &folder);
    let served = made.and_then(|()| {
        let served = serve_in(&folder);
        served.and(usrun::host::remove_tree(&folder))
    });
    served.inspect_err(|error| answer(&error.to_string()))
}

fn serve_in(folder: &Path) -> Result<()> {
    const ACTION: &str = "read the client's settings";
    // Under root, the tenant's uid must pass through.
    fs::set_permissions(folder, Permissions::from_mode(0o711)).at("open up", folder)?;
    let mut line = String::new();
    stdin().read_line(&mut line).to(ACTION)?;
    serde_json::from_str::<Grants>(&line).to(ACTION)?.write_to(folder)?;
    let (present, has_left) = oneshot::channel::<()>();
    let watch = move || {
        _ = io::copy(&mut stdin(), &mut io::sink());
        drop(present);
    };
    threads::spawn("watch client", watch).to("start a thread")?;
    let tell = |line: &str| line.strip_prefix(LISTENING).into_iter().for_each(answer);
    let server = Server::configure(&folder.join("server.toml"), None)?;
    server.run(&Address::Unix(folder.join("socket")), tell, has_left)
}
