//! The life of a replica: its load, what its device supervisor reports, its timeouts, and its unload.

use std::sync::Arc;
use std::time::Duration;

use super::state::{EngineSupervisor, LoadCaller, ReplicaEntry, ReplicaPhase};
use crate::actors::messages::{DeviceMsg, EngineMsg, ModelEvent};
use crate::collections::CollectSmall;
use crate::error::{Error, error};
use crate::process::log;
use crate::registry::{ActorHandle, ActorTimeout, Assignment, DeviceSession, ModelInfo, ModelSource, Replica};
use crate::scheduler::Promise;
use crate::telemetry::Trace;

fn new_entry(replica: Arc<Replica>, phase: ReplicaPhase) -> ReplicaEntry {
    ReplicaEntry {
        load_timeout: replica.options.timeout,
        replica,
        phase,
        source: None,
        caller: None,
        load_timer: None,
        last_device: None,
        loaded_bytes: None,
        excluded_devices: Vec::new(),
        stopping_actors: Vec::new(),
        draining: None,
    }
}

/// Loading.
impl EngineSupervisor {
    pub(super) fn load(&mut self, replica: Arc<Replica>, source: Arc<ModelSource>, span: Trace, loaded: Promise<()>) {
        // An unload from another thread may have overtaken this message.
        if let Some(reason) = replica.queue.close_reason() {
            return loaded.fulfil(Err(reason.clone()));
        }
        let id = replica.id;
        let load_timeout = replica.options.timeout;
        let entry = ReplicaEntry {
            source: Some(source),
            caller: Some(LoadCaller { loaded, span }),
            load_timer: Some(self.timer(load_timeout, EngineMsg::LoadTimeout { replica: id })),
            ..new_entry(replica, ReplicaPhase::Unplaced)
        };
        self.replicas.insert(id, Box::new(entry));
        self.place(id);
    }

    pub(super) fn register_chain(&mut self, replica: Arc<Replica>, registered: Promise<()>) {
        if let Some(reason) = replica.queue.close_reason() {
            return registered.fulfil(Err(reason.clone()));
        }
        self.replicas.insert(replica.id, Box::new(new_entry(replica, ReplicaPhase::Registered)));
        registered.fulfil(Ok(()));
    }

    pub(super) fn on_first_request(&mut self, id: u64) {
        let Some(entry) = self.replicas.get_mut(&id) else { return };
        if matches!(entry.phase, ReplicaPhase::Registered) {
            entry.phase = ReplicaPhase::Unplaced;
            self.place(id);
        }
    }

    pub(super) fn on_model_event(&mut self, assignment: &Assignment, event: ModelEvent) {
        let id = assignment.replica.id;
        let device = assignment.session.device.index;
        let is_current = |entry: &&mut Box<ReplicaEntry>| entry.assignment().is_some_and(|own| own.id == assignment.id);
        let Some(entry) = self.replicas.get_mut(&id).filter(is_current) else {
            // The assignment has been cancelled, but a loss still concerns the device's other replicas.
            if let ModelEvent::DeviceLost(cause) = event {
                self.on_device_lost(&assignment.session, &cause);
            }
            return;
        };
        match event {
            ModelEvent::Ready { bytes } => self.on_ready(assignment, bytes),
            ModelEvent::Described(info) => self.on_described(id, info),
            ModelEvent::Restarting { delay } => self.time_restart(id, delay),
            ModelEvent::Failed(cause) => self.give_up(id, cause),
            ModelEvent::CannotLoadHere(cause) => {
                entry.excluded_devices.push((device, cause.clone()));
                self.unassign(id, &cause);
                self.place(id);
            }
            ModelEvent::DeviceLost(cause) => {
                // A first load that loses a device might lose it again.
                if entry.last_device.is_none() {
                    entry.excluded_devices.push((device, cause.clone()));
                }
                self.on_device_lost(&assignment.session, &cause);
            }
        }
    }

    pub(super) fn on_load_timeout(&mut self, id: u64) {
        let cpu = self.cpu_index();
        let Some(entry) = self.replicas.get_mut(&id) else { return };
        if entry.load_timer.take_if(|timer| timer.is_due()).is_none() {
            return;
        }
        let cause = error!(DeadlineExceeded, "the load did not finish within {:?}", entry.load_timeout);
        let assignment = entry.assignment().cloned();
        let own_device = assignment.as_ref().map(|assignment| assignment.session.device.index);
        // A caller's time is up for all GPUs at once. A replica that is being reloaded may try the next one.
        let has_caller = entry.caller.is_some();
        for device in (0..=cpu).filter(|&device| Some(device) == own_device || (has_caller && device < cpu)) {
            entry.excluded_devices.push((device, cause.clone()));
        }

        let loading_actor = assignment.and_then(|assignment| assignment.actors().pop());
        self.unassign(id, &cause);
        if let Some(actor) = loading_actor {
            if actor.has_reached_device() && self.remembers_hangs(&actor.replica) {
                self.record_hang(&actor.session.device);
            }
            self.mark_stuck(&actor, &cause);
        }
        self.place(id);
    }

