//! The files of a process that would name the host's paths, users or the stub.

use nix::Result;
use vfs::Caller;
use zerocopy::IntoBytes;

use super::process::Subject;
use crate::call::Address;
use crate::exec::Stub;
use crate::tasks::{Identity, Ids, Task};

/// Where Linux starts the name in a line of `maps`.
const NAME_COLUMN: usize = 73;
const MAX_ENVIRONMENT: usize = 1 << 20;
const MAX_AUXILIARY_ENTRIES: usize = 64;

pub fn identity_map(_: &Subject, _: &Caller) -> Result<Vec<u8>> {
    Ok(b"         0          0 4294967295\n".into())
}

pub fn status(subject: &Subject) -> Result<Vec<u8>> {
    let real = subject.read("status")?;
    let Ok(task) = subject.task() else { return Ok(real) };
    let (identity, umask) = (task.identity(), task.fs().umask);
    let mut text = Vec::new();
    for line in real.split_inclusive(|&byte| byte == b'\n') {
        let name = line.split(|&byte| byte == b':').next().unwrap_or_default();
        match status_field(name, &identity, umask) {
            Some(value) => text.extend([name, b":\t", value.as_bytes(), b"\n"].concat()),
            None => text.extend(line),
        }
    }
    Ok(text)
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

/// One line of `maps`.
pub struct Mapping<'a> {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    pub inode: u64,
    /// All before the name.
    head: &'a [u8],
    pub name: &'a [u8],
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut next = || str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let ((start, end), _rights) = (next()?.split_once('-')?, next()?);
        let (offset, _device, inode) = (hex(next()?)?, next()?, next()?.parse().ok()?);
        let rest = fields.next().unwrap_or_default();
        let (head, name) = (&line[..line.len() - rest.len()], rest.trim_ascii_start());
        Some(Self { start: hex(start)?, end: hex(end)?, offset, inode, head, name })
    }
}

pub fn mappings(maps: &[u8]) -> impl Iterator<Item = Mapping<'_>> {
    maps.split(|&byte| byte == b'\n').filter_map(Mapping::parse)
}

/// `maps` or `smaps`, with the guest's path for each mapped file.
pub fn maps(subject: &Subject, file: &str) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    for line in subject.read(file)?.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
        match Mapping::parse(line).filter(|mapping| mapping.name.starts_with(b"/")) {
            Some(Mapping { head, name: Stub::MAPPED_AS, .. }) => {
                let place =
                    head.split(|&byte| byte == b' ').take(2).collect::<Vec<_>>().join(&b' ');
                text.extend([&place[..], b" 00000000 00:00 0 "].concat());
            }
            Some(Mapping { head, name, .. }) => {
                let path = subject.sandbox.vfs.guest_path_of_host_file(name).unwrap_or(name.into());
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
pub fn auxv(subject: &Subject) -> Result<Vec<u8>> {
    let task = subject.task()?;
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
