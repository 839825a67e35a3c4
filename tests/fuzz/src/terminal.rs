//! A guest's terminal output. What is shown of it, and the modes that are read from it, must not
//! depend on how it was cut into writes. usrun's reset must leave none of the modes on.
//!
//! An input is the size of the pieces in one byte, and then the output.

#[path = "../../../runner/src/cli/streams/filter.rs"]
mod filter;
#[path = "../../../runner/src/cli/streams/modes.rs"]
mod modes;

use filter::Filter;
use modes::Modes;

fn shown(output: &[u8], piece: usize) -> (Vec<u8>, bool) {
    let mut filter = Filter::new(false);
    filter.is_listening = true;
    let shown: Vec<u8> = output.chunks(piece.max(1)).flat_map(|part| filter.feed(part)).collect();
    ([&shown, filter.finish()].concat(), filter.has_asked)
}

pub fn check(input: &[u8]) -> bool {
    let [piece, output @ ..] = input else { return false };
    assert_eq!(shown(output, (*piece).into()), shown(output, output.len()));

    let mut whole = Modes::default();
    whole.observe(output);
    let mut cut = Modes::default();
    output.chunks(usize::from(*piece).max(1)).for_each(|part| cut.observe(part));
    let reset = whole.reset();
    assert_eq!(
        (cut.reset(), cut.takeover_sequences()),
        (reset.clone(), whole.takeover_sequences())
    );

    let was_full_screen = cut.is_full_screen();
    let (before, after) = cut.takeover_sequences();
    cut.observe([before, after].concat().as_bytes());
    assert_eq!(cut.is_full_screen(), was_full_screen);

    whole.observe(reset.as_bytes());
    assert_eq!(whole.reset(), "");
    !reset.is_empty()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let outputs = [
        "\x01\x1b[?1049;1000h\x1b[?25l\x1b[>1u\x1b[38;5;1mtext",
        "\x03\x1b]0;title\x07\x1bP+q\x1b\\é\x1b[?47h\x1b[?2004h\x1b[>1u\x1b[>3u\x1b[<1u\x1b[0m",
    ];
    outputs.map(Vec::from).into()
}
