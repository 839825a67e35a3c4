//! Turns bytes that a guest chose into text that is safe to show or to paste into a shell.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

/// Whether a terminal would act on `c`, or let it reorder or hide its neighbours.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(c, '\u{2066}'..='\u{2069}' | '\u{e0000}'..='\u{e007f}')
}

fn push_octal(text: &mut String, bytes: &[u8]) {
    for byte in bytes {
        let _ = write!(text, "\\{byte:03o}");
    }
}

/// Escapes control characters and invalid UTF-8 as C does, except those that `keep` accepts.
fn escape_except(bytes: &[u8], keep: fn(char) -> bool) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes)
        && text.chars().all(|c| keep(c) || !is_unsafe(c))
    {
        return Cow::Borrowed(text);
    }
    let mut text = String::with_capacity(bytes.len() + 8);
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                _ if keep(c) || !is_unsafe(c) => text.push(c),
                '\n' => text.push_str("\\n"),
                '\r' => text.push_str("\\r"),
                '\t' => text.push_str("\\t"),
                _ => push_octal(&mut text, c.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
        push_octal(&mut text, chunk.invalid());
    }
    Cow::Owned(text)
}

/// `bytes` as one line of inert text.
pub(crate) fn escape(bytes: &[u8]) -> Cow<'_, str> {
    escape_except(bytes, |_| false)
}

/// A path or argument as one line of inert text.
pub(crate) fn display(name: impl AsRef<OsStr>) -> String {
    escape(name.as_ref().as_bytes()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_controls_become_text() {
        assert_eq!(escape(b"a\x1b[2J\r\n\xff"), r"a\033[2J\r\n\377");
        assert_eq!(escape("\u{9b}x\u{202e}".as_bytes()), r"\302\233x\342\200\256");
        assert_eq!(escape("naïve 名".as_bytes()), "naïve 名");
    }
}
