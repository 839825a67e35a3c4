//! Prints a [`Spec`] as a policy file.

use std::fmt::Write;

use super::{Entry, Key, Shape, Spec, Syntax};
use crate::text::{display, is_unsafe};

/// The newest format of a policy file.
pub(crate) const FILE_VERSION: u32 = 1;

impl Spec {
    /// A policy file that says the same, with each origin as a comment. It is safe to show on a
    /// terminal.
    pub fn to_toml(&self) -> String {
        let mut text = format!("version = {FILE_VERSION}\n");
        let mut section = "";
        for &key in Key::ALL {
            let entries = self.entries.iter().filter(|entry| entry.setting.key() == key);
            let lines: String = entries.map(line).collect();
            let row = key.row();
            if lines.is_empty() {
                continue;
            } else if row.section != section {
                section = row.section;
                let _ = write!(text, "\n[{section}]\n");
            }
            let _ = match row.shape {
                Shape::List => write!(text, "{} = [\n{lines}]\n", row.name),
                Shape::Table | Shape::Single => text.write_str(&lines),
            };
        }
        text
    }
}

fn line(entry: &Entry) -> String {
    let row = entry.setting.key().row();
    let text = entry.setting.text();
    let Some(value) = text.to_str() else {
        return format!("# not UTF-8, so only a flag can name it: {}\n", display(&text));
    };
    let setting = match (row.shape, row.syntax) {
        (Shape::List, _) => format!("    {},", quote(value)),
        (Shape::Table, _) => match value.split_once('=') {
            Some((name, value)) => format!("{}.{} = {}", row.name, quote(name), quote(value)),
            None => format!("# the value of {} was not kept", quote(value)),
        },
        (Shape::Single, Syntax::Bare) => format!("{} = {value}", row.name),
        (Shape::Single, _) => format!("{} = {}", row.name, quote(value)),
    };
    match display(&entry.origin) {
        origin if origin.is_empty() => format!("{setting}\n"),
        origin => format!("{setting:<43} # {origin}\n"),
    }
}

/// A TOML string. Beyond what TOML asks, all that a terminal would act on is escaped.
fn quote(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if is_unsafe(c) => format!("\\U{:08X}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
