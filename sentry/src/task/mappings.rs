//! Reads the host's `/proc/PID/maps`.

/// One line of `maps`.
pub struct Mapping<'a> {
    pub start: u64,
    pub end: u64,
    /// Such as `r--s`.
    pub rights: &'a str,
    pub offset: u64,
    pub device: u64,
    pub inode: u64,
    /// All before the name.
    pub head: &'a [u8],
    pub name: &'a [u8],
}

impl<'a> Mapping<'a> {
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut next = || str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let ((start, end), rights) = (next()?.split_once('-')?, next()?);
        let (offset, (major, minor)) = (hex(next()?)?, next()?.split_once(':')?);
        let device = libc::makedev(hex(major)?.try_into().ok()?, hex(minor)?.try_into().ok()?);
        let inode = next()?.parse().ok()?;
        let rest = fields.next().unwrap_or_default();
        let (head, name) = (&line[..line.len() - rest.len()], rest.trim_ascii_start());
        Some(Self { start: hex(start)?, end: hex(end)?, rights, offset, device, inode, head, name })
    }
}

pub fn mappings(maps: &[u8]) -> impl Iterator<Item = Mapping<'_>> {
    maps.split(|&byte| byte == b'\n').filter_map(Mapping::parse)
}
