//! The actors' decisions, as plain functions over plain data.

mod backoff;
mod batching;
mod eviction;
mod pace;
mod placement;
mod selection;
mod turns;

pub use backoff::Strikes;
pub use batching::{Entry, choose, round_up};
pub use eviction::{Holder, evict};
pub use pace::{Pace, Times};
pub use placement::{Candidate, Placement, may_use_cpu, place, suits};
pub use selection::{Selection, select, title};
pub use turns::{Rules, Turn, Urgency, Work, next_turn};
