//! The assignment of one replica to one device session.
//!
//! The engine supervisor makes an assignment, and may cancel it at any moment without waiting for anyone. While it is
//! active, the device supervisor starts and restarts actors for it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::actor_handle::ActorHandle;
use super::device::DeviceSession;
use super::id::next_id;
use super::model_source::ModelSource;
use super::replica::Replica;
use crate::error::Error;

pub struct Assignment {
    pub id: u64,
    pub replica: Arc<Replica>,
    pub session: Arc<DeviceSession>,
    state: Mutex<AssignmentState>,
}

struct AssignmentState {
    /// `None` once the assignment is cancelled, so that it holds no weights.
    source: Option<Arc<ModelSource>>,
    /// The actors that have not been joined. All but the last have failed.
    actors: Vec<Arc<ActorHandle>>,
}

impl Assignment {
    pub fn new(replica: Arc<Replica>, session: Arc<DeviceSession>, source: Arc<ModelSource>) -> Arc<Self> {
        let state = AssignmentState { source: Some(source), actors: Vec::new() };
        Arc::new(Self { id: next_id(), replica, session, state: Mutex::new(state) })
    }

    /// Adds an actor, and returns what it is to load. Returns `None` if the assignment is cancelled.
    pub fn add_actor(&self, actor: &Arc<ActorHandle>) -> Option<Arc<ModelSource>> {
        let mut state = self.state.lock();
        let source = state.source.clone()?;
        state.actors.push(actor.clone());
        Some(source)
    }

    pub fn remove_actor(&self, actor: &ActorHandle) {
        self.state.lock().actors.retain(|other| other.id != actor.id);
    }

    pub fn actors(&self) -> Vec<Arc<ActorHandle>> {
        self.state.lock().actors.clone()
    }

    /// Runs `change` unless the assignment is cancelled. A device supervisor changes the replica only this way, since
    /// after a cancellation another device may serve it.
    pub fn if_active(&self, change: impl FnOnce()) {
        let state = self.state.lock();
        if state.source.is_some() {
            change();
        }
    }

    /// Ends the assignment, and asks its actors to stop. Returns those that have not been joined.
    pub fn cancel(&self, cause: &Error) -> Vec<Arc<ActorHandle>> {
        let mut state = self.state.lock();
        state.source = None;
        self.replica.queue.set_notifier(None);
        for actor in &state.actors {
            actor.request_stop(cause);
        }
        state.actors.clone()
    }
}
