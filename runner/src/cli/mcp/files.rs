//! The tools that read and change a file, as commands in the sandbox see it.

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Mutex;
use usrun::Sandbox;
use usrun::text::count;

use super::answer::{Answer, Failure, MAX_TEXT};

/// The largest file that is read or edited.
const MAX_FILE: usize = 16 << 20;

/// A client may send several edits of one file at once, and none may undo another.
static WRITING: Mutex<()> = Mutex::const_new(());

/// Read a text file in the sandbox. Of a long one, a first part is returned, with a note on how to
/// go on.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ReadFile {
    /// The file. A relative path starts where commands do.
    path: String,
    /// The first line to return, counted from 1.
    offset: Option<usize>,
    /// The most lines to return.
    limit: Option<usize>,
}

/// Create or replace a text file in the sandbox, with any missing folders above it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct WriteFile {
    /// The file. A relative path starts where commands do.
    path: String,
    /// Its whole content.
    content: String,
}

/// Replace a piece of text in a file in the sandbox.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct EditFile {
    /// The file. A relative path starts where commands do.
    path: String,
    /// The exact text to replace. It must occur once, unless `replace_all` is set.
    old_text: String,
    /// What takes its place.
    new_text: String,
    /// Whether to replace every occurrence.
    #[serde(default)]
    replace_all: bool,
}

impl ReadFile {
    pub(super) async fn call(self, sandbox: &Sandbox) -> Answer {
        let text = read_text(sandbox, &self.path).await?;
        let (first, total) = (self.offset.unwrap_or(1).max(1), text.lines().count());
        if first > total.max(1) {
            return Err(Failure(format!("the file has only {}", count(total, "line"))));
        }
        let mut part = String::new();
        let lines = text.split_inclusive('\n').skip(first - 1);
        for (number, line) in (first..).zip(lines.take(self.limit.unwrap_or(usize::MAX))) {
            if part.len() + line.len() <= MAX_TEXT {
                part.push_str(line);
            } else if part.is_empty() {
                return Err(Failure(format!("line {number} is too long; cut it with a command")));
            } else {
                return Ok(format!(
                    "{part}[the file has {total} lines; go on with offset {number}]"
                ));
            }
        }
        Ok(part)
    }
}

impl WriteFile {
    pub(super) async fn call(self, sandbox: &Sandbox) -> Answer {
        let _writing = WRITING.lock().await;
        sandbox.write_file(&self.path, self.content.as_bytes(), None).await?;
        Ok(format!("wrote {}", count(self.content.len(), "byte")))
    }
}

impl EditFile {
    pub(super) async fn call(self, sandbox: &Sandbox) -> Answer {
        let EditFile { path, old_text, new_text, replace_all } = self;
        let _writing = WRITING.lock().await;
        let text = read_text(sandbox, &path).await?;
        let found = text.matches(&old_text).count();
        let problem = if old_text.is_empty() {
            "old_text is empty".to_owned()
        } else if found == 0 {
            "old_text is not in the file; read it again".to_owned()
        } else if found > 1 && !replace_all {
            format!("old_text occurs {found} times; give more of it, or set replace_all")
        } else if text.len() - found * old_text.len() + found * new_text.len() > MAX_FILE {
            "the file would pass 16 MiB; edit it with a command".to_owned()
        } else {
            sandbox.write_file(&path, text.replace(&old_text, &new_text).as_bytes(), None).await?;
            return Ok(format!("replaced {}", count(found, "occurrence")));
        };
        Err(Failure(format!("nothing was changed: {problem}")))
    }
}

async fn read_text(sandbox: &Sandbox, path: &str) -> Answer {
    let bytes = sandbox.read_file(path, MAX_FILE as u64).await?;
    String::from_utf8(bytes).map_err(|_| Failure("the file is not UTF-8; use a command".to_owned()))
}
