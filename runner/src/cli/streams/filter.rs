//! Keeps from the user's terminal those of a guest's escape sequences that reach past the screen.
//!
//! A sequence is held until it is known what it does, and passed on whole or not at all. So the
//! terminal is never inside a sequence without this knowing. No I/O.

const ESC: u8 = 0x1b;
const ENQ: u8 = 0x05;
const BEL: u8 = 0x07;
const CAN: u8 = 0x18;
const SUB: u8 = 0x1a;
/// The first byte of a C1 control in UTF-8, and the control that starts an OSC string.
const C1_LEAD: u8 = 0xc2;
const C1_OSC: u8 = 0x9d;
const TERMINATOR: &[u8] = b"\x1b\\";
/// A longer sequence is dropped.
const MAX_HELD: usize = 256;

/// The strings that set or read the clipboard, or move files, in xterm, kitty and iTerm2.
const CLIPBOARD_STRINGS: [u32; 5] = [50, 52, 1337, 5113, 5522];
/// Titles, folders, links, notifications and marks, to which no terminal replies.
const SILENT_STRINGS: [u32; 9] = [0, 1, 2, 7, 8, 9, 133, 633, 777];
/// The private modes that make the terminal send nothing.
const SILENT_MODES: [u32; 13] = [1, 5, 6, 7, 12, 25, 47, 69, 1047, 1048, 1049, 2004, 2026];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    OnScreen,
    /// The terminal may reply, at once or on some event.
    Query,
    Forbidden,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Text,
    Escape,
    Csi,
    OscNumber,
    DcsHead,
    String {
        passes: bool,
        ends_at_bell: bool,
    },
    /// After an escape in a string.
    StringEnd {
        passes: bool,
    },
}

#[derive(Default)]
pub(super) struct Filter {
    allows_clipboard: bool,
    /// Whether the guest would get a reply. If not, it would be left for another program.
    pub(super) is_listening: bool,
    /// Set when a query has passed.
    pub(super) has_asked: bool,
    state: State,
    held: Vec<u8>,
    is_after_lead: bool,
    is_after_osc_byte: bool,
}

impl Filter {
    pub(super) fn new(allows_clipboard: bool) -> Filter {
        Filter { allows_clipboard, ..Filter::default() }
    }

    /// Takes the guest's output, cut anywhere, and returns what may be shown of it.
    pub(super) fn feed(&mut self, output: &[u8]) -> Vec<u8> {
        let mut shown = Vec::with_capacity(output.len());
        for &byte in output {
            if std::mem::replace(&mut self.is_after_lead, byte == C1_LEAD) {
                let is_printable = (0xa0..=0xbf).contains(&byte);
                let character =
                    if is_printable { &[C1_LEAD, byte][..] } else { "\u{fffd}".as_bytes() };
                character.iter().for_each(|&byte| self.advance(byte, &mut shown));
                if (0x80..=0xbf).contains(&byte) {
                    continue;
                }
            }
            if byte != C1_LEAD {
                self.advance(byte, &mut shown);
            }
        }
        self.cancel_raw_strings(shown)
    }

