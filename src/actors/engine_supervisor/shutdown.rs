//! Shutting down: refuse requests, unload the replicas, destroy the devices, and report.
//!
//! The device supervisors keep that order by themselves. The report does not wait for a thread that is known to be stuck,
//! nor past the deadline for any other. The engine supervisor stays until it has joined them all.

use std::sync::Arc;
use std::time::Duration;

use super::state::{EngineSupervisor, PendingShutdown};
use crate::actors::messages::EngineMsg;
use crate::collections::CollectSmall;
use crate::registry::Replica;
use crate::scheduler::engine_stopped;
use crate::stats::{Health, ShutdownReport};

/// How long a run may go on once the shutdown has begun.
const RUN_GRACE: Duration = Duration::from_millis(100);

impl EngineSupervisor {
    pub(super) fn begin_shutdown(&mut self) {
        self.start = None;
        let all: Vec<_> = self.replicas.values().map(|entry| entry.replica.clone()).collect_small();
        let mut loaded = all.clone();
        loaded.retain(|replica| replica.info().is_some() && replica.queue.close_reason().is_none());
        let mut report =
            ShutdownReport { models: loaded.len(), freed_bytes: held_bytes(&loaded), ..Default::default() };
        for replica in all {
            report.refused_requests += self.begin_unload(replica.id, engine_stopped(), None);
        }
        for index in 0..self.devices.len() {
            let device = &mut self.devices[index];
            device.record.health = Health::Stopped;
            device.rebuild_timer = None;
            if let Some(session) = device.record.session.take() {
                self.close_session(&session);
            }
        }
        let timeout = self.engine.options.shutdown_timeout;
        let timer = Some(self.timer(timeout, EngineMsg::ShutdownTimeout));
        let _run_timer = self.timer(RUN_GRACE.min(timeout / 2), EngineMsg::StopRuns);
        self.shutdown = Some(PendingShutdown { report, replicas: loaded, timer, _run_timer });
    }

    pub(super) fn on_shutdown_timeout(&mut self) {
        let mut actors = Vec::new();
        for entry in self.replicas.values() {
            actors.extend_from_slice(&entry.stopping_actors);
        }
        for actor in actors {
            self.mark_stuck(&actor, &engine_stopped());
        }
        for supervisor in &mut self.supervisors {
            supervisor.is_overdue = true;
        }
        for task in &mut self.tasks {
            task.is_overdue = true;
        }
    }

    /// Sends the report once there is nothing left to wait for. Returns whether every thread has been joined too.
    pub(super) fn advance_shutdown(&mut self) -> bool {
        if self.shutdown.is_none() || !self.replicas.is_empty() {
            return false;
        }
        let waits_for_device = self.supervisors.iter().any(|entry| !entry.is_overdue && !self.has_stuck_child(entry));
        let waits_for_task = self.tasks.iter().any(|task| !task.is_overdue);
        if !waits_for_device && !waits_for_task {
            self.send_report_once();
        }
        self.supervisors.is_empty() && self.tasks.is_empty()
    }

    fn send_report_once(&mut self) {
        let Some(PendingShutdown { report, replicas, timer, .. }) = &mut self.shutdown else { return };
        if timer.take().is_none() {
            return;
        }
        let leaked_bytes = held_bytes(&std::mem::take(replicas));
        report.freed_bytes = report.freed_bytes.saturating_sub(leaked_bytes);
        report.stuck_threads = self.stuck_threads;
        let _ = self.report.send(report.clone());
    }
}

fn held_bytes(replicas: &[Arc<Replica>]) -> u64 {
    replicas.iter().map(|replica| replica.stats()).map(|stats| stats.weight_bytes + stats.working_bytes).sum()
}
