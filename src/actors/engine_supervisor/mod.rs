//! The engine supervisor, at the top of the supervision tree. It keeps only what must survive a stuck device supervisor:
//! which devices are open, where each replica is placed, and the deadlines of loads, unloads and the shutdown.
//! Restarting a model is left to `device_supervisor`.
//!
//! This actor is a state machine that never calls a driver or touches a file, and never waits for a thread that does.
//!
//! | File | Handles |
//! |---|---|
//! | `start` | listing the adapters, and opening the chosen ones |
//! | `devices` | starting device supervisors, and rebuilding a lost device |
//! | `replicas` | loads, unloads, and what device supervisors report of a replica |
//! | `placing` | choosing a device for a replica, with fallback to another GPU or the CPU |
//! | `shutdown` | stopping all of it in order |

mod devices;
mod placing;
mod replicas;
mod shutdown;
mod start;
mod state;

use actix::{Actor, ActorContext, Context, Handler};
pub use state::EngineSupervisor;

use super::messages::EngineMsg;
use crate::process::{catch_panic, log_once};

impl Actor for EngineSupervisor {
    type Context = Context<Self>;
}

impl Handler<EngineMsg> for EngineSupervisor {
    type Result = ();

    fn handle(&mut self, message: EngineMsg, context: &mut Context<Self>) {
        // The application's logger and recorder run on this thread too.
        if let Err(error) = catch_panic(|| self.dispatch(message)) {
            let _ = catch_panic(|| log_once!(key: error.to_string(), error, "in the engine supervisor: {error}"));
        }
        self.publish();
        if self.advance_shutdown() {
            context.stop();
        }
    }
}

impl EngineSupervisor {
    fn dispatch(&mut self, message: EngineMsg) {
        match message {
            EngineMsg::Start { started } => self.begin_start(started),
            EngineMsg::AdaptersListed(listing) => self.on_adapters_listed(listing),
            EngineMsg::ListingTimeout => self.on_listing_timeout(),

            EngineMsg::Device { session, event } => self.on_device_event(session, event),
            EngineMsg::SupervisorTimeout { session } => self.on_supervisor_timeout(session),
            EngineMsg::SupervisorJoined { session } => self.on_supervisor_joined(session),
            EngineMsg::Rebuild { device } => self.rebuild_device(device),
            EngineMsg::HangStored(outcome) => devices::warn_unless_stored(outcome),

            EngineMsg::Load { replica, source, span, loaded } => self.load(replica, source, span, loaded),
            EngineMsg::RegisterChain { replica, registered } => self.register_chain(replica, registered),
            EngineMsg::FirstRequest { replica } => self.on_first_request(replica),
            EngineMsg::LoadTimeout { replica } => self.on_load_timeout(replica),
            EngineMsg::Model { assignment, event } => self.on_model_event(&assignment, event),
            EngineMsg::Unload { replica, unloaded } => self.unload(replica, unloaded),
            EngineMsg::UnloadWhenDrained { replica, unloaded } => self.unload_when_drained(replica, unloaded),
            EngineMsg::Drained { replica } => self.on_drained(replica),
            EngineMsg::ActorTimeout { actor, timeout } => self.on_actor_timeout(&actor, timeout),
            EngineMsg::ActorJoined(actor) => self.on_actor_joined(&actor),

            EngineMsg::TaskDone { task } => self.join_task(task),
            EngineMsg::Stop => self.begin_shutdown(),
            EngineMsg::StopRuns => self.engine.stop_runs(),
            EngineMsg::ShutdownTimeout => self.on_shutdown_timeout(),
        }
    }
}
