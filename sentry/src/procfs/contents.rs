//! The files of a process that would name the host's paths, users or the stub.

use nix::Result;
use vfs::Caller;
use zerocopy::IntoBytes;

use super::task_folder::TaskFolder;
use crate::abi::Address;
use crate::fd::limit;
use crate::task::{Identity, Ids, Mapping, Task};

/// Where Linux starts the name in a line of `maps`.
const NAME_COLUMN: usize = 73;
const MAX_ENVIRONMENT: usize = 1 << 20;
const MAX_AUXILIARY_ENTRIES: usize = 64;

pub fn identity_map(_: &TaskFolder, _: &Caller) -> Result<Vec<u8>> {
    Ok(b"         0          0 4294967295\n".into())
}

pub fn status(folder: &TaskFolder) -> Result<Vec<u8>> {
    let real = folder.read("status")?;
    let Ok(task) = folder.task() else { return Ok(real) };
    let (identity, umask) = (task.identity(), task.fs().umask);
    let mut text = Vec::new();
    for line in real.split_inclusive(|&byte| byte == b'\n') {
        let name = line.split(|&byte| byte == b':').next().unwrap_or_default();
        let no_parent = (name == b"PPid" && folder.is_init()).then(|| "0".into());
        match no_parent.or_else(|| status_field(name, &identity, umask)) {
            Some(value) => text.extend([name, b":\t", value.as_bytes(), b"\n"].concat()),
            None => text.extend(line),
        }
    }
    Ok(text)
}

/// The kernel's lines, with the limit on descriptors that the guest has set.
pub fn limits(folder: &TaskFolder) -> Result<Vec<u8>> {
    const NAME: &str = "Max open files";
    let real = folder.read("limits")?;
    let Ok([soft, hard]) = folder.task().and_then(|task| limit::exchange(task, None)) else {
        return Ok(real);
    };
    let own = format!("{NAME:25} {soft:<20} {hard:<20} {:10}\n", "files");
    let lines = real.split_inclusive(|&byte| byte == b'\n');
    let lines =
        lines.map(|line| if line.starts_with(NAME.as_bytes()) { own.as_bytes() } else { line });
    Ok(lines.flatten().copied().collect())
}

/// Init's parent is the sentry, which the guest cannot see.
pub fn stat_without_parent(folder: &TaskFolder) -> Result<Vec<u8>> {
    let real = folder.read("stat")?;
    let (head, rest) = real.split_at(real.iter().rposition(|&byte| byte == b')').unwrap_or(0));
    let fields = rest.split(|&byte| byte == b' ').enumerate();
    let fields: Vec<_> =
        fields.map(|(index, field)| if index == 2 { b"0" } else { field }).collect();
    Ok([head, &fields.join(&b' ')].concat())
}

fn status_field(name: &[u8], identity: &Identity, umask: u32) -> Option<String> {
    let ids =
        |ids: Ids| format!("{}\t{}\t{}\t{}", ids.real, ids.effective, ids.saved, ids.filesystem);
    let capabilities = identity.capabilities;
    Some(match name {
        b"Umask" => format!("{umask:04o}"),
        // Runtimes take a tracer for a debugger.
        b"TracerPid" => "0".into(),
        b"Uid" => ids(identity.user),
        b"Gid" => ids(identity.group),
        b"Groups" => identity.files.groups.iter().map(|gid| gid.to_string() + " ").collect(),
        b"CapInh" => format!("{:016x}", capabilities.inheritable),
        b"CapPrm" => format!("{:016x}", capabilities.permitted),
        b"CapEff" => format!("{:016x}", capabilities.effective),
        b"CapBnd" => format!("{:016x}", capabilities.bounding),
        _ => return None,
    })
}

/// `maps` or `smaps`, with the guest's path for each mapped file.
pub fn maps(folder: &TaskFolder, file: &str) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    for line in folder.read(file)?.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
        match Mapping::parse(line).filter(|mapping| mapping.name.starts_with(b"/")) {
            Some(Mapping { head, name, .. }) if name == folder.sources.stub_mapping => {
                let place =
                    head.split(|&byte| byte == b' ').take(2).collect::<Vec<_>>().join(&b' ');
                text.extend([&place[..], b" 00000000 00:00 0 "].concat());
            }
            Some(Mapping { head, name, .. }) => {
                let path = folder.sources.vfs.guest_path_of_host_file(name).unwrap_or(name.into());
                let padding = NAME_COLUMN.saturating_sub(head.len());
                text.extend(head.iter().chain(std::iter::repeat_n(&b' ', padding)));
                text.extend(
                    path.split(|&byte| byte == b'\n').collect::<Vec<_>>().join(&b"\\012"[..]),
                );
            }
            None => text.extend(line),
        }
        text.push(b'\n');
    }
    Ok(text)
}

/// The kernel's copy describes the stub. The one on the stack is what the stub corrected.
pub fn auxv(folder: &TaskFolder) -> Result<Vec<u8>> {
    let task = folder.task()?;
    let stack = Address(task.process.image().stack);
    let arg_count = crate::abi::numbers::to_usize(task.memory().read(stack.cast())?);
    let env = stack.offset(arg_count.wrapping_add(2).wrapping_mul(8));
    // unsetenv leaves more than one null behind the environment.
    let after_env = words(task, env).take(MAX_ENVIRONMENT).skip_while(|&word| word != 0);
    let mut words = after_env.skip_while(|&word| word == 0);
    let entries =
        std::iter::from_fn(|| Some([words.next().filter(|&key| key != 0)?, words.next()?]));
    let entries: Vec<_> = entries.take(MAX_AUXILIARY_ENTRIES).chain([[0, 0]]).collect();
    Ok(entries.as_bytes().into())
}

fn words(task: &Task, from: Address) -> impl Iterator<Item = u64> {
    (0..).map_while(move |index| task.memory().read(from.offset(8 * index).cast()).ok())
}
