//! POSIX access control lists, in the form that their extended attributes have.

use nix::errno::Errno;

use crate::{Credentials, Result, Stat};

/// The attribute with a file's own list.
pub const ACCESS: &[u8] = b"system.posix_acl_access";
/// The attribute with the list that a folder gives its new files.
pub const DEFAULT: &[u8] = b"system.posix_acl_default";

const VERSION: u32 = 2;
const NO_ID: u32 = u32::MAX;

const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;

#[derive(Clone, Copy)]
struct Entry {
    tag: u16,
    rights: u16,
    id: u32,
}

/// A valid list: its entries are in the order of their tags, and none that is needed is missing.
#[derive(Clone)]
pub struct Acl(Vec<Entry>);

impl Acl {
    /// `None` for a list without entries, which stands for no list.
    pub fn decode(bytes: &[u8]) -> Result<Option<Acl>> {
        let Some((version, rest)) = bytes.split_first_chunk() else {
            return if bytes.is_empty() { Ok(None) } else { Err(Errno::EINVAL) };
        };
        if u32::from_le_bytes(*version) != VERSION {
            return Err(Errno::EOPNOTSUPP);
        }
        let (entries, []) = rest.as_chunks() else { return Err(Errno::EINVAL) };
        let entry = |&[a, b, c, d, id @ ..]: &[u8; 8]| {
            let tag = u16::from_le_bytes([a, b]);
            let id = if matches!(tag, USER | GROUP) { u32::from_le_bytes(id) } else { NO_ID };
            Entry { tag, rights: u16::from_le_bytes([c, d]), id }
        };
        match Acl(entries.iter().map(entry).collect()) {
            acl if acl.0.is_empty() => Ok(None),
            acl if acl.is_valid() => Ok(Some(acl)),
            _ => Err(Errno::EINVAL),
        }
    }

    /// As `posix_acl_valid`.
    fn is_valid(&self) -> bool {
        let count = |tag| self.0.iter().filter(|entry| entry.tag == tag).count();
        let is_sound = |entry: &Entry| match entry.tag {
            _ if entry.rights > 7 => false,
            USER | GROUP => entry.id != NO_ID,
            tag => matches!(tag, OWNER | OWNING_GROUP | MASK | OTHERS),
        };
        self.0.iter().all(is_sound)
            && self.0.is_sorted_by_key(|entry| entry.tag)
            && [OWNER, OWNING_GROUP, OTHERS].map(count) == [1; 3]
            && (usize::from(count(USER) + count(GROUP) > 0)..=1).contains(&count(MASK))
    }

    /// As the attribute has it.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = VERSION.to_le_bytes().to_vec();
        for Entry { tag, rights, id } in &self.0 {
            bytes.extend(
                [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat(),
            );
        }
        bytes
    }

    /// Whether it says more than a mode can.
    pub fn is_extended(&self) -> bool {
        self.0.iter().any(|entry| entry.tag == MASK)
    }

    /// Where in a mode the rights of an entry with this tag are, if anywhere.
    fn shift_of(&self, tag: u16) -> Option<u32> {
        match tag {
            OWNER => Some(6),
            MASK => Some(3),
            OWNING_GROUP if !self.is_extended() => Some(3),
            OTHERS => Some(0),
            _ => None,
        }
    }

    /// The permission bits that stand for it.
    pub fn mode(&self) -> u32 {
        let bits = |entry: &Entry| Some(u32::from(entry.rights) << self.shift_of(entry.tag)?);
        self.0.iter().filter_map(bits).sum()
    }

    /// The list after a `chmod`.
    pub fn with_mode(&self, mode: u32) -> Acl {
        let changed = |entry: &Entry| {
            let bits = self.shift_of(entry.tag).map(|shift| (mode >> shift & 7).to_le_bytes()[0]);
            Entry { rights: bits.map_or(entry.rights, u16::from), ..*entry }
        };
        Acl(self.0.iter().map(changed).collect())
    }

    /// The list with no right for a named user or group that `bound` does not give them.
    pub fn within(&self, bound: Option<&Acl>) -> Acl {
        let bounds = || bound.into_iter().flat_map(|bound| &bound.0);
        let bounded = |entry: &Entry| {
            let same = bounds().find(|it| (it.tag, it.id) == (entry.tag, entry.id));
            match entry.tag {
                // An entry may be there to refuse what others are given, so it stays.
                USER | GROUP => {
                    Entry { rights: entry.rights & same.map_or(0, |it| it.rights), ..*entry }
                }
                _ => *entry,
            }
        };
        Acl(self.0.iter().map(bounded).collect())
    }

    /// As `posix_acl_permission`, for a caller who is not the owner. The mode has the mask.
    pub fn allows(&self, who: &Credentials, stat: &Stat, wanted: u32) -> bool {
        let grants = |rights: u32| wanted & !rights == 0;
        let is_user = |entry: &&Entry| entry.tag == USER && entry.id == who.uid;
        let is_group = |entry: &&Entry| match entry.tag {
            OWNING_GROUP => who.in_group(stat.gid),
            tag => tag == GROUP && who.in_group(entry.id),
        };
        let matching: Vec<_> = match self.0.iter().find(is_user) {
            Some(user) => vec![user],
            None => self.0.iter().filter(is_group).collect(),
        };
        // Linux does not look at a list whose mask is empty.
        if matching.is_empty() || stat.mode & 0o070 == 0 && !who.in_group(stat.gid) {
            return grants(stat.mode);
        }
        matching.iter().any(|entry| grants(u32::from(entry.rights) & stat.mode >> 3))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(entries: &[(u16, u16, u32)]) -> Result<Option<Acl>> {
        let entries = entries.iter().map(|&(tag, rights, id)| Entry { tag, rights, id });
        Acl::decode(&Acl(entries.collect()).encode())
    }

    #[test]
    fn a_list_needs_its_three_entries_in_order_and_a_mask_for_any_other() {
        let [owner, group, mask, others] =
            [OWNER, OWNING_GROUP, MASK, OTHERS].map(|tag| (tag, 4, 0));
        let user = (USER, 6, 7);
        assert_eq!(decode(&[owner, user, group, mask, others]).unwrap().unwrap().mode(), 0o444);
        for entries in [
            &[owner, group][..],
            &[group, owner, others],
            &[owner, user, group, others],
            &[owner, group, mask, mask, others],
            &[owner, group, (OTHERS, 8, 0)],
        ] {
            assert_eq!(decode(entries).err(), Some(Errno::EINVAL), "{entries:?}");
        }
    }

    #[test]
    fn the_first_class_that_matches_decides_and_the_mask_bounds_it() {
        let entries = [
            (OWNER, 7, 0),
            (USER, 0, 5),
            (OWNING_GROUP, 1, 0),
            (GROUP, 6, 9),
            (MASK, 5, 0),
            (OTHERS, 2, 0),
        ];
        let acl = decode(&entries).unwrap().unwrap();
        let stat = Stat { mode: acl.mode(), gid: 1, ..Stat::default() };
        let rights = |uid, gid| {
            let who = Credentials { uid, gid, groups: [].into() };
            [4, 2, 1].map(|wanted| acl.allows(&who, &stat, wanted))
        };
        assert_eq!(rights(5, 9), [false; 3]);
        assert_eq!(rights(6, 9), [true, false, false]);
        assert_eq!(rights(6, 1), [false, false, true]);
        assert_eq!(rights(6, 2), [false, true, false]);
    }
}
