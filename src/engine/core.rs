//! What every handle keeps alive. When the last handle is dropped, the engine shuts down.

use std::sync::Arc;
use std::time::Instant;

use super::pending::Pending;
use super::rollout::Rollout;
use super::route::Route;
use super::route_table::RouteTable;
use crate::actors::{ControlHandle, on_engine_thread};
use crate::error::Result;
use crate::process::{self, EnginePhase, OwnerProcess};
use crate::scheduler::engine_stopped;

/// The actors hold no reference to this.
pub struct EngineCore {
    pub owner: OwnerProcess,
    pub control: Arc<ControlHandle>,
    pub routes: Arc<RouteTable>,
}

impl EngineCore {
    /// Starts a call, unless this is a forked child. `start` returns the future of the call's answer.
    pub fn call<T, F>(self: &Arc<Self>, start: impl FnOnce(&Arc<Self>) -> Result<F>) -> Pending<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let started = self.owner.check().and_then(|()| start(self));
        Pending::new(self.owner, async move { started?.await })
    }

    pub fn check_running(&self) -> Result<()> {
        if self.control.lifecycle.phase() == EnginePhase::Running { Ok(()) } else { Err(engine_stopped()) }
    }

    pub fn rollout(&self, route: Arc<Route>) -> Rollout {
        Rollout { control: self.control.clone(), routes: self.routes.clone(), route }
    }
}

impl Drop for EngineCore {
    fn drop(&mut self) {
        if self.owner.is_forked() {
            // Dropping them would take locks, which may have been held at the fork.
            std::mem::forget(self.control.clone());
            std::mem::forget(self.routes.clone());
            return;
        }
        self.control.lifecycle.advance(EnginePhase::Stopping);
        if !on_engine_thread() && !process::exiting() {
            self.control.lifecycle.wait_for(EnginePhase::Reported, Instant::now());
            process::forget_finished_engines();
        }
    }
}
