//! Shutting down: refuse and answer requests, unload the models, destroy the devices, and report.
//!
//! The supervisors keep that order by themselves. The report does not wait for a thread that is known to be stuck,
//! nor past the deadline for any other; but the director stays until it has joined them all.

use std::sync::Arc;

use super::{Director, Event};
use crate::actors::hosted::Hosted;
use crate::actors::stopped;
use crate::actors::watchdog::Alarm;
use crate::stats::{Health, ShutdownReport};

pub struct Stopping {
    pub report: ShutdownReport,
    /// The models that were loaded.
    models: Vec<Arc<Hosted>>,
    /// `None` once the report has been sent.
    deadline: Option<Alarm>,
}

impl Director {
    pub(super) fn stop(&mut self) {
        self.starting = None;
        let all: Vec<_> = self.tenants.values().map(|tenant| tenant.model.clone()).collect();
        let is_loaded = |model: &&Arc<Hosted>| model.description().is_some() && model.queue.closed().is_none();
        let models: Vec<_> = all.iter().filter(is_loaded).cloned().collect();
        let mut report = ShutdownReport { models: models.len(), freed_bytes: bytes(&models), ..Default::default() };
        for model in all {
            report.refused_requests += self.end(model.serial, stopped(), None);
        }
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            slot.record.health = Health::Stopped;
            slot.reopen = None;
            if let Some(generation) = slot.record.generation.take() {
                self.close(&generation);
            }
        }
        let deadline = Some(self.alarm(self.shared.settings.shutdown_timeout, Event::StopDue));
        self.stopping = Some(Stopping { report, models, deadline });
    }

    pub(super) fn stop_due(&mut self) {
        let leaving = self.tenants.values().flat_map(|tenant| &tenant.leaving);
        for instance in leaving.map(|(instance, _)| instance.clone()).collect::<Vec<_>>() {
            self.write_off(&instance, &stopped());
        }
        self.posts.values_mut().for_each(|post| post.overdue = true);
        self.errands.values_mut().for_each(|errand| errand.overdue = true);
    }

    /// Sends the report once there is nothing left to wait for. Says whether every thread has been joined too.
    pub(super) fn advance_stop(&mut self) -> bool {
        if self.stopping.is_none() || !self.tenants.is_empty() {
            return false;
        }
        let closing = self.posts.iter().any(|(&serial, post)| !post.overdue && !self.is_held_up(serial));
        let busy = self.errands.values().any(|errand| !errand.overdue);
        if let Some(Stopping { report, models, deadline }) = self.stopping.as_mut().filter(|_| !closing && !busy)
            && deadline.take().is_some()
        {
            report.freed_bytes = report.freed_bytes.saturating_sub(bytes(&std::mem::take(models)));
            report.stuck_threads = self.stuck_threads;
            let _ = self.report.send(report.clone());
        }
        self.posts.is_empty() && self.errands.is_empty()
    }
}

/// The memory that `models` hold.
fn bytes(models: &[Arc<Hosted>]) -> u64 {
    models.iter().map(|model| model.stats()).map(|stats| stats.weight_bytes + stats.working_bytes).sum()
}
