//! The byte ranges that one owner has locked in one file.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Shared,
    Exclusive,
}

/// From `first` to `last`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub first: i64,
    pub last: i64,
}

impl Range {
    pub const WHOLE: Self = Self { first: 0, last: i64::MAX };

    fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    fn touches(self, other: Self) -> bool {
        self.first <= other.last.saturating_add(1) && other.first <= self.last.saturating_add(1)
    }
}

/// Sorted, without overlaps, and with neighbours of the same access merged.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(Vec<(Range, Access)>);

impl Ranges {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The first range that keeps another owner from this lock.
    pub fn conflict(&self, range: Range, access: Access) -> Option<(Range, Access)> {
        let excludes = |held| access == Access::Exclusive || held == Access::Exclusive;
        self.0.iter().copied().find(|&(held, how)| held.overlaps(range) && excludes(how))
    }

    /// Locks the range, or unlocks it for `None`, in place of whatever was held there.
    pub fn set(&mut self, mut range: Range, access: Option<Access>) {
        let cut = range;
        let mut kept = Vec::new();
        for &(held, how) in &self.0 {
            if Some(how) == access && held.touches(cut) {
                range =
                    Range { first: range.first.min(held.first), last: range.last.max(held.last) };
                continue;
            }
            if held.first < cut.first {
                kept.push((Range { last: held.last.min(cut.first - 1), ..held }, how));
            }
            if held.last > cut.last {
                kept.push((Range { first: held.first.max(cut.last + 1), ..held }, how));
            }
        }
        kept.extend(access.map(|access| (range, access)));
        kept.sort_unstable_by_key(|(range, _)| range.first);
        self.0 = kept;
    }
}

#[cfg(test)]
mod tests {
    use super::Access::*;
    use super::*;

    fn range(first: i64, last: i64) -> Range {
        Range { first, last }
    }

    #[test]
    fn ranges_split_and_merge_as_linux_has_them() {
        let mut held = Ranges::default();
        held.set(Range::WHOLE, Some(Shared));
        held.set(range(10, 19), Some(Exclusive));
        held.set(range(15, 29), None);
        let split =
            [(range(0, 9), Shared), (range(10, 14), Exclusive), (range(30, i64::MAX), Shared)];
        assert_eq!(held.0, split);
        assert_eq!(held.conflict(range(0, 40), Shared), Some(split[1]));
        assert_eq!(held.conflict(range(15, 29), Exclusive), None);
        held.set(range(10, 29), Some(Shared));
        assert_eq!(held.0, [(Range::WHOLE, Shared)]);
    }
}