    /// What ends a string that the guest has left open.
    pub(super) fn finish(&mut self) -> &'static [u8] {
        match std::mem::take(&mut self.state) {
            State::String { passes: true, .. } | State::StringEnd { passes: true } => TERMINATOR,
            _ => b"",
        }
    }

    /// A terminal that does not read UTF-8 takes the last byte of some characters for the start of
    /// a string.
    fn cancel_raw_strings(&mut self, shown: Vec<u8>) -> Vec<u8> {
        if !self.is_after_osc_byte && !shown.contains(&C1_OSC) {
            return shown;
        }
        let mut safe = Vec::with_capacity(shown.len());
        for byte in shown {
            safe.extend((self.is_after_osc_byte && byte.is_ascii_digit()).then_some(CAN));
            self.is_after_osc_byte = byte == C1_OSC || self.is_after_osc_byte && byte < b' ';
            safe.push(byte);
        }
        safe
    }

    fn advance(&mut self, byte: u8, shown: &mut Vec<u8>) {
        match (self.state, byte) {
            (State::String { passes, .. }, ESC) => self.state = State::StringEnd { passes },
            (State::String { passes, ends_at_bell }, _) => {
                let is_bell = byte == BEL && ends_at_bell;
                let is_cancel = matches!(byte, CAN | SUB);
                shown.extend(match passes {
                    true if is_cancel => TERMINATOR,
                    true => std::slice::from_ref(&byte),
                    false => b"",
                });
                if is_bell || is_cancel {
                    self.state = State::Text;
                }
            }
            (State::StringEnd { passes }, _) => {
                shown.extend(if passes { TERMINATOR } else { b"" });
                self.state = State::Text;
                if byte != b'\\' {
                    self.advance(ESC, shown);
                    self.advance(byte, shown);
                }
            }
            (State::OscNumber, ESC | BEL | b';') => self.start_osc(byte, shown),
            (_, ESC) => (self.state, self.held) = (State::Escape, vec![ESC]),
            (_, ENQ) => shown.extend(self.admits(Effect::Query).then_some(ENQ)),
            (State::Text, _) => shown.push(byte),
            (_, CAN | SUB | 0x7f..) => self.state = State::Text,
            (_, ..b' ') => shown.push(byte),
            _ if self.held.len() > MAX_HELD => self.state = State::Text,
            _ => self.extend_sequence(byte, shown),
        }
    }

    fn extend_sequence(&mut self, byte: u8, shown: &mut Vec<u8>) {
        self.held.push(byte);
        let is_first = self.held.len() == 2;
        self.state = match (self.state, byte) {
            (State::Escape, b'[') if is_first => State::Csi,
            (State::Escape, b']') if is_first => State::OscNumber,
            (State::Escape, b'P') if is_first => State::DcsHead,
            (State::Escape, b'_') if is_first => self.start_string(Effect::Query, shown),
            (State::Escape, b'k') if is_first => self.start_string(Effect::OnScreen, shown),
            (State::Escape, b'^' | b'X') if is_first => self.start_string(Effect::Forbidden, shown),
            (State::Escape, ..b'0')
            | (State::Csi | State::DcsHead, ..b'@')
            | (State::OscNumber, b'0'..=b'9') => self.state,
            // Pictures and requests. The others carry commands, or whole sequences, through tmux.
            (State::DcsHead, b'q') => self.start_string(Effect::Query, shown),
            (State::DcsHead, _) => self.start_string(Effect::Forbidden, shown),
            (State::OscNumber, _) => State::Text,
            (state, _) => {
                let effect = match (state, byte) {
                    (State::Csi, _) => effect_of_csi(&self.held[2..self.held.len() - 1], byte),
                    (_, b'Z') => Effect::Query,
                    _ => Effect::OnScreen,
                };
                self.release(effect, shown);
                State::Text
            }
        };
    }

    fn start_osc(&mut self, byte: u8, shown: &mut Vec<u8>) {
        let effect = match numbers(&self.held[2..]).next() {
            Some(number) if SILENT_STRINGS.contains(&number) => Effect::OnScreen,
            Some(number) if self.allows_clipboard && CLIPBOARD_STRINGS.contains(&number) => {
                // Setting it needs no listener.
                self.has_asked = true;
                Effect::OnScreen
            }
            // A terminal's own number may wrap around.
            Some(number @ ..=9999) if !CLIPBOARD_STRINGS.contains(&number) => Effect::Query,
            _ => Effect::Forbidden,
        };
        self.state = State::String { passes: self.release(effect, shown), ends_at_bell: true };
        self.advance(byte, shown);
    }

    fn start_string(&mut self, effect: Effect, shown: &mut Vec<u8>) -> State {
        State::String { passes: self.release(effect, shown), ends_at_bell: false }
    }

    fn release(&mut self, effect: Effect, shown: &mut Vec<u8>) -> bool {
        self.admits(effect).then(|| shown.extend(&self.held)).is_some()
    }

    fn admits(&mut self, effect: Effect) -> bool {
        let is_heard = effect == Effect::Query && self.is_listening;
        self.has_asked |= is_heard;
        is_heard || effect == Effect::OnScreen
    }
}

