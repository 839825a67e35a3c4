//! Adapts the host's `/etc/hosts` for the guest.
//!
//! An entry there keeps a name from reaching the name server, and the guest would dial a bare
//! address that no rule for the name covers.

use std::net::IpAddr;

use crate::policy::Policy;

/// The file without the entries that would mislead, or `None` if it has none.
pub(super) fn adapt(file: &str, policy: &Policy, own_name: &str) -> Option<String> {
    let mut is_changed = false;
    let mut adapted = String::new();
    for line in file.lines() {
        let mut words = line.split('#').next().unwrap_or(line).split_whitespace();
        let Some(address) = words.next().and_then(|word| word.parse::<IpAddr>().ok()) else {
            continue;
        };
        let misleads = |name: &&str| {
            let name = name.to_ascii_lowercase();
            let is_ours = name == own_name || policy.check_name(&name, None).is_ok();
            is_ours && !address.is_loopback() || !policy.added(&name).is_empty()
        };
        let (dropped, kept): (Vec<&str>, Vec<&str>) = words.partition(misleads);
        is_changed |= !dropped.is_empty();
        if !kept.is_empty() {
            adapted += &format!("{address}\t{}\n", kept.join(" "));
        }
    }
    is_changed.then_some(adapted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_entries_that_would_mislead_are_dropped() {
        let file = "127.0.0.1 localhost # here\n192.0.2.1 A.test b.test\n192.0.2.2 box\n";
        let mut policy = Policy::default();
        assert_eq!(adapt(file, &policy, "other"), None);
        policy.allow.push("a.test".parse().unwrap());
        assert_eq!(
            adapt(file, &policy, "box").unwrap(),
            "127.0.0.1\tlocalhost\n192.0.2.1\tb.test\n"
        );
    }
}
