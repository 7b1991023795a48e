//! The limits on a request while it arrives: its pace, and the memory of all such requests together.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use super::failure::{Failure, Result, failure, require};
use super::front::Front;

/// Bytes a second.
const SLOWEST: u64 = 16 << 10;

pub struct Intake {
    front: Front,
    received: usize,
    /// Each byte puts it off a little, but never to more than the client timeout from now.
    deadline: Instant,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Intake {
    pub fn new(front: &Front) -> Self {
        let deadline = Instant::now() + front.settings.client_timeout;
        Self { front: front.clone(), received: 0, deadline, timer: None }
    }

    pub fn received(&self) -> usize {
        self.received
    }

    pub fn receive(&mut self, bytes: usize) -> Result<()> {
        let (settings, earned) = (&self.front.settings, Duration::from_micros(bytes as u64 * 1_000_000 / SLOWEST));
        self.deadline = (self.deadline + earned).min(Instant::now() + settings.client_timeout);
        self.received += bytes;
        let all = self.front.incoming.fetch_add(bytes, Relaxed) + bytes;
        let has_room = all <= settings.max_incoming.max(self.received);
        require!(has_room, Unavailable, "too many large requests are arriving at once; try again");
        Ok(())
    }

    /// For when there is nothing to read.
    pub fn poll_timeout(&mut self, context: &mut Context<'_>) -> Poll<Failure> {
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(self.deadline)));
        if timer.deadline() != self.deadline {
            timer.as_mut().reset(self.deadline);
        }
        let received = self.received;
        timer.as_mut().poll(context).map(|()| failure!(TooSlow, "the request is too slow: {received} bytes have come"))
    }
}

impl Drop for Intake {
    fn drop(&mut self) {
        self.front.incoming.fetch_sub(self.received, Relaxed);
    }
}
