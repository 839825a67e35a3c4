//! Reads a `#!` line as Linux does.

use nix::Result;
use nix::errno::Errno;

/// Linux looks at this much of the file.
const LINE_SPACE: usize = 256;

#[derive(Debug, PartialEq, Eq)]
pub struct Shebang<'a> {
    pub interpreter: &'a [u8],
    /// The rest of the line, unsplit.
    pub argument: Option<&'a [u8]>,
}

fn is_blank(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

fn trim_start(text: &[u8]) -> &[u8] {
    &text[text.iter().take_while(|byte| is_blank(byte)).count()..]
}

fn trim_end(text: &[u8]) -> &[u8] {
    &text[..text.len() - text.iter().rev().take_while(|byte| is_blank(byte)).count()]
}

/// `None` if the file, of which `head` is the start, is not a script.
pub fn parse(head: &[u8]) -> Result<Option<Shebang<'_>>> {
    let Some(text) = head[..head.len().min(LINE_SPACE)].strip_prefix(b"#!") else {
        return Ok(None);
    };
    // Linux pads a short file with NULs, and overwrites the last byte of its buffer with one.
    let last = LINE_SPACE - 3;
    let end = text.iter().position(|&byte| byte == b'\n' || byte == 0).unwrap_or(text.len());
    if end > last && !trim_start(text).iter().any(is_blank) {
        return Err(Errno::ENOEXEC);
    }
    // It trims the line from the newline or the buffer's end, and so never in front of a NUL.
    let ends_at_nul = end < last && text.get(end) != Some(&b'\n');
    let line = trim_start(&text[..end.min(last)]);
    let line = if ends_at_nul { line } else { trim_end(line) };
    let (interpreter, rest) = line.split_at(line.iter().position(is_blank).unwrap_or(line.len()));
    match interpreter {
        // To the kernel an empty path is the working directory, which cannot be executed.
        [] if ends_at_nul => Err(Errno::EACCES),
        [] => Err(Errno::ENOEXEC),
        _ => Ok(Some(Shebang { interpreter, argument: rest.get(1..).map(trim_start) })),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Runs of the bytes that matter, long enough to cross the line's limit.
    fn any_head() -> impl Strategy<Value = Vec<u8>> {
        let byte = prop::sample::select(&b" \t\n\r\0/a#!\xff"[..]);
        let run = (byte, 1..130_usize).prop_map(|(byte, count)| vec![byte; count]);
        prop::collection::vec(run, 0..8).prop_map(|runs| [b"#!".to_vec(), runs.concat()].concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]

        #[test]
        fn any_line_gives_an_error_or_clean_words(head in any_head()) {
            if let Ok(line) = parse(&head) {
                let Shebang { interpreter, argument } = line.unwrap();
                let words = [interpreter, argument.unwrap_or_default()].concat();
                prop_assert!(!interpreter.is_empty() && !interpreter.iter().any(is_blank));
                prop_assert!(words.len() < LINE_SPACE);
                prop_assert!(!words.contains(&0) && !words.contains(&b'\n'));
            }
        }
    }

    fn words(head: &[u8]) -> (&[u8], Option<&[u8]>) {
        let line = parse(head).unwrap().unwrap();
        (line.interpreter, line.argument)
    }

    #[test]
    fn the_argument_is_trimmed_and_not_split() {
        assert_eq!(
            words(b"#! /bin/x \t two words \nrest"),
            (&b"/bin/x"[..], Some(&b"two words"[..]))
        );
        assert_eq!(words(b"#!/bin/sh"), (&b"/bin/sh"[..], None));
        assert_eq!(words(b"#!/bin/sh\r\n"), (&b"/bin/sh\r"[..], None));
    }

    #[test]
    fn a_long_argument_is_cut_and_a_long_interpreter_is_refused() {
        let long = [b'a'; 300];
        assert_eq!(words(&[b"#!/x ", &long[..]].concat()).1.unwrap().len(), 250);
        assert_eq!(parse(&[b"#!/", &long[..]].concat()), Err(Errno::ENOEXEC));
        assert_eq!(parse(b"#!  \n"), Err(Errno::ENOEXEC));
        assert_eq!(parse(b"echo"), Ok(None));
    }
}
