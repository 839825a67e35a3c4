//! Shortens what seccompiler emits, to about a quarter, without changing a verdict.
//!
//! The kernel translates, compiles and emulates a filter when it is installed, which in the long
//! form would be the largest single cost of starting a sandbox.

use std::collections::BTreeMap;

use seccompiler::{BpfProgram, sock_filter};

pub const RETURN: u16 = 0x06;
const JUMP: u16 = 0x05;
const CLASS: u16 = 0x07;
/// How far back an equal `RETURN` is reused. It leaves branches room within their 255 steps.
const NEAR: usize = 128;

/// Drops plain jumps and repeated returns. Filters only jump forwards, so it works from the end.
pub fn compact(program: &[sock_filter]) -> BpfProgram {
    let mut reversed = Vec::new();
    // Where in `reversed` each instruction's work is done, and each verdict was last given.
    let (mut place, mut verdicts) = (vec![0; program.len()], BTreeMap::new());
    for (index, step) in program.iter().enumerate().rev() {
        let after = |distance: usize| place[index + 1 + distance];
        let mut step = step.clone();
        match step.code {
            JUMP => {
                place[index] = after(step.k as usize);
                continue;
            }
            RETURN => match verdicts.get(&step.k).filter(|&&at| reversed.len() - at < NEAR) {
                Some(&at) => {
                    place[index] = at;
                    continue;
                }
                None => _ = verdicts.insert(step.k, reversed.len()),
            },
            code if code & CLASS == JUMP => {
                let targets = [after(step.jt.into()), after(step.jf.into())];
                let targets = targets.map(|target| within(&mut reversed, target, 254));
                [step.jt, step.jf] =
                    targets.map(|target| (reversed.len() - 1 - target).to_le_bytes()[0]);
            }
            _ => _ = within(&mut reversed, after(0), 0),
        }
        place[index] = reversed.len();
        reversed.push(step);
    }
    reversed.reverse();
    reversed
}

/// `target` if the next instruction can reach it by skipping `most`, or else a new jump to it.
fn within(reversed: &mut BpfProgram, target: usize, most: usize) -> usize {
    let distance = reversed.len() - 1 - target;
    if distance <= most {
        return target;
    }
    let k = crate::abi::numbers::low_u32(distance as u64);
    reversed.push(sock_filter { code: JUMP, jt: 0, jf: 0, k });
    reversed.len() - 1
}

#[cfg(test)]
mod tests {
    use seccompiler::{SeccompAction, SeccompFilter, SeccompRule};

    use super::*;
    use crate::arch::{AUDIT_ARCH, SECCOMP_ARCH};
    use crate::table::filter::masked_equal;
    use crate::table::filter::tests::evaluate;

    #[test]
    fn verdicts_survive_branches_that_become_too_long() {
        let rule = |value| SeccompRule::new(vec![masked_equal(0, u64::MAX, value).unwrap()]);
        let rules = |count| (0..count).map(|value| rule(2 * value).unwrap()).collect();
        let rules = [0, 1, 62, 63, 64, 0, 200].into_iter().zip(0..).map(|(n, at)| (at, rules(n)));
        let (no, yes) = (SeccompAction::Trap, SeccompAction::Allow);
        let filter = SeccompFilter::new(rules.collect(), no, yes, SECCOMP_ARCH).unwrap();
        let long = BpfProgram::try_from(filter).unwrap();
        let short = compact(&long);
        assert!(short.len() < long.len() && short.iter().any(|step| step.code == JUMP));
        for (number, value) in (0..8).flat_map(|number| (0..410).map(move |value| (number, value)))
        {
            let verdict = |program| evaluate(program, AUDIT_ARCH, number, [value, 0, 0, 0, 0, 0]);
            assert_eq!(verdict(&short), verdict(&long), "{number} {value}");
        }
    }
}
