//! Tells tasks that run side by side from those that run one after the other.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

const REMEMBERED_CALLERS: usize = 16;
/// Tasks count as running side by side for as long again as they have been seen to, within these.
/// The parts of a pipeline start together and then mostly wait, while a build's jobs go on.
const SHORTEST_SPELL: Duration = Duration::from_millis(4);
const LONGEST_SPELL: Duration = Duration::from_millis(100);

/// The tasks that have called lately, the last one first.
#[derive(Default)]
pub struct RecentCallers {
    tasks: VecDeque<Pid>,
    /// When they began to take turns, and when they last did.
    turns: Option<(Instant, Instant)>,
}

impl RecentCallers {
    /// Notes a call. A task takes turns if it comes back while one that called meanwhile is still
    /// there. A shell comes back only when its child has ended.
    pub fn note(&mut self, caller: Pid, now: Instant, is_alive: impl Fn(Pid) -> bool) {
        if let Some(place) = self.tasks.iter().position(|&task| task == caller) {
            if self.tasks.range(..place).copied().any(&is_alive) {
                let going_on = self.turns.filter(|&(_, last)| now - last < LONGEST_SPELL);
                self.turns = Some((going_on.map_or(now, |(first, _)| first), now));
            }
            self.tasks.remove(place);
        }
        self.tasks.truncate(REMEMBERED_CALLERS - 1);
        // A task that has outlived all the others is alone at once.
        if self.tasks.back().is_some_and(|&oldest| !is_alive(oldest)) {
            self.tasks.pop_back();
        }
        self.turns = self.turns.filter(|_| !self.tasks.is_empty());
        self.tasks.push_front(caller);
    }

    pub fn are_side_by_side(&self, now: Instant) -> bool {
        self.turns.is_some_and(|(first, last)| {
            now - last < (last - first).clamp(SHORTEST_SPELL, LONGEST_SPELL)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The callers are a millisecond apart, and those above 9 have ended.
    fn side_by_side_after(callers: &[i32], milliseconds: u64) -> bool {
        let (mut recent, mut now) = (RecentCallers::default(), Instant::now());
        for &caller in callers {
            now += Duration::from_millis(1);
            recent.note(Pid::from_raw(caller), now, |task| task.as_raw() < 10);
        }
        recent.are_side_by_side(now + Duration::from_millis(milliseconds))
    }

    #[test]
    fn a_shell_and_its_children_do_not_take_turns() {
        assert!(side_by_side_after(&[1, 2, 1], 0));
        assert!(!side_by_side_after(&[1, 11, 1, 12, 1], 0) && !side_by_side_after(&[1; 9], 0));
    }

    #[test]
    fn turns_end_with_the_last_other_task() {
        let (mut recent, now) = (RecentCallers::default(), Instant::now());
        [1, 2, 1].into_iter().for_each(|task| recent.note(Pid::from_raw(task), now, |_| true));
        assert!(recent.are_side_by_side(now));
        recent.note(Pid::from_raw(1), now, |_| false);
        assert!(!recent.are_side_by_side(now));
    }

    #[test]
    fn turns_count_for_as_long_again_as_they_went_on() {
        let build = [1, 2].repeat(30);
        assert!(!side_by_side_after(&[1, 2, 1], 10) && side_by_side_after(&build, 50));
        assert!(!side_by_side_after(&build, 70));
    }
}
