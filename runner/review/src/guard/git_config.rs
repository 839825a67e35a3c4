//! Asking the host's git for a repository's settings, from every scope and include.
//!
//! Listing settings runs nothing that they name. But an include may be a pipe or have any size, so
//! the time and the output are bounded.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use vfs::bytes_path::as_path;

use crate::repository::bounded_output;

const LARGEST_OUTPUT: usize = 16 << 20;

/// These would make git list another repository's settings, or one file's.
const REDIRECTING_VARIABLES: &[&str] =
    &["GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_CONFIG"];

pub struct Setting {
    /// The file that sets it, unless a variable does.
    pub origin: Option<PathBuf>,
    /// In lower case, but for a subsection.
    pub key: String,
    pub value: Vec<u8>,
}

/// The settings of the work tree at `top`, or with `file` those of that file and its includes.
/// Git lists what comes before a faulty line, and would itself do nothing in such a repository.
pub fn list(git: &Path, top: &Path, file: Option<&Path>) -> io::Result<Vec<Setting>> {
    let mut command = Command::new(git);
    command.args(["--no-pager", "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor="]);
    if top.join(".git").exists() {
        // Named, it is read even if it is another user's, whose git would obey it.
        command.arg("--git-dir=.git");
    }
    command.args(["config", "--list", "--includes", "--show-origin", "-z"]);
    if let Some(file) = file {
        command.arg("--file").arg(file);
    }
    REDIRECTING_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
    let (_, output) = bounded_output(command.current_dir(top), LARGEST_OUTPUT)?;
    Ok(parse(&output, top))
}

/// The files that git would read for any repository. A listing omits one that is empty or missing.
pub fn global_files(home: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    let folder = variable("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config"));
    let named = ["GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"].map(variable);
    [home.join(".gitconfig"), folder.join("git/config")]
        .into_iter()
        .chain(named.into_iter().flatten())
}

/// Each setting is `ORIGIN NUL KEY NEWLINE VALUE NUL`.
fn parse(output: &[u8], top: &Path) -> Vec<Setting> {
    let fields: Vec<&[u8]> = output.split(|&byte| byte == 0).collect();
    let settings = fields.chunks_exact(2).map(|pair| {
        let mut parts = pair[1].splitn(2, |&byte| byte == b'\n');
        Setting {
            origin: pair[0].strip_prefix(b"file:").map(|path| top.join(as_path(path))),
            key: String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned(),
            value: parts.next().unwrap_or_default().to_vec(),
        }
    });
    settings.collect()
}
