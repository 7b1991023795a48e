//! Retries with exponential backoff and jitter.

use std::time::{Duration, Instant};

use crate::error::{Error, Result, error};

/// The wait before the first retry. The wait doubles with each retry, up to [`MAX_DELAY`].
const FIRST_DELAY: Duration = Duration::from_millis(250);
const MAX_DELAY: Duration = Duration::from_secs(8);
/// The longest wait that a server may ask for. The hub counts requests in windows of this length.
const MAX_REQUESTED_DELAY: Duration = Duration::from_secs(300);

/// The outcome of one try.
pub type Attempt<T> = std::result::Result<T, AttemptError>;

pub enum AttemptError {
    /// Another try would fail in the same way.
    Permanent(Error),
    /// Another try may succeed. The server may have said how long to wait first.
    Transient { error: Error, retry_after: Option<Duration> },
}

impl AttemptError {
    pub fn transient(error: Error) -> Self {
        Self::Transient { error, retry_after: None }
    }
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

/// Exponential backoff for the tries of one request.
pub struct RetryBackoff {
    max_retries: u32,
    retries: u32,
    deadline: Option<Instant>,
}

impl RetryBackoff {
    pub fn new(max_retries: u32) -> Self {
        Self { max_retries, retries: 0, deadline: None }
    }

    /// Starts no retry later than `time` from now.
    pub fn within(self, time: Duration) -> Self {
        Self { deadline: Some(Instant::now() + time), ..self }
    }

    /// Forgets the failures so far, because the last try made progress.
    pub fn reset(&mut self) {
        self.retries = 0;
    }

    pub fn run<T>(mut self, mut attempt: impl FnMut() -> Attempt<T>) -> Result<T> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => self.wait(failure)?,
            }
        }
    }

    /// Sleeps until the next try is due, or returns the error of `failure` if there is to be none.
    pub fn wait(&mut self, failure: AttemptError) -> Result<()> {
        let (error, retry_after) = match failure {
            AttemptError::Permanent(error) => return Err(error),
            AttemptError::Transient { error, retry_after } => (error, retry_after.unwrap_or_default()),
        };
        if retry_after > MAX_REQUESTED_DELAY {
            return Err(error!(Io, "{error}, and asks for a wait of {} s", retry_after.as_secs()));
        }
        let delay = self.delay(retry_after);
        if self.retries >= self.max_retries || self.deadline.is_some_and(|deadline| Instant::now() + delay > deadline) {
            return Err(error);
        }
        tracing::warn!("{error}; trying again in {:.1} s", delay.as_secs_f64());
        self.retries += 1;
        std::thread::sleep(delay);
        Ok(())
    }

    /// Jitter of up to a quarter keeps servers that started together from retrying together.
    fn delay(&self, retry_after: Duration) -> Duration {
        let backoff = FIRST_DELAY.saturating_mul(2_u32.saturating_pow(self.retries)).min(MAX_DELAY);
        backoff.max(retry_after) + backoff.mul_f64(fastrand::f64() / 4.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_a_limit_and_are_never_shorter_than_the_server_asks() {
        for (retries, asked, least) in [(0, 0, 0.25), (3, 0, 2.0), (u32::MAX, 0, 8.0), (0, 60, 60.0), (4, 1, 4.0)] {
            let delay =
                RetryBackoff { retries, ..RetryBackoff::new(0) }.delay(Duration::from_secs(asked)).as_secs_f64();
            assert!((least..=least * 1.25).contains(&delay), "{delay} s after {retries} retries");
        }
    }
}
