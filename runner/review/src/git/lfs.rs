//! Git LFS objects, which cross if their names are their hashes.

use std::io::Read;

use ring::digest::{Context as Digest, SHA256};
use vfs::bytes_path::{as_bytes, as_path, below, join, names};

use super::crossing::Crossing;
use super::install::{Content, Edit};
use super::{Outcome, RemarkKind, count, quote};
use crate::guest_file::Data;

/// Hashing an object reads its holes, so one with more of them is refused.
const MOST_HOLES: u64 = 256 << 20;

impl<'a> Crossing<'a> {
    /// The guest's new objects by their paths in the git folder, each with its data if that is sound.
    fn lfs_objects(&self) -> Outcome<Vec<(&'a [u8], Option<&'a Data>)>> {
        let mut objects = Vec::new();
        for difference in
            self.found.members.iter().map(|&(index, _)| &self.context.differences[index])
        {
            if let Some(path) = below(&difference.path, &self.found.git_dir)
                && let Some(name) = below(path, b"lfs/objects").filter(|it| names(it).count() == 3)
                && let Some(data) = difference.new.as_ref().and_then(|file| file.data.as_ref())
                && difference.old.is_none()
            {
                let expected =
                    self.hash(data)?.map(|hash| format!("{}/{}/{hash}", &hash[..2], &hash[2..4]));
                objects.push((path, expected.filter(|it| it.as_bytes() == name).map(|_| data)));
            }
        }
        Ok(objects)
    }

    pub fn add_lfs_objects(&mut self) -> Outcome<()> {
        let mut damaged = 0;
        for (path, data) in self.lfs_objects()? {
            let content = data.map(|data| Content::File(self.context.overlay.path_of(data), 0o644));
            match content {
                None => damaged += 1,
                content => {
                    self.plan.edits.push(Edit { path: join(&self.found.git_dir, path), content })
                }
            }
        }
        if damaged > 0 {
            let objects = count(damaged, "LFS object");
            self.remark(RemarkKind::Left, format!("{objects} with a wrong hash stayed behind"));
        }
        Ok(())
    }

    /// Alternates through which a checkout finds them too: git-lfs looks beside each.
    pub fn alternates_with_lfs(&self) -> Outcome<String> {
        let folder = self.scratch.folder()?;
        std::fs::create_dir(folder.join("objects"))?;
        for (path, data) in self.lfs_objects()? {
            data.map_or(Ok(()), |data| {
                self.context.overlay.link_data(data, &folder.join(as_path(path)))
            })?;
        }
        let stores =
            [&self.repository.git_dir, &folder].map(|at| quote(as_bytes(&at.join("objects"))));
        Ok(stores.join(":"))
    }

    fn hash(&self, data: &Data) -> Outcome<Option<String>> {
        let (mut file, stat) = self.context.overlay.open_with_stat(data)?;
        if crate::hole_bytes(&file, stat.size) > MOST_HOLES {
            return Ok(None);
        }
        std::io::Seek::rewind(&mut file)?;
        let (mut digest, mut buffer) = (Digest::new(&SHA256), vec![0; 1 << 16]);
        while let length @ 1.. = file.read(&mut buffer)? {
            digest.update(&buffer[..length]);
        }
        Ok(Some(digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()))
    }
}
