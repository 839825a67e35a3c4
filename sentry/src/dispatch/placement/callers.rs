//! Tells processes that run side by side from those that run one after the other.

use std::collections::VecDeque;

use nix::unistd::Pid;

const REMEMBERED_CALLERS: usize = 32;
/// Fewer also happen when nested shells return one after the other.
const RETURNS_OF_A_ROTATION: u32 = 4;

/// The processes that have called lately.
#[derive(Default)]
pub struct RecentCallers {
    last: Option<Pid>,
    recent: VecDeque<Pid>,
    returns_in_a_row: u32,
}

impl RecentCallers {
    /// Whether known processes keep coming back. A shell does between its children, but they do not.
    pub fn is_rotation(&mut self, next: Pid) -> bool {
        if self.last.replace(next) == Some(next) {
            return false;
        } else if self.recent.contains(&next) {
            self.returns_in_a_row = self.returns_in_a_row.saturating_add(1);
        } else {
            self.returns_in_a_row = 0;
            self.recent.truncate(REMEMBERED_CALLERS - 1);
            self.recent.push_front(next);
        }
        self.returns_in_a_row >= RETURNS_OF_A_ROTATION
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rotates(callers: &[i32]) -> bool {
        let mut recent = RecentCallers::default();
        callers.iter().any(|&pid| recent.is_rotation(Pid::from_raw(pid)))
    }

    #[test]
    fn only_processes_that_run_side_by_side_rotate() {
        assert!(rotates(&[1, 2, 1, 2, 1, 2]) && rotates(&[1, 2, 3, 1, 2, 3, 1]));
        assert!(!rotates(&[1, 2, 1, 3, 1, 4, 1, 5, 1]) && !rotates(&[1; 9]));
    }
}
