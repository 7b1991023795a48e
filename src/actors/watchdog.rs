//! The actor that fires every deadline. It never calls a driver, and with no deadline set it never wakes.

use std::sync::Arc;
use std::time::Instant;

use actix::{Actor, AsyncContext, Context, Handler, SpawnHandle};

use super::messages::CheckDeadlines;
use super::threads::Thread;
use crate::backend::Diagnostics;
use crate::error::Result;
use crate::scheduler::Deadlines;

pub struct Watchdog {
    deadlines: Deadlines,
    next_check: Option<SpawnHandle>,
}

impl Watchdog {
    pub fn spawn(deadlines: &Deadlines, diagnostics: &Diagnostics) -> Result<Thread> {
        let watchdog = Self { deadlines: deadlines.clone(), next_check: None };
        let (thread, address) = Thread::spawn_actor("watchdog", diagnostics, || watchdog)?;
        deadlines.set_watchdog(Arc::new(move || address.do_send(CheckDeadlines)));
        Ok(thread)
    }
}

impl Actor for Watchdog {
    type Context = Context<Self>;
}

impl Handler<CheckDeadlines> for Watchdog {
    type Result = ();

    fn handle(&mut self, _: CheckDeadlines, context: &mut Context<Self>) {
        let next_deadline = self.deadlines.fire_due();
        if let Some(check) = self.next_check.take() {
            context.cancel_future(check);
        }
        if let Some(time) = next_deadline {
            self.next_check =
                Some(context.notify_later(CheckDeadlines, time.saturating_duration_since(Instant::now())));
        }
    }
}
