//! Chains of models. A chain is a version whose replica has a queue but no actor: `wiring` checks its steps at the load,
//! and `run` turns each of its requests into requests to the steps' models.

mod run;
mod wiring;

pub use run::serve;
pub use wiring::Wiring;
