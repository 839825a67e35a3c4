//! Tells what the user typed from what the terminal sends by itself.
//!
//! A guest can make a terminal send replies, some with text of the guest's choice, and have them
//! arrive late. Each is an escape sequence, so all of those are dropped whole.

const ESCAPE: u8 = 0x1b;
const BELL: u8 = 0x07;
const INTERRUPT: u8 = 0x03;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum KeyFilter {
    #[default]
    Plain,
    Escape,
    /// In a control sequence, up to its final byte.
    Sequence,
    /// In a string, up to its terminator.
    Text,
    TextEscape,
}

impl KeyFilter {
    /// Takes the next byte, and returns it if it is a key.
    pub(super) fn feed(&mut self, byte: u8) -> Option<u8> {
        let was_plain = *self == KeyFilter::Plain;
        *self = match (*self, byte) {
            // Ctrl-C ends any sequence, in case the user began one by accident. This is safe
            // because Ctrl-C can only answer no.
            (_, INTERRUPT) => KeyFilter::Plain,
            (KeyFilter::Text | KeyFilter::TextEscape, ESCAPE) => KeyFilter::TextEscape,
            (KeyFilter::Text, BELL | 0x9c) | (KeyFilter::TextEscape, b'\\') => KeyFilter::Plain,
            (KeyFilter::Text | KeyFilter::TextEscape, _) => KeyFilter::Text,
            (_, ESCAPE) => KeyFilter::Escape,
            (KeyFilter::Escape, b']' | b'P' | b'X' | b'^' | b'_')
            | (_, 0x90 | 0x98 | 0x9d..=0x9f) => KeyFilter::Text,
            (KeyFilter::Escape, b'[' | b'O' | b' '..=b'/') | (_, 0x9b) => KeyFilter::Sequence,
            (KeyFilter::Sequence, ..=b'?') => KeyFilter::Sequence,
            _ => KeyFilter::Plain,
        };
        (was_plain && *self == KeyFilter::Plain || byte == INTERRUPT).then_some(byte)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_of_a_terminal_are_no_keys() {
        let sent =
            b"\x1b[0n\x1b]l\ra\r\x1b\\\x1b]52;c;a\r\x07\x1bP1$r\ra\r\x1b\\\x9b?1;2a\x1bOAo\r";
        let mut keys = KeyFilter::default();
        assert_eq!(sent.iter().filter_map(|&byte| keys.feed(byte)).collect::<Vec<_>>(), b"o\r");
    }
}
