//! A record of a tree of host files, to compare with a later one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq, Eq)]
struct Entry {
    /// With the type bits, in octal.
    mode: String,
    /// A symlink's target, or a file's size and hash.
    content: String,
    owner: (u32, u32),
    /// Modification and change time. The latter moves with xattrs and links too.
    times: [i64; 4],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot(BTreeMap<PathBuf, Entry>);

impl Snapshot {
    /// Records `trees`, with paths relative to `base`.
    pub fn of(base: &Path, trees: &[&Path]) -> Snapshot {
        let mut entries = BTreeMap::new();
        let mut pending: Vec<PathBuf> = trees.iter().map(|tree| tree.to_path_buf()).collect();
        while let Some(path) = pending.pop() {
            let found = path.symlink_metadata().unwrap();
            let mut content = String::new();
            if found.is_dir() {
                pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
            } else if found.is_symlink() {
                content = format!("{:?}", path.read_link().unwrap());
            } else if found.is_file() {
                let mut hasher = DefaultHasher::new();
                fs::read(&path).unwrap().hash(&mut hasher);
                content = format!("{} bytes, {:x}", found.len(), hasher.finish());
            }
            let entry = Entry {
                mode: format!("{:o}", found.mode()),
                content,
                owner: (found.uid(), found.gid()),
                times: [found.mtime(), found.mtime_nsec(), found.ctime(), found.ctime_nsec()],
            };
            entries.insert(path.strip_prefix(base).unwrap().to_owned(), entry);
        }
        Snapshot(entries)
    }

    /// For comparing trees that were written at different moments.
    pub fn without_times(mut self) -> Snapshot {
        self.0.values_mut().for_each(|entry| entry.times = [0; 4]);
        self
    }

    /// Forgets the content of the files whose path holds one of `parts`.
    pub fn without_content_of(mut self, parts: &[&str]) -> Snapshot {
        for (path, entry) in &mut self.0 {
            if parts.iter().any(|part| path.to_string_lossy().contains(part)) {
                entry.content.clear();
            }
        }
        self
    }

    /// Forgets all that lies in a folder of this name.
    pub fn without_inside(mut self, name: &str) -> Snapshot {
        self.0.retain(|path, _| !path.parent().unwrap().iter().any(|part| part == name));
        self
    }

    #[track_caller]
    pub fn assert_equals(&self, expected: &Snapshot) {
        let paths: BTreeSet<&PathBuf> = self.0.keys().chain(expected.0.keys()).collect();
        let differences: Vec<String> = (paths.into_iter())
            .map(|path| (path, self.0.get(path), expected.0.get(path)))
            .filter(|(_, found, expected)| found != expected)
            .map(|(path, found, expected)| format!("{path:?}\n  is {found:?}\n  not {expected:?}"))
            .take(20)
            .collect();
        assert!(differences.is_empty(), "the trees differ:\n{}", differences.join("\n"));
    }
}
