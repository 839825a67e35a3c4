//! Tells what the user typed from what the terminal sends by itself.
//!
//! A guest can make a terminal send replies, some with text of the guest's choice, and have them
//! arrive late. Each is an escape sequence, so all of those are dropped whole.

const ESCAPE: u8 = 0x1b;
const BELL: u8 = 0x07;
const INTERRUPT: u8 = 0x03;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Keys {
    #[default]
    Plain,
    Escape,
    /// In a control sequence, up to its final byte.
    Sequence,
    /// In a string, up to its terminator.
    Text,
    TextEscape,
}

impl Keys {
    /// Takes the next byte, and returns it if it is a key.
    pub(super) fn feed(&mut self, byte: u8) -> Option<u8> {
        let was_plain = *self == Keys::Plain;
        *self = match (*self, byte) {
            // The way out of a string that the user began by accident. It only ever refuses.
            (_, INTERRUPT) => Keys::Plain,
            (Keys::Text | Keys::TextEscape, ESCAPE) => Keys::TextEscape,
            (Keys::Text, BELL | 0x9c) | (Keys::TextEscape, b'\\') => Keys::Plain,
            (Keys::Text | Keys::TextEscape, _) => Keys::Text,
            (_, ESCAPE) => Keys::Escape,
            (Keys::Escape, b']' | b'P' | b'X' | b'^' | b'_') | (_, 0x90 | 0x98 | 0x9d..=0x9f) => {
                Keys::Text
            }
            (Keys::Escape, b'[' | b'O' | b' '..=b'/') | (_, 0x9b) => Keys::Sequence,
            (Keys::Sequence, ..=b'?') => Keys::Sequence,
            _ => Keys::Plain,
        };
        (was_plain && *self == Keys::Plain || byte == INTERRUPT).then_some(byte)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_of_a_terminal_are_no_keys() {
        let sent =
            b"\x1b[0n\x1b]l\ra\r\x1b\\\x1b]52;c;a\r\x07\x1bP1$r\ra\r\x1b\\\x9b?1;2a\x1bOAo\r";
        let mut keys = Keys::default();
        assert_eq!(sent.iter().filter_map(|&byte| keys.feed(byte)).collect::<Vec<_>>(), b"o\r");
    }
}
