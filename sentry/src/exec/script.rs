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

/// `None` if the file, of which `head` is the start, is not a script.
pub fn parse(head: &[u8]) -> Result<Option<Shebang<'_>>> {
    let Some(text) = head[..head.len().min(LINE_SPACE)].strip_prefix(b"#!") else {
        return Ok(None);
    };
    let end = text.iter().position(|&byte| byte == b'\n' || byte == 0);
    let cut_off = end.is_none() && head.len() >= LINE_SPACE;
    if cut_off && !trim_start(text).iter().any(is_blank) {
        return Err(Errno::ENOEXEC);
    }
    let line = trim_start(&text[..end.unwrap_or(text.len() - usize::from(cut_off))]);
    let line = &line[..line.len() - line.iter().rev().take_while(|byte| is_blank(byte)).count()];
    let (interpreter, rest) = line.split_at(line.iter().position(is_blank).unwrap_or(line.len()));
    if interpreter.is_empty() {
        return Err(Errno::ENOEXEC);
    }
    Ok(Some(Shebang {
        interpreter,
        argument: Some(trim_start(rest)).filter(|rest| !rest.is_empty()),
    }))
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
