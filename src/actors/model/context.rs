//! What a device supervisor gives to each of its model actors.

use std::sync::Arc;

use actix::Recipient;

use crate::actors::engine_state::EngineState;
use crate::actors::messages::{ChildEvent, DeviceMsg};
use crate::backend::Device;
use crate::error::{Error, ErrorKind};
use crate::registry::{ActorHandle, DeviceInfo, Replica};
use crate::residency::MemoryArbiter;
use crate::scheduler::{DeviceActivity, DeviceGate};

/// An open device, and the state by which its models share it. The supervisor keeps its own clone until every actor has
/// been joined, so the device is destroyed on the supervisor's thread.
#[derive(Clone)]
pub struct DeviceLease {
    pub device: Arc<dyn Device>,
    pub arbiter: Arc<MemoryArbiter>,
    pub gate: Arc<DeviceGate>,
    pub activity: Arc<DeviceActivity>,
}

pub struct ModelActorContext {
    pub handle: Arc<ActorHandle>,
    pub lease: DeviceLease,
    pub engine: Arc<EngineState>,
    pub supervisor: Recipient<DeviceMsg>,
}

impl ModelActorContext {
    pub fn replica(&self) -> &Replica {
        &self.handle.replica
    }

    pub fn device_info(&self) -> &DeviceInfo {
        &self.handle.session.device
    }

    pub fn report(&self, event: ChildEvent) {
        self.supervisor.do_send(DeviceMsg::Child { actor: self.handle.id, event });
    }

    /// Reports that the actor can serve no more. This comes before any answer, so that health never lags behind an error.
    pub fn fail(&self, cause: &Error) {
        self.handle.request_stop(cause);
        self.report(ChildEvent::Failed(cause.clone()));
    }

    /// Makes `error` a `DeviceLost` if the device is lost, whatever the back end called it.
    pub fn classify(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::DeviceLost && !self.lease.device.status().lost {
            return error;
        }
        self.handle.session.mark_lost();
        Error::new(ErrorKind::DeviceLost, error.to_string())
    }
}
