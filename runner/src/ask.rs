//! Questions about connections that no rule allows or denies, and the memory of their answers.
//!
//! Connections to one destination are decided one at a time, so that one answer can settle all that
//! wait. Lock order: a destination, then the table of destinations.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::audit::Recorder;
use crate::audit::record::Event;

/// The most destinations that wait at once. Others are refused unasked.
const MAX_WAITING: usize = 16;

/// What to do about a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// Allow this connection alone.
    Once,
    /// Allow this host and port while the sandbox runs.
    ThisRun,
    /// The same, and whoever answers keeps a rule for later runs.
    Always,
    /// Refuse this host and port while the sandbox runs.
    No,
}

/// A connection that waits. Dropping this, or not answering within a minute, refuses it.
#[derive(Debug)]
pub struct Question {
    host: String,
    port: u16,
    reply: oneshot::Sender<Answer>,
}

impl Question {
    /// How long a connection waits for its answer.
    pub const TIMEOUT: Duration = Duration::from_secs(60);

    /// The host and port, as a rule that allows just them. It is plain ASCII.
    pub fn destination(&self) -> String {
        gateway::authority(&self.host, Some(self.port))
    }

    /// Whether it is too late to answer, because time is up or the sandbox has stopped.
    pub fn is_withdrawn(&self) -> bool {
        self.reply.is_closed()
    }

    /// Answers, and returns whether that was in time.
    pub fn answer(self, answer: Answer) -> bool {
        self.reply.send(answer).is_ok()
    }
}

pub(crate) type Handler = Box<dyn Fn(Question) + Send + Sync>;

/// Whether a destination is allowed, once an answer has settled that.
type Decision = Arc<tokio::sync::Mutex<Option<bool>>>;

pub(crate) struct Questions {
    handler: Handler,
    timeout: Duration,
    destinations: Mutex<HashMap<(String, u16), Decision>>,
    waiting: tokio::sync::Semaphore,
}

impl Questions {
    pub(crate) fn new(handler: Handler) -> Questions {
        let waiting = tokio::sync::Semaphore::new(MAX_WAITING);
        Questions { handler, timeout: Question::TIMEOUT, destinations: Mutex::default(), waiting }
    }

    /// Whether a connection may go ahead. A question that was put is recorded with its answer.
    pub(crate) async fn decide(&self, host: String, port: u16, recorder: &Recorder) -> bool {
        let record = |answer: &str| {
            recorder.record(Event::Ask { host: host.clone(), port, answer: answer.to_owned() });
        };
        self.decide_with(&host, port, record).await
    }

    async fn decide_with(&self, host: &str, port: u16, record: impl Fn(&str)) -> bool {
        let decision = self.decision(host, port);
        let deadline = tokio::time::Instant::now() + self.timeout;
        let Ok(mut decision) = tokio::time::timeout_at(deadline, decision.lock()).await else {
            return false;
        };
        let (None, Ok(_permit)) = (*decision, self.waiting.try_acquire()) else {
            return decision.unwrap_or(false);
        };
        let (reply, answer) = oneshot::channel();
        (self.handler)(Question { host: host.to_owned(), port, reply });
        let (word, is_allowed, is_settled) = match tokio::time::timeout_at(deadline, answer).await {
            Ok(Ok(Answer::Once)) => ("once", true, false),
            Ok(Ok(Answer::ThisRun)) => ("run", true, true),
            Ok(Ok(Answer::Always)) => ("always", true, true),
            Ok(Ok(Answer::No)) => ("no", false, true),
            Ok(Err(_)) | Err(_) => ("unanswered", false, false),
        };
        record(word);
        *decision = is_settled.then_some(is_allowed);
        is_allowed
    }

    fn decision(&self, host: &str, port: u16) -> Decision {
        let mut destinations = self.destinations.lock();
        if destinations.len() == destinations.capacity() {
            // Drop the entries that nobody waits on and that hold no answer, so a guest cannot grow
            // the table.
            destinations.retain(|_, decision| {
                Arc::strong_count(decision) > 1 || decision.try_lock().is_ok_and(|s| s.is_some())
            });
        }
        Arc::clone(destinations.entry((host.to_owned(), port)).or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each of three connections is allowed, and what was recorded.
    async fn three_connections(handler: Handler) -> (Vec<bool>, Vec<String>) {
        let questions = Questions { timeout: Duration::from_millis(10), ..Questions::new(handler) };
        let mut verdicts = Vec::new();
        let words = Mutex::new(Vec::new());
        for _ in 0..3 {
            let record = |word: &str| words.lock().push(word.to_owned());
            verdicts.push(questions.decide_with("a.test", 443, record).await);
        }
        (verdicts, words.into_inner())
    }

    #[tokio::test]
    async fn all_answers_but_once_last() {
        for (answer, is_allowed, questions) in
            [(Answer::Once, true, 3), (Answer::ThisRun, true, 1), (Answer::No, false, 1)]
        {
            let handler = Box::new(move |question: Question| _ = question.answer(answer));
            let (verdicts, words) = three_connections(handler).await;
            assert_eq!((verdicts, words.len()), (vec![is_allowed; 3], questions));
        }
    }

    #[tokio::test]
    async fn no_answer_in_time_means_no() {
        let (sender, kept) = std::sync::mpsc::channel();
        let handler = Box::new(move |question| sender.send(question).unwrap());
        let (verdicts, words) = three_connections(handler).await;
        assert_eq!((verdicts, words[0].as_str()), (vec![false; 3], "unanswered"));
        assert!(!kept.recv().unwrap().answer(Answer::Always));
    }
}
