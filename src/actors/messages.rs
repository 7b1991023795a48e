//! Every message that an actor receives.
//!
//! No message has a result, because an actor that waited for another could get stuck along with it. A timer may have been
//! cancelled while its message was on the way, so the handler of a timeout checks that it is still due.

use std::sync::Arc;
use std::time::Duration;

use actix::Message;

use crate::device::Adapter;
use crate::error::{Error, Result};
use crate::registry::{ActorHandle, ActorTimeout, Assignment, ModelInfo, ModelSource, Placement, Replica};
use crate::scheduler::Promise;
use crate::telemetry::Trace;

/// To the engine supervisor.
pub enum EngineMsg {
    // From the handles and the root thread.
    Start {
        started: Promise<()>,
    },
    Load {
        replica: Arc<Replica>,
        source: Arc<ModelSource>,
        span: Trace,
        loaded: Promise<()>,
    },
    /// A chain needs no device, but is drained, unloaded and shut down as any replica is.
    RegisterChain {
        replica: Arc<Replica>,
        registered: Promise<()>,
    },
    Unload {
        replica: u64,
        unloaded: Promise<()>,
    },
    /// Turn new requests away, and unload the replica once the others have their answers.
    UnloadWhenDrained {
        replica: u64,
        unloaded: Promise<()>,
    },
    Stop,

    // From the queues.
    /// A lazy model has its first request.
    FirstRequest {
        replica: u64,
    },
    Drained {
        replica: u64,
    },

    // From the device supervisors.
    Device {
        session: u64,
        event: DeviceEvent,
    },
    Model {
        assignment: Arc<Assignment>,
        event: ModelEvent,
    },
    ActorJoined(Arc<ActorHandle>),

    // From the watchdog.
    ListingTimeout,
    LoadTimeout {
        replica: u64,
    },
    ActorTimeout {
        actor: Arc<ActorHandle>,
        timeout: ActorTimeout,
    },
    /// A device has not opened, or not closed, in time.
    SupervisorTimeout {
        session: u64,
    },
    /// The back-off after the loss of a device is over.
    Rebuild {
        device: usize,
    },
    StopRuns,
    ShutdownTimeout,

    // From the engine supervisor's own blocking tasks.
    TaskDone {
        task: u64,
    },
    AdaptersListed(Result<Vec<Adapter>>),
    HangStored(Result<()>),
    SupervisorJoined {
        session: u64,
    },
}

/// What a device supervisor reports of its device.
pub enum DeviceEvent {
    Opened(Result<()>),
    /// The keep-alive thread has found the device lost.
    Lost(Error),
    /// The supervisor has ended, and its thread can be joined.
    Closed,
}

/// What a device supervisor reports of a replica that was assigned to it.
pub enum ModelEvent {
    /// The replica serves, and holds so many bytes.
    Ready { bytes: u64 },
    /// A lazy model has been checked, and is not loaded.
    Described(Arc<ModelInfo>),
    /// The replica's actor has failed, and the supervisor will start another after this delay.
    Restarting { delay: Duration },
    /// The replica cannot be loaded on this device. Another device may do.
    CannotLoadHere(Error),
    /// The replica has a fault that no other device would mend.
    Failed(Error),
    /// The replica's actor has found the device lost.
    DeviceLost(Error),
}

/// To a device supervisor.
pub enum DeviceMsg {
    // From the engine supervisor.
    /// Start a model actor. A failed load is tried again only if the replica `has_served`, here or elsewhere.
    Assign {
        assignment: Arc<Assignment>,
        mode: LoadMode,
        span: Trace,
        has_served: bool,
    },
    /// Stop the actors of an assignment that has been cancelled.
    Unassign(Arc<Assignment>),
    /// Destroy the device once every child has been joined.
    Close,

    // From or about a model actor.
    Child {
        actor: u64,
        event: ChildEvent,
    },

    // From the watchdog.
    /// The back-off after the failure of a model actor is over.
    Restart {
        assignment: u64,
    },
}

pub enum ChildEvent {
    Loaded {
        placement: Placement,
        info: Arc<ModelInfo>,
    },
    Described(Arc<ModelInfo>),
    /// The actor's load has failed, it has panicked, or its device is lost. It serves no more.
    Failed(Error),
    /// The actor has freed all that it held, and its thread can be joined.
    Exited,
    Joined,
}

/// To a model actor.
pub enum ModelMsg {
    Load {
        source: Arc<ModelSource>,
        mode: LoadMode,
        span: Trace,
    },
    /// Run the next batch from the queue.
    RunBatch,
    /// Another model waits for this one's memory.
    Evict,
    /// The model may have been idle for long enough to give its working memory back.
    CheckIdle,
    /// The device may be idle, so that the model can measure its kernels.
    Tune,
    /// Free the model, and end the actor.
    Unload,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LoadMode {
    Full,
    /// Import and check a lazy model, but do not load it.
    DescribeOnly,
}

/// To the watchdog: a deadline may be due.
pub struct CheckDeadlines;

impl Message for EngineMsg {
    type Result = ();
}

impl Message for DeviceMsg {
    type Result = ();
}

impl Message for ModelMsg {
    type Result = ();
}

impl Message for CheckDeadlines {
    type Result = ();
}
