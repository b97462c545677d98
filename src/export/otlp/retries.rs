//! When a request that has failed is tried again, and when it is given up.

use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::reply::{Failure, FailureKind};
use crate::base::{Deadline, lock};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_HINT: Duration = Duration::from_secs(300);
/// So that a collector that is down does not make every exit take its whole deadline.
const RETRY_WHILE_CLOSING_FOR: Duration = Duration::from_secs(1);

/// When shutdown began, and when it will end.
pub type Closing = Option<(Instant, Deadline)>;

pub struct Retries {
    retry_for: Duration,
    /// A receiver's hint holds back every request, not only the one that got it.
    not_before: Mutex<Instant>,
}

impl Retries {
    pub fn new(retry_for: Duration) -> Self {
        Self { retry_for, not_before: Instant::now().into() }
    }

    /// Repeats `attempt` until it ends in anything but a transient failure, or the time is up.
    pub async fn run<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        attempt: impl Fn() -> F,
        closing: &mut watch::Receiver<Closing>,
    ) -> Result<T, Failure> {
        let (began, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            self.wait_as_hinted(closing).await?;
            let result = attempt().await;
            let Err(Failure { kind: FailureKind::Transient { retry_after }, .. }) = &result else {
                return result;
            };
            // The jitter keeps a thousand ranks from returning to a restarted collector at once.
            if let Some(hint) = retry_after {
                let wait = (*hint).min(LONGEST_HINT).mul_f64(1.0 + fastrand::f64() / 5.0);
                let mut not_before = lock(&self.not_before);
                *not_before = (*not_before).max(Instant::now() + wait);
            }
            let has_time = match *closing.borrow_and_update() {
                Some((since, _)) => {
                    pause = FIRST_PAUSE;
                    since.elapsed() < RETRY_WHILE_CLOSING_FOR
                }
                None => began.elapsed() < self.retry_for,
            };
            if !has_time {
                return result;
            }
            _ = timeout(pause.mul_f64(0.5 + fastrand::f64()), closing.changed()).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Fails at once if shutdown would end before the wait.
    async fn wait_as_hinted(&self, closing: &mut watch::Receiver<Closing>) -> Result<(), Failure> {
        loop {
            let wait = lock(&self.not_before).saturating_duration_since(Instant::now());
            let time_left = closing.borrow_and_update().map(|(_, deadline)| deadline.remaining());
            match time_left {
                _ if wait.is_zero() => return Ok(()),
                Some(left) if left <= wait => {
                    return Err(Failure::transient("it asked us to wait".into()));
                }
                Some(_) => sleep(wait).await,
                None => _ = timeout(wait, closing.changed()).await,
            }
        }
    }
}

/// tokio's clock is paused in these, and leaps ahead whenever all tasks wait.
#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    /// Returns the seconds at which attempts were made, and whether one succeeded. `answer` gets the
    /// time of each, and shutdown begins at `closes_at` with a deadline of 5 s.
    fn attempts(
        answer: impl Fn(f64) -> Result<(), FailureKind>,
        closes_at: Option<u64>,
    ) -> (Vec<f64>, bool) {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(async {
            let (times, began, closing) =
                (RefCell::new(Vec::new()), Instant::now(), watch::Sender::new(None));
            let (mut watcher, closer) = (closing.subscribe(), closing.clone());
            tokio::spawn(async move {
                sleep(Duration::from_secs(closes_at?)).await;
                closer.send(Some((Instant::now(), Deadline::after(Duration::from_secs(5))))).ok()
            });
            let attempt = || async {
                let now = began.elapsed().as_secs_f64();
                times.borrow_mut().push(now);
                answer(now).map_err(|kind| Failure { kind, status: None, words: String::new() })
            };
            let is_sent = Retries::new(MINUTE).run(attempt, &mut watcher).await.is_ok();
            (times.into_inner(), is_sent)
        })
    }

    const AWAY: FailureKind = FailureKind::Transient { retry_after: None };

    fn hint(seconds: u64) -> FailureKind {
        FailureKind::Transient { retry_after: Some(Duration::from_secs(seconds)) }
    }

    #[test]
    fn pauses_double_from_a_tenth_of_a_second_to_five_until_a_minute_is_up() {
        let (times, is_sent) = attempts(|_| Err(AWAY), None);
        assert!(!is_sent);
        for (index, pair) in times.windows(2).enumerate() {
            let (pause, usual) = (pair[1] - pair[0], f64::min(0.1 * 2f64.powi(index as i32), 5.0));
            assert!(
                (usual * 0.5..=usual * 1.5 + 0.002).contains(&pause),
                "pause {index} was {pause}"
            );
        }
        assert!((60.0..67.6).contains(times.last().unwrap()), "{times:?}");
    }

    #[test]
    fn a_receiver_that_is_back_within_the_minute_gets_the_request() {
        for back_at in [0.05, 7.0, 30.0, 59.0] {
            let (times, is_sent) =
                attempts(|now| if now < back_at { Err(AWAY) } else { Ok(()) }, None);
            assert!(is_sent, "{times:?}");
        }
    }

    #[test]
    fn a_hint_is_waited_out_with_up_to_a_fifth_more_but_for_five_minutes_at_most() {
        for (hinted, least) in [(20, 20.0), (86_400, 300.0)] {
            let (times, _) =
                attempts(|now| if now == 0.0 { Err(hint(hinted)) } else { Ok(()) }, None);
            assert!((least..=least * 1.2 + 0.002).contains(&times[1]), "{times:?}");
        }
    }

    #[test]
    fn shutdown_tries_for_one_more_second_and_gives_up_on_a_hint_beyond_its_deadline() {
        let (times, _) = attempts(|_| Err(AWAY), Some(20));
        assert!((21.0..21.2).contains(times.last().unwrap()), "{times:?}");
        assert_eq!(attempts(|_| Err(hint(100)), Some(20)), (vec![0.0], false));
    }

    #[test]
    fn a_refusal_is_not_tried_again() {
        assert_eq!(attempts(|_| Err(FailureKind::Rejected), None), (vec![0.0], false));
    }
}
