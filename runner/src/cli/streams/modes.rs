//! Follows the modes that a guest switches on the user's terminal, so that a guest that dies
//! without tidying up leaves no alternate screen, hidden cursor or mouse reporting behind.

use std::fmt::Write;

/// DEC private modes, each with its normal setting.
#[rustfmt::skip]
const MODES: [(u32, bool); 21] = [
    (2026, false), (47, false), (1047, false), (1049, false), // synchronised output, screens
    (1, false), (7, true), (25, true), // cursor keys, wrapping, cursor
    (1000, false), (1002, false), (1003, false), (1005, false), (1006, false), (1015, false), // mouse
    (1004, false), (2004, false), // focus reports, bracketed paste
    (9, false), (1001, false), (1016, false), // other kinds of mouse report
    (2031, false), (2033, false), (2048, false), // reports of the theme, visibility and size
];

/// A locked keyboard, new lines and no local echo, each with its normal setting.
const ANSI_MODES: [(u32, bool); 3] = [(2, false), (20, false), (12, true)];

const SCREENS: [u32; 3] = [47, 1047, 1049];

/// The state of the user's terminal, as far as the guest's output has changed it.
#[derive(Default)]
pub(super) struct Modes {
    parser: vte::Parser,
    state: State,
}

#[derive(Default)]
struct State {
    /// Whether each of [`MODES`] differs from its normal setting.
    is_changed: [bool; MODES.len()],
    has_attributes: bool,
    /// Each of these could make usrun's closing lines unreadable.
    has_margins: bool,
    /// Whether each of [`ANSI_MODES`] differs from its normal setting.
    is_ansi_changed: [bool; ANSI_MODES.len()],
    is_vt52: bool,
    is_shifted: bool,
    has_other_characters: bool,
    /// Of the text, and of the background.
    has_other_colour: [bool; 2],
    /// Entries pushed on the stack of kitty's keyboard protocol.
    keyboard_depth: u32,
}

impl vte::Perform for State {
    fn csi_dispatch(&mut self, parameters: &vte::Params, markers: &[u8], _: bool, command: char) {
        let mut numbers =
            parameters.iter().filter_map(|parts| parts.first().copied().map(u32::from));
        match (markers, command) {
            (b"?", 'h' | 'l') => {
                let index_of = |number| MODES.iter().position(|(mode, _)| *mode == number);
                let numbers =
                    numbers.inspect(|&number| self.is_vt52 |= number == 2 && command == 'l');
                for index in numbers.filter_map(index_of) {
                    self.is_changed[index] = (command == 'h') != MODES[index].1;
                }
            }
            (b"", 'h' | 'l') => {
                let index_of = |number| ANSI_MODES.iter().position(|(mode, _)| *mode == number);
                for index in numbers.filter_map(index_of) {
                    self.is_ansi_changed[index] = (command == 'h') != ANSI_MODES[index].1;
                }
            }
            (b">", 'u') => self.keyboard_depth = self.keyboard_depth.saturating_add(1),
            (b"<", 'u') => {
                // A missing count reads as 0, and means 1.
                let count = numbers.next().unwrap_or(0).max(1);
                self.keyboard_depth = self.keyboard_depth.saturating_sub(count);
            }
            (b"", 'm') => self.has_attributes = numbers.any(|number| number != 0),
            (b"", 'r') => self.has_margins = numbers.any(|number| number != 0),
            _ => {}
        }
    }

    fn execute(&mut self, byte: u8) {
        const SHIFT_OUT: u8 = 0x0e;
        const SHIFT_IN: u8 = 0x0f;
        self.is_shifted = byte == SHIFT_OUT || self.is_shifted && byte != SHIFT_IN;
    }

    fn esc_dispatch(&mut self, markers: &[u8], _: bool, set: u8) {
        match (markers, set) {
            (b"(", _) => self.has_other_characters = set != b'B',
            (b"", b'<') => self.is_vt52 = false,
            _ => {}
        }
    }

    fn osc_dispatch(&mut self, parameters: &[&[u8]], _: bool) {
        match parameters {
            [_, b"?", ..] => {}
            [b"10" | b"110", ..] => self.has_other_colour[0] = parameters[0] == b"10",
            [b"11" | b"111", ..] => self.has_other_colour[1] = parameters[0] == b"11",
            _ => {}
        }
    }
}

impl Modes {
    /// Takes the guest's output, cut anywhere.
    pub(super) fn observe(&mut self, output: &[u8]) {
        // Given more than the rest of a character that was cut, vte may drop the byte after it.
        let first_ascii = output.iter().position(u8::is_ascii);
        let (start, rest) = output.split_at(first_ascii.map_or(output.len(), |at| at + 1));
        start.chunks(1).chain([rest]).for_each(|part| self.parser.advance(&mut self.state, part));
    }

