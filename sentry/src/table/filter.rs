//! Compiles the table into the guest's seccomp filter: allow what passes, notify for all else.

use std::cmp::Ordering;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use super::compact::{RETURN, compact};
use super::row::{Row, Test};
use crate::arch::SECCOMP_ARCH;

/// seccompiler has no notify action, so it compiles this one, which is then replaced.
const PLACEHOLDER: SeccompAction = SeccompAction::Trace(0);

/// The filter that passes what `rows` pass. A call of another ABI kills its process.
pub fn compile(rows: &[Row]) -> Result<BpfProgram, BackendError> {
    let passing = rows.iter().filter(|row| !row.passes_when.is_empty());
    let rules = passing.map(|row| Ok((row.number().into(), rules(row)?)));
    let rules = rules.collect::<Result<_, BackendError>>()?;
    let filter = SeccompFilter::new(rules, PLACEHOLDER, SeccompAction::Allow, SECCOMP_ARCH)?;
    let mut program = compact(&BpfProgram::try_from(filter)?);
    for instruction in &mut program {
        if instruction.code == RETURN && instruction.k == u32::from(PLACEHOLDER) {
            instruction.k = libc::SECCOMP_RET_USER_NOTIF;
        }
    }
    Ok(program)
}

/// To seccompiler, no rule means that the call always matches.
fn rules(row: &Row) -> Result<Vec<SeccompRule>, BackendError> {
    if row.passes_when.iter().any(Vec::is_empty) {
        return Ok(Vec::new());
    }
    let rule = |tests: &Vec<Test>| {
        SeccompRule::new(tests.iter().map(condition).collect::<Result<_, _>>()?)
    };
    row.passes_when.iter().map(rule).collect()
}

fn condition(test: &Test) -> Result<SeccompCondition, BackendError> {
    let comparison = match test.order {
        Ordering::Equal => return masked_equal(test.argument, test.mask, test.value),
        Ordering::Less => SeccompCmpOp::Lt,
        Ordering::Greater => SeccompCmpOp::Gt,
    };
    let is_wide = test.mask == u64::MAX;
    let width = if is_wide { SeccompCmpArgLen::Qword } else { SeccompCmpArgLen::Dword };
    SeccompCondition::new(test.argument, width, comparison, test.value)
}

pub fn masked_equal(argument: u8, mask: u64, value: u64) -> Result<SeccompCondition, BackendError> {
    let (width, comparison) = match u32::try_from(mask) {
        Ok(u32::MAX) => (SeccompCmpArgLen::Dword, SeccompCmpOp::Eq),
        Ok(_) => (SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(mask)),
        Err(_) => (SeccompCmpArgLen::Qword, SeccompCmpOp::MaskedEq(mask)),
    };
    SeccompCondition::new(argument, width, comparison, value)
}

#[cfg(test)]
pub mod tests {
    use zerocopy::IntoBytes;

    use super::*;
    use crate::arch::{AUDIT_ARCH, COMPAT_AUDIT_ARCH};
    use crate::table::{row, rows};

    /// Runs classic BPF, as far as seccompiler emits it.
    pub fn evaluate(program: &BpfProgram, arch: u32, number: i32, args: [u64; 6]) -> u32 {
        let data = [number.as_bytes(), arch.as_bytes(), &[0; 8], args.as_bytes()].concat();
        let (mut next, mut value) = (0, 0);
        loop {
            let step = &program[next];
            let branch = |taken| usize::from(if taken { step.jt } else { step.jf });
            next += 1;
            match step.code {
                0x20 => {
                    value = u32::from_ne_bytes(data[step.k as usize..][..4].try_into().unwrap())
                }
                0x54 => value &= step.k,
                0x05 => next += step.k as usize,
                0x15 => next += branch(value == step.k),
                0x25 => next += branch(value > step.k),
                0x35 => next += branch(value >= step.k),
                RETURN => return step.k,
                other => panic!("instruction {other:#x}"),
            }
        }
    }

    /// Arguments on both sides of every test of the row.
    fn probes(row: Option<&Row>) -> Vec<[u64; 6]> {
        let mut probes = vec![[0; 6], [u64::MAX; 6], [1 << 32; 6], [1; 6]];
        for tests in row.iter().flat_map(|row| &row.passes_when) {
            let mut matching = [0; 6];
            tests.iter().for_each(|test| matching[usize::from(test.argument)] |= test.value);
            probes.push(matching);
            for (test, bit) in tests.iter().flat_map(|test| (0..64).map(move |bit| (test, bit))) {
                let mut near = matching;
                near[usize::from(test.argument)] ^= 1 << bit;
                probes.push(near);
            }
        }
        probes
    }

    #[test]
    fn the_filter_agrees_with_the_table_for_every_number_and_abi() {
        let program = compile(rows()).unwrap();
        for number in (-2..1024).chain(0x4000_0000..0x4000_0400) {
            for args in probes(row(number)) {
                let expected = match row(number).is_some_and(|row| row.passes(&args)) {
                    true => libc::SECCOMP_RET_ALLOW,
                    false => libc::SECCOMP_RET_USER_NOTIF,
                };
                assert_eq!(
                    evaluate(&program, AUDIT_ARCH, number, args),
                    expected,
                    "{number} {args:x?}"
                );
                assert_eq!(
                    evaluate(&program, COMPAT_AUDIT_ARCH, number, args),
                    libc::SECCOMP_RET_KILL_PROCESS
                );
            }
        }
    }

    #[test]
    fn without_rows_everything_is_notified() {
        let program = compile(&[]).unwrap();
        assert_eq!(evaluate(&program, AUDIT_ARCH, 0, [0; 6]), libc::SECCOMP_RET_USER_NOTIF);
    }
}
