//! The engine's threads, and the state that they share with its handles.
//!
//! ```text
//! keeper                  sleeps until asked to stop; joins the rest
//! └ director              decides where models go and what happens after a failure
//!   ├ watchdog            every deadline
//!   └ device supervisor   one for each opening of a device: opens it, lends it, destroys it
//!     ├ clocks            only if asked for: empty work between rare requests
//!     └ model actor       one for each loading of a model: imports, loads, runs, frees
//! ```
//!
//! Only the last three call a driver, and nothing above them ever waits for them: they report by message, and silence
//! is met by a deadline. A request goes from its caller straight to the model's queue, and touches no other actor.

mod attic;
mod backlog;
mod blueprint;
mod clocks;
mod crew;
mod director;
mod gate;
mod generation;
mod gpus;
mod hosted;
mod instance;
mod keeper;
mod lodging;
mod model;
mod policy;
mod queue;
mod reply;
mod residents;
mod serving;
mod shared;
mod stacking;
mod supervisor;
mod threads;
mod ticket;
mod verdicts;
mod warming;
mod watchdog;

pub use blueprint::Description;
pub use crew::Crew;
pub use gpus::Gpus;
pub use hosted::Hosted;
pub use queue::Refusal;
pub use reply::Promise;
pub use shared::Routes;
pub use threads::on_engine_thread;
pub use ticket::{Terms, Ticket};
pub use watchdog::Alarm;

use crate::error::{Error, error};

/// Declares messages. None has a result: an actor that waited for another's could be stuck along with it.
macro_rules! messages {
    ($($name:ty),+) => {$(
        impl actix::Message for $name {
            type Result = ();
        }
    )+};
}

use messages;

/// What every call gets once its engine has begun to shut down.
pub fn stopped() -> Error {
    error!(Stopped, "the engine has shut down")
}
