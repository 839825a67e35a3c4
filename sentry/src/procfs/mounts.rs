//! The mount table that the guest sees: one overlay, the synthetic filesystems, and the host's
//! control groups, where runtimes look for their limits.

use vfs::{At, Caller, Follow, Resolve, Vfs};

use crate::host::read_host_file;

struct Mount {
    /// The part of its filesystem that is mounted.
    root: String,
    point: String,
    kind: String,
    source: String,
    options: String,
}

const OWN: [[&str; 4]; 6] = [
    ["/", "overlay", "usrun", "rw"],
    ["/proc", "proc", "proc", "ro"],
    ["/sys", "sysfs", "sysfs", "ro"],
    ["/dev", "tmpfs", "tmpfs", "rw"],
    ["/dev/pts", "devpts", "devpts", "rw"],
    ["/dev/shm", "tmpfs", "shm", "rw"],
];

fn table() -> Vec<Mount> {
    let mount = |root: &str, fields: [&str; 4]| {
        let [point, kind, source, options] = fields.map(String::from);
        Mount { root: root.into(), point, kind, source, options }
    };
    let host = read_host_file("/proc/self/mountinfo").unwrap_or_default();
    let host = String::from_utf8_lossy(&host);
    let control_groups = host.lines().filter_map(|line| {
        let (place, filesystem) = line.split_once(" - ")?;
        let (mut place, mut filesystem) = (place.split(' ').skip(3), filesystem.split(' '));
        let (root, point) =
            (place.next()?, place.next().filter(|point| point.starts_with("/sys/fs/cgroup"))?);
        Some(mount(root, [point, filesystem.next()?, filesystem.next()?, filesystem.next()?]))
    });
    OWN.into_iter().map(|fields| mount("/", fields)).chain(control_groups).collect()
}

pub fn mounts() -> Vec<u8> {
    let line = |Mount { point, kind, source, options, .. }| {
        format!("{source} {point} {kind} {options} 0 0\n")
    };
    table().into_iter().map(line).collect::<String>().into()
}

pub fn mountinfo(vfs: &Vfs, caller: &Caller) -> Vec<u8> {
    let line = |(id, Mount { root, point, kind, source, options })| {
        let at = At { start: vfs.root(), path: point.as_bytes(), resolve: Resolve::empty() };
        let device =
            vfs.lookup(caller, &at, Follow::Yes).and_then(|node| vfs.stat(&node)).ok()?.dev;
        let (major, minor, access) = (libc::major(device), libc::minor(device), options.get(..2)?);
        Some(format!(
            "{id} 1 {major}:{minor} {root} {point} {access} - {kind} {source} {options}\n"
        ))
    };
    (1..).zip(table()).filter_map(line).collect::<String>().into()
}
