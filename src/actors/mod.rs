//! The actors of an engine, and their messages. Each actor has a thread of its own.
//!
//! ```text
//! root thread               sleeps until asked to stop, and joins the rest
//! └ engine supervisor       places replicas on devices, rebuilds lost devices, falls back
//!   ├ blocking tasks        list the adapters, and join device supervisors
//!   ├ watchdog              fires every deadline
//!   └ device supervisor     owns one device with its memory arbiter and gate; restarts its model actors
//!     ├ keep-alive thread   only under `keep_clocks_up`
//!     └ model actor         imports, loads, runs and frees one replica
//! ```
//!
//! Only the last three and the listing task call a driver, and nothing above them waits for them. They report by message, and if a report is
//! late, the watchdog has the thread treated as stuck.
//!
//! A request goes from its caller straight to its replica's queue, and involves no actor but the model's.

mod control;
mod device_supervisor;
mod engine_state;
mod engine_supervisor;
mod keep_alive;
mod messages;
mod model;
mod root_thread;
mod state_charge;
#[cfg(any(feature = "pictures", feature = "text"))]
mod task_workers;
mod threads;
mod watchdog;

pub use control::ControlHandle;
pub use engine_state::ModelNames;
pub use state_charge::StateCharge;
pub use threads::on_engine_thread;
