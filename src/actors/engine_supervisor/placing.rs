//! Placing a replica on the best device that is left to it, with fallback to another GPU or to the CPU.

use std::sync::Arc;

use tracing::Span;

use super::state::{EngineSupervisor, ReplicaEntry, ReplicaPhase};
use crate::actors::messages::{DeviceMsg, EngineMsg, LoadMode};
use crate::collections::CollectSmall;
use crate::error::{Error, error};
use crate::options::{DeviceChoice, LOAD_TIMEOUT};
use crate::registry::{
    Assignment, DeviceSession, GpuCandidate, GpuChoice, KNOWN_TO_HANG, Replica, choose_gpu, may_use_adapter,
    may_use_cpu,
};
use crate::stats::Health;
use crate::telemetry::Trace;

impl EngineSupervisor {
    pub(super) fn place_all_unplaced(&mut self) {
        let unplaced = self.replicas.values().filter(|entry| matches!(entry.phase, ReplicaPhase::Unplaced));
        for id in unplaced.map(|entry| entry.replica.id).collect_small::<Vec<_>>() {
            self.place(id);
        }
    }

    /// Assigns an unplaced replica to a device. Failing that, the replica waits for a rebuild, or is given up.
    pub(super) fn place(&mut self, id: u64) {
        let Some(entry) = self.replicas.get(&id) else { return };
        let mut obstacles = Vec::new();
        let candidates = self.gpu_candidates(entry, &mut obstacles);
        let index = match choose_gpu(&candidates, entry.last_device) {
            GpuChoice::Device(index) => index,
            GpuChoice::Wait => return,
            GpuChoice::NoGpu if self.can_fall_back_to_cpu(entry, &mut obstacles) => self.cpu_index(),
            GpuChoice::NoGpu => return self.give_up(id, combine(&obstacles)),
        };
        let record = &self.devices[index].record;
        let Some(session) = record.session.clone().filter(|_| record.health == Health::Ready) else { return };
        for obstacle in &obstacles {
            entry.replica.note_fallback(format!("placed on {} because {obstacle}", session.device.id));
        }
        let expected_gpu = self.devices.len() > 1 || entry.replica.options.cpu_fallback == Some(true);
        let is_cpu_fallback = index == self.cpu_index() && !obstacles.is_empty() && expected_gpu;
        self.assign(id, session, is_cpu_fallback);
    }

    pub(super) fn remembers_hangs(&self, replica: &Replica) -> bool {
        replica.options.remember_hangs.unwrap_or(self.engine.options.remember_hangs)
    }

    fn assign(&mut self, id: u64, session: Arc<DeviceSession>, is_cpu_fallback: bool) {
        // The replica may answer requests before this supervisor handles its next message.
        self.publish();
        let Some(entry) = self.replicas.get(&id) else { return };
        let Some(source) = entry.source.clone() else { return };
        let options = &entry.replica.options;
        // A timeout that is there to catch a hanging driver would be too short for a load on the CPU.
        let timeout = if is_cpu_fallback { options.timeout.max(LOAD_TIMEOUT) } else { options.timeout };
        // Otherwise a caller's time runs on from one GPU to the next.
        let needs_timer = is_cpu_fallback || entry.load_timer.is_none();
        let timer = needs_timer.then(|| self.timer(timeout, EngineMsg::LoadTimeout { replica: id }));

        let assignment = Assignment::new(entry.replica.clone(), session.clone(), source);
        let message = DeviceMsg::Assign {
            assignment: assignment.clone(),
            mode: if options.lazy && entry.caller.is_some() { LoadMode::DescribeOnly } else { LoadMode::Full },
            span: entry.caller.as_ref().map_or_else(|| Trace::new(Span::none()), |caller| caller.span.clone()),
            has_served: entry.last_device.is_some(),
        };
        self.send_to_supervisor(&session, message);

        let Some(entry) = self.replicas.get_mut(&id) else { return };
        entry.phase = ReplicaPhase::Assigned(assignment);
        if timer.is_some() {
            entry.load_timer = timer;
            entry.load_timeout = timeout;
        }
    }

