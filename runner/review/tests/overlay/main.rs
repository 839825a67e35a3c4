//! Tests of the crate through its public interface. Linux is the oracle wherever it can be.

mod calls;
mod commit_like_linux;
mod conflicts;
#[cfg(target_arch = "x86_64")]
mod crashes;
mod damage;
mod fixture;
mod formats;
mod frozen;
mod guard;
mod hiding;
mod isolation;
mod like_linux;
mod live_tree;
mod meanwhile;
mod moves;
mod persist;
mod picture;
mod upkeep;
mod watching;

#[cfg(not(target_arch = "x86_64"))]
#[test]
#[ignore = "injects its faults through x86-64's registers"]
fn crashes() {
    unimplemented!()
}