    /// Fails a first load. A replica that has no caller any more is marked as failed instead, and keeps its name.
    pub(super) fn give_up(&mut self, id: u64, cause: Error) {
        self.unassign(id, &cause);
        self.publish();
        let Some(entry) = self.replicas.get_mut(&id) else { return };
        if entry.caller.is_some() {
            self.begin_unload(id, cause, None);
            return;
        }
        entry.phase = ReplicaPhase::Failed;
        entry.source = None;
        entry.load_timer = None;
        let replica = &entry.replica;
        log!(error, model = replica.name(), "the model is given up: {cause}");
        replica.mark_failed(error!(ModelUnavailable, "model \"{}\" has failed: {cause}", replica.name()));
    }

    fn on_ready(&mut self, assignment: &Assignment, bytes: u64) {
        let Assignment { replica, session, .. } = assignment;
        let Some(entry) = self.replicas.get_mut(&replica.id) else { return };
        entry.last_device = Some(session.device.index);
        entry.loaded_bytes = Some(bytes);
        entry.load_timer = None;
        let caller = entry.caller.take();
        log!(info, model = replica.name(), device = session.device.id, "the model is ready");
        if let Some(LoadCaller { loaded, span }) = caller {
            drop(span);
            loaded.fulfil(Ok(()));
        }
    }

    /// A lazy model gives up its actor, and its first request brings another.
    fn on_described(&mut self, id: u64, info: Arc<ModelInfo>) {
        self.unassign(id, &error!(ModelUnavailable, "the model is not in use yet"));
        let Some(entry) = self.replicas.get_mut(&id) else { return };
        entry.phase = ReplicaPhase::Registered;
        entry.load_timer = None;
        entry.replica.mark_ready(info);
        let address = self.own_address.clone();
        let on_request = move || address.do_send(EngineMsg::FirstRequest { replica: id });
        entry.replica.queue.set_notifier(Some(Arc::new(on_request)));
        if let Some(caller) = entry.caller.take() {
            caller.loaded.fulfil(Ok(()));
        }
    }

    /// Gives a device supervisor's restart the same time as any other load, so that a hang in it leads to a fallback.
    fn time_restart(&mut self, id: u64, delay: Duration) {
        let Some(entry) = self.replicas.get(&id) else { return };
        let timer = self.timer(delay.saturating_add(entry.load_timeout), EngineMsg::LoadTimeout { replica: id });
        if let Some(entry) = self.replicas.get_mut(&id) {
            entry.load_timer = Some(timer);
        }
    }
}

/// Stopping actors.
impl EngineSupervisor {
    /// Takes every replica off a device that is lost.
    pub(super) fn unassign_all(&mut self, session: &DeviceSession, cause: &Error) {
        let assignments = self.replicas.values().filter_map(|entry| entry.assignment());
        let on_device = assignments.filter(|assignment| assignment.session.id == session.id);
        for id in on_device.map(|assignment| assignment.replica.id).collect_small::<Vec<_>>() {
            self.unassign(id, cause);
        }
    }

    /// Takes a replica off its device, if it is on one, and leaves it unplaced. Its actor finishes its batch and unloads.
    pub(super) fn unassign(&mut self, id: u64, cause: &Error) {
        let Some(entry) = self.replicas.get_mut(&id) else { return };
        let Some(assignment) = entry.assignment().cloned() else { return };
        entry.phase = ReplicaPhase::Unplaced;
        if entry.caller.is_none() {
            entry.load_timer = None;
        }
        let mut actors = assignment.cancel(cause);
        actors.retain(|actor| self.stuck_actors.iter().all(|stuck| stuck.id != actor.id));
        entry.stopping_actors.extend(actors);
        self.send_to_supervisor(&assignment.session, DeviceMsg::Unassign(assignment.clone()));
    }

    pub(super) fn on_actor_timeout(&mut self, actor: &Arc<ActorHandle>, timeout: ActorTimeout) {
        let device = &actor.session.device;
        let late = |what, limit: Duration| error!(DeviceLost, "{} did not {what} within {limit:?}", device.id);
        match timeout {
            ActorTimeout::Stalled(limit) => {
                let cause = late("answer", limit);
                self.on_device_lost(&actor.session, &cause);
                self.mark_stuck(actor, &cause);
            }
            ActorTimeout::NotStopped => self.mark_stuck(actor, &late("free the model", device.stall_limit)),
        }
    }