    /// The GPUs that a replica can use. Adds to `obstacles` why it cannot use others that its options allow.
    fn gpu_candidates(&self, entry: &ReplicaEntry, obstacles: &mut Vec<Error>) -> Vec<GpuCandidate> {
        let mut candidates = Vec::new();
        for device in self.devices.iter().filter(|device| device.has_opened) {
            let info = &device.record.info;
            if !info.adapter.as_ref().is_some_and(|adapter| may_use_adapter(&entry.replica.options.device, adapter)) {
                continue;
            }
            match self.obstacle(entry, info.index) {
                Some(obstacle) => obstacles.push(obstacle),
                None => candidates.push(self.gpu_candidate(&entry.replica, info.index)),
            }
        }
        candidates
    }

    fn gpu_candidate(&self, replica: &Replica, device: usize) -> GpuCandidate {
        let record = &self.devices[device].record;
        let capacity = record.session.as_ref().and_then(|session| session.status().capacity_bytes).unwrap_or_default();
        let is_ready = record.health == Health::Ready;
        let mut candidate = GpuCandidate { device, is_ready, models: 0, replicas: 0, free_bytes: capacity.into() };
        for other in self.replicas.values() {
            if other.assignment().is_some_and(|assignment| assignment.session.device.index == device) {
                candidate.models += 1;
                candidate.replicas += usize::from(other.replica.version_id == replica.version_id);
                // Parked models count too, and one that is still loading is assumed to be large.
                candidate.free_bytes -= i128::from(other.loaded_bytes.unwrap_or(capacity / 16));
            }
        }
        candidate
    }

    /// Says whether a replica that has no GPU goes to the CPU. Completes the `obstacles` that are reported either way.
    fn can_fall_back_to_cpu(&self, entry: &ReplicaEntry, obstacles: &mut Vec<Error>) -> bool {
        let options = &entry.replica.options;
        let engine_choices = self.engine.options.choices();
        let is_cpu_only_engine = engine_choices.iter().all(|choice| *choice == DeviceChoice::Cpu);
        let wants_cpu =
            options.device == DeviceChoice::Cpu || (options.device == DeviceChoice::Auto && is_cpu_only_engine);
        if obstacles.is_empty() && !wants_cpu {
            obstacles.push(self.no_such_device(&options.device));
        }
        if !may_use_cpu(&options.device, options.cpu_fallback, engine_choices) {
            return false;
        }
        let Some(obstacle) = self.obstacle(entry, self.cpu_index()) else { return true };
        obstacles.push(obstacle);
        false
    }

    /// Why a replica cannot use a device, if it cannot.
    fn obstacle(&self, entry: &ReplicaEntry, device: usize) -> Option<Error> {
        let record = &self.devices[device].record;
        let has_hung = record.info.adapter.as_ref().is_some_and(|adapter| self.engine.hang_cache.contains(adapter));
        let obstacle = if let Some((_, cause)) = entry.excluded_devices.iter().find(|(index, _)| *index == device) {
            cause.clone()
        } else if record.health == Health::Failed {
            error!(DeviceUnavailable, "it kept failing: {}", record.last_failure.as_deref().unwrap_or_default())
        } else if has_hung && self.remembers_hangs(&entry.replica) && entry.last_device != Some(device) {
            error!(DeviceUnavailable, "{KNOWN_TO_HANG}")
        } else {
            return None;
        };
        Some(obstacle.context(&record.info.id))
    }

    fn no_such_device(&self, choice: &DeviceChoice) -> Error {
        let wanted = if choice.is_named() { format!("device {choice}") } else { "GPU".into() };
        match self.reasons_passed_over().as_str() {
            "" => error!(DeviceUnavailable, "the engine has no {wanted}"),
            reasons => error!(DeviceUnavailable, "the engine has no {wanted} ({reasons})"),
        }
    }
}

/// One error that names every obstacle, and has the kind of the last.
fn combine(obstacles: &[Error]) -> Error {
    let Some(last) = obstacles.last() else { return error!(DeviceUnavailable, "no device can take the model") };
    Error::new(last.kind(), obstacles.iter().map(Error::to_string).collect_small::<Vec<_>>().join("; "))
}