fn numbers(parameters: &[u8]) -> impl Iterator<Item = u32> {
    let parts = parameters.split(|byte| !byte.is_ascii_digit()).filter(|part| !part.is_empty());
    let add = |sum: u32, digit: &u8| sum.saturating_mul(10).saturating_add((digit - b'0').into());
    parts.map(move |part| part.iter().fold(0, add))
}

fn effect_of_csi(parameters: &[u8], command: u8) -> Effect {
    let is_private = parameters.starts_with(b"?");
    let first = numbers(parameters).next();
    match command {
        // Printing takes all later output, and a new size signals the user's other programs.
        b'i' => Effect::Forbidden,
        b't' if matches!(first, Some(22 | 23)) => Effect::OnScreen,
        b't' if !matches!(first, Some(11..=21)) => Effect::Forbidden,
        b'h' if is_private && !numbers(parameters).all(|mode| SILENT_MODES.contains(&mode)) => {
            Effect::Query
        }
        b'h' | b'l' | b'J' | b'K' => Effect::OnScreen,
        b'q' if parameters.ends_with(b" ") => Effect::OnScreen,
        b'p' if parameters == b"!" => Effect::OnScreen,
        b'@'..=b'Z' | b'`' | b'a' | b'b' | b'd'..=b'g' | b'm' | b'r' | b's' | b'u'
            if !is_private =>
        {
            Effect::OnScreen
        }
        _ => Effect::Query,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The result must not depend on how the output was cut.
    fn shown(make: impl Fn() -> Filter, output: &[u8]) -> String {
        let [whole, by_byte] = [output.len(), 1].map(|size| {
            let mut filter = make();
            let shown: Vec<u8> = output.chunks(size).flat_map(|part| filter.feed(part)).collect();
            [&shown, filter.finish()].concat()
        });
        assert_eq!(whole, by_byte);
        String::from_utf8_lossy(&whole).into_owned()
    }

    fn listening() -> Filter {
        Filter { is_listening: true, ..Filter::new(false) }
    }

    #[test]
    fn what_draws_passes_unchanged() {
        let output =
            "é ©”\x1b[1;38:2::1:2:3m\x1b[?1049h\x1b(B\x1b]0;title\x07\x1b]8;;a\x1b\\\x1b[2 q\r\n";
        assert_eq!(shown(Filter::default, output.as_bytes()), output);
    }

    #[test]
    fn no_spelling_reaches_the_clipboard() {
        for output in [
            &b"\x1b]52;c;QQ==\x07"[..],
            b"\x1b]0052;c;?\x1b\\",
            b"\x1b\x00]5\x002;c;QQ==\x07",
            b"\x1b]4294967348;c;QQ==\x07",
            b"\x1b]0;title\x1b]52;c;QQ==\x07",
            b"\x1bPtmux;\x1b\x1b]52;c;QQ==\x07\x1b\\",
            b"\x1bPq\x1b\x1b\\\x1bP]52;c;QQ==\x07\x1b\\",
            b"\x1b]1337;Copy=:QQ==\x07",
        ] {
            let shown = shown(listening, output);
            assert!(!shown.contains("QQ") && !shown.contains('?'), "{shown:?}");
        }
        assert_eq!(shown(listening, b"\xc2\x9d52;"), "\u{fffd}52;");
        assert_eq!(shown(listening, "”52;".as_bytes()), "”\x1852;");
        assert_eq!(shown(|| Filter::new(true), b"\x1b]52;c;QQ==\x07"), "\x1b]52;c;QQ==\x07");
    }

    #[test]
    fn a_query_passes_only_if_the_guest_would_get_the_reply() {
        for query in [
            "\x1b[>c",
            "\x1b[6n",
            "\x1b[?u",
            "\x1b]11;?\x07",
            "\x1bP$qm\x1b\\",
            "\x1b[?1000h",
            "\x05",
        ] {
            assert_eq!(shown(listening, query.as_bytes()), query);
            assert_eq!(shown(Filter::default, query.as_bytes()), "");
        }
    }

    #[test]
    fn nothing_is_left_unfinished() {
        assert_eq!(shown(listening, b"a\x1b]0;title"), "a\x1b]0;title\x1b\\");
        assert_eq!(shown(listening, b"a\x1b[5i\x1b[8;1;1t\x1b[1;"), "a");
    }
}
