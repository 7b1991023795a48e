//! The control plane, as the public handles use it: start, load, unload and shut down. Requests do not pass through here.

use std::sync::Arc;

use super::engine_state::{EngineState, ModelNames, PublishedState, ShutdownState};
use super::messages::EngineMsg;
use super::root_thread::run_root;
use super::state_charge::StateCharge;
use super::threads::spawn_uncounted;
use crate::backend::Diagnostics;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::options::{EngineOptions, ModelOptions, SpecSource};
use crate::process::{self, EnginePhase, Lifecycle};
use crate::registry::{DeviceRecord, GpuSource, ModelSource, Replica, may_use_adapter};
use crate::scheduler::{Deadlines, Promise};
use crate::stats::{EngineStats, ShutdownReport};
use crate::telemetry::Trace;

/// No method waits for an actor.
pub struct ControlHandle {
    state: Arc<EngineState>,
    pub lifecycle: Arc<Lifecycle>,
}

impl ControlHandle {
    /// Starts an engine's threads. `started` is fulfilled once every device has opened, failed or run out of time.
    pub(crate) fn start(
        options: EngineOptions,
        diagnostics: Arc<Diagnostics>,
        gpus: GpuSource,
        names: Arc<dyn ModelNames>,
        started: Promise<()>,
    ) -> Result<Self> {
        let lifecycle = Arc::new(Lifecycle::new(options.shutdown_timeout));
        process::register_engine(&lifecycle)?;
        let state = EngineState::new(options, diagnostics, gpus, names);
        let control = Self { state: state.clone(), lifecycle: lifecycle.clone() };
        let root_thread = spawn_uncounted("root", Box::new(move || run_root(state, &lifecycle, started)));
        let root_thread = root_thread.inspect_err(|_| control.lifecycle.advance(EnginePhase::Finished))?;
        control.lifecycle.set_root_thread(root_thread);
        Ok(control)
    }

    pub fn deadlines(&self) -> &Deadlines {
        &self.state.deadlines
    }

    pub fn empty_state_charge(&self) -> StateCharge {
        StateCharge::empty(&self.state)
    }

    /// The number of replicas that a model gets: as many as it asks for, but at most one for each GPU that it may use.
    pub(crate) fn replica_count(&self, options: &ModelOptions) -> usize {
        let published = self.state.published.lock();
        let adapters = published.devices.iter().filter_map(|device| device.info.adapter.as_ref());
        let usable = adapters.filter(|adapter| may_use_adapter(&options.device, adapter)).count();
        options.replicas.min(usable).max(1)
    }

    /// Fulfils `loaded` once each of the `replicas` has loaded or failed.
    pub(crate) fn load(&self, replicas: &[Arc<Replica>], source: SpecSource, loaded: Promise<()>) {
        if let (SpecSource::Chain(_), [replica]) = (&source, replicas) {
            return self.send(EngineMsg::RegisterChain { replica: replica.clone(), registered: loaded });
        }
        let source = ModelSource::new(source);
        let count = replicas.len();
        for (replica, loaded) in replicas.iter().zip(loaded.split(count)) {
            let wanted = replica.options.replicas;
            if count < wanted {
                replica.note_fallback(format!("it has {count} of {wanted} replicas, for want of GPUs"));
            }
            let span = Trace::new(tracing::info_span!("load", model = replica.name()));
            self.send(EngineMsg::Load { replica: replica.clone(), source: source.clone(), span, loaded });
        }
    }

    /// Fulfils `unloaded` once the memory of all `replicas` is free.
    pub fn unload(&self, replicas: &[Arc<Replica>], unloaded: Promise<()>) {
        for (replica, unloaded) in replicas.iter().zip(unloaded.split(replicas.len())) {
            self.send(EngineMsg::Unload { replica: replica.id, unloaded });
        }
    }

    /// As [`unload`](Self::unload), but each replica first answers the requests that it has.
    pub fn unload_when_drained(&self, replicas: &[Arc<Replica>], unloaded: Promise<()>) {
        for (replica, unloaded) in replicas.iter().zip(unloaded.split(replicas.len())) {
            self.send(EngineMsg::UnloadWhenDrained { replica: replica.id, unloaded });
        }
    }

    pub fn shut_down(&self, stopped: Promise<ShutdownReport>) {
        match &mut *self.state.shutdown.lock() {
            ShutdownState::Pending(waiters) => waiters.push(stopped),
            ShutdownState::Reported(report) => stopped.fulfil(Ok(report.clone())),
        }
        self.lifecycle.advance(EnginePhase::Stopping);
    }

    /// The statistics of the engine and its devices. The caller adds the models and the health.
    pub fn stats(&self) -> EngineStats {
        let PublishedState { devices, passed_over, stuck_threads } = self.state.published.lock().clone();
        EngineStats {
            devices: devices.iter().map(DeviceRecord::stats).collect_small(),
            passed_over,
            parked_bytes: self.state.parked.bytes_in_memory(),
            spilled_bytes: self.state.parked.spill.bytes(),
            stuck_threads,
            ..EngineStats::default()
        }
    }

    pub fn forget_hangs(&self) -> Result<()> {
        self.state.hang_cache.clear()
    }

    /// Once the engine is stopping, the message is dropped outside the lock, and its promise answers `Stopped`.
    fn send(&self, message: EngineMsg) {
        if let Some(supervisor) = &*self.state.supervisor.lock() {
            supervisor.do_send(message);
        }
    }
}

#[cfg(any(feature = "pictures", feature = "text"))]
impl ControlHandle {
    pub fn task_workers(&self) -> &Arc<super::task_workers::TaskWorkers> {
        &self.state.task_workers
    }

    pub fn cpu_pool(&self) -> &crate::cpu::CpuPool {
        &self.state.cpu_pool
    }
}