    /// Stops waiting for an actor that was asked to stop, and answers all calls that wait for it.
    pub(super) fn mark_stuck(&mut self, actor: &Arc<ActorHandle>, cause: &Error) {
        let replica = &actor.replica;
        if !actor.is_joined() && self.stuck_actors.iter().all(|stuck| stuck.id != actor.id) {
            self.stuck_actors.push(actor.clone());
            self.publish();
            if let Some(ReplicaPhase::Unloading(answers)) = self.replicas.get_mut(&replica.id).map(|it| &mut it.phase) {
                for (_, answer) in answers.iter_mut().filter(|(_, answer)| answer.is_ok()) {
                    *answer =
                        Err(error!(DeadlineExceeded, "the memory of \"{}\" is not free: {cause}", replica.name()));
                }
            }
            log!(
                warn,
                model = replica.name(),
                "a thread is stuck, and what it holds is leaked until it returns: {cause}"
            );
        }
        actor.fail_requests(cause);
        self.stop_waiting_for(actor);
    }

    pub(super) fn on_actor_joined(&mut self, actor: &ActorHandle) {
        self.stuck_actors.retain(|stuck| stuck.id != actor.id);
        self.stop_waiting_for(actor);
    }

    fn stop_waiting_for(&mut self, actor: &ActorHandle) {
        if let Some(entry) = self.replicas.get_mut(&actor.replica.id) {
            entry.stopping_actors.retain(|stopping| stopping.id != actor.id);
        }
        self.finish_unload_if_done(actor.replica.id);
    }
}

/// Unloading.
impl EngineSupervisor {
    pub(super) fn unload(&mut self, id: u64, unloaded: Promise<()>) {
        let Some(entry) = self.replicas.get(&id) else { return unloaded.fulfil(Ok(())) };
        let reason = error!(ModelUnavailable, "model \"{}\" was unloaded", entry.replica.name());
        self.begin_unload(id, reason, Some(unloaded));
    }

    /// The thread that answers the last request only sends a message, and the unload happens here.
    pub(super) fn unload_when_drained(&mut self, id: u64, unloaded: Promise<()>) {
        let Some(entry) = self.replicas.get_mut(&id) else { return unloaded.fulfil(Ok(())) };
        if matches!(entry.phase, ReplicaPhase::Unloading(_)) {
            return self.unload(id, unloaded);
        }
        entry.draining = Some(unloaded);
        let address = self.own_address.clone();
        let Replica { queue, sequences, options, .. } = &*entry.replica;
        let queue = queue.clone();
        // The queue must take the steps of open sequences until those have ended.
        let retire_queue = move || queue.retire(Arc::new(move || address.do_send(EngineMsg::Drained { replica: id })));
        sequences.retire(&self.engine.deadlines, options.sequences.drain_timeout, Box::new(retire_queue));
    }

    pub(super) fn on_drained(&mut self, id: u64) {
        if let Some(unloaded) = self.replicas.get_mut(&id).and_then(|entry| entry.draining.take()) {
            self.unload(id, unloaded);
        }
    }

    /// Takes a replica out of the engine. Its load and its waiting requests get `reason`. Returns their number.
    pub(super) fn begin_unload(&mut self, id: u64, reason: Error, unloaded: Option<Promise<()>>) -> usize {
        self.unassign(id, &reason);
        let Some(entry) = self.replicas.get_mut(&id) else { return 0 };
        self.engine.names.release(&entry.replica);
        let refused = entry.replica.close(reason.clone());
        let mut answers = match &mut entry.phase {
            ReplicaPhase::Unloading(answers) => std::mem::take(answers),
            _ => Vec::new(),
        };
        if let Some(caller) = entry.caller.take() {
            answers.push((caller.loaded, Err(reason)));
        }
        for unloaded in [entry.draining.take(), unloaded].into_iter().flatten() {
            answers.push((unloaded, Ok(())));
        }
        entry.phase = ReplicaPhase::Unloading(answers);
        entry.source = None;
        entry.load_timer = None;
        self.finish_unload_if_done(id);
        refused
    }

    fn finish_unload_if_done(&mut self, id: u64) {
        let Some(entry) = self.replicas.get_mut(&id).filter(|entry| entry.stopping_actors.is_empty()) else { return };
        let ReplicaPhase::Unloading(answers) = &mut entry.phase else { return };
        let answers = std::mem::take(answers);
        self.replicas.remove(&id);
        self.publish();
        for (promise, answer) in answers {
            promise.fulfil(answer);
        }
    }
}