    fn changed(&self) -> impl Iterator<Item = (u32, bool)> {
        MODES
            .into_iter()
            .zip(self.state.is_changed)
            .filter_map(|(mode, changed)| changed.then_some(mode))
    }

    /// Whether the guest is on the alternate screen.
    pub(super) fn is_full_screen(&self) -> bool {
        self.changed().any(|(mode, _)| SCREENS.contains(&mode))
    }

    /// Two escape sequences: one that gives usrun an empty screen in a known state, and one that
    /// then restores the guest's modes. The normal screen keeps its content, and the alternate one
    /// does not.
    pub(super) fn takeover_sequences(&self) -> (String, String) {
        // Ends a sequence or a string that the guest left open.
        let mut before = String::from("\x18\x1b\\");
        let mut after = String::from("\x1b[<u\x1b[0m\x1b[2J");
        before += if self.is_full_screen() { "\x1b7" } else { "\x1b[?1049h" };
        after += if self.is_full_screen() { "\x1b8" } else { "\x1b[?1049l" };
        for (mode, normal) in self.changed().filter(|(mode, _)| !SCREENS.contains(mode)) {
            let [own, guests] = if normal { ['h', 'l'] } else { ['l', 'h'] };
            let _ = write!(before, "\x1b[?{mode}{own}");
            let _ = write!(after, "\x1b[?{mode}{guests}");
        }
        // Plain keys, ASCII, no attributes, no margins, and overwriting.
        before += "\x1b[>0u\x0f\x1b(B\x1b[0m\x1b[?69l\x1b[?6l\x1b[r\x1b[4l\x1b[2J\x1b[H";
        (before, after)
    }

    /// The escape sequences that undo the guest's modes. There are none if the guest undid them
    /// itself.
    pub(super) fn reset(&mut self) -> String {
        // A string that the guest has left open takes effect when usrun ends it.
        self.observe(b"\x1b\\");
        let mut reset = String::from(if self.state.is_vt52 { "\x1b<" } else { "" });
        if self.state.keyboard_depth > 0 {
            let _ = write!(reset, "\x1b[<{}u", self.state.keyboard_depth);
        }
        for (mode, normal) in self.changed() {
            let _ = write!(reset, "\x1b[?{mode}{}", if normal { 'h' } else { 'l' });
        }
        let state = &self.state;
        let others = [
            (state.is_ansi_changed.contains(&true), "\x1b[2;20l\x1b[12h"),
            (state.has_margins, "\x1b7\x1b[r\x1b8"),
            (state.has_other_characters, "\x1b(B"),
            (state.is_shifted, "\x1b\\\x0f"),
            (state.has_other_colour[0], "\x1b]110\x07"),
            (state.has_other_colour[1], "\x1b]111\x07"),
            (state.has_attributes, "\x1b[0m"),
        ];
        reset
            .extend(others.into_iter().filter_map(|(is_due, sequence)| is_due.then_some(sequence)));
        reset
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reset_after(output: &str) -> String {
        let mut modes = Modes::default();
        output.as_bytes().chunks(3).for_each(|chunk| modes.observe(chunk));
        modes.reset()
    }

    #[test]
    fn a_tidy_guest_needs_no_reset() {
        assert_eq!(reset_after("\x1b[?1049h\x1b[31mred\x1b[m\x1b[?1049l [?25l"), "");
        assert_eq!(reset_after("\x1b[?2l\x1b<\x1b[20h\x1b[20l"), "");
    }

    #[test]
    fn a_string_or_a_cancelled_sequence_switches_nothing() {
        let title = format!("\x1b]0;{}[?25l\x07", "x".repeat(100_000));
        assert_eq!(reset_after(&format!("{title}\x1b[?1049\x18h\x1b[>1u\x1b[<u")), "");
    }

    #[test]
    fn a_character_that_is_cut_hides_no_sequence() {
        let mut modes = Modes::default();
        [&b"\xc3"[..], b"\xa9\x1b\xa7(0"].into_iter().for_each(|part| modes.observe(part));
        assert_eq!(modes.reset(), "\x1b(B");
    }

    #[test]
    fn what_is_left_on_is_switched_off() {
        assert_eq!(reset_after("\x1b]11;black"), "\x1b]111\x07");
        assert_eq!(reset_after("\x1b[?2048h\x1b[2h\x1b[?2l"), "\x1b<\x1b[?2048l\x1b[2;20l\x1b[12h");
        assert_eq!(
            reset_after("\x1b[?1049;1000h\x1b[?25l\x1b[>1u\x1b[8m"),
            "\x1b[<1u\x1b[?1049l\x1b[?25h\x1b[?1000l\x1b[0m"
        );
    }
}
