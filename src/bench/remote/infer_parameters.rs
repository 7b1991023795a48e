//! Translates a request's priority and deadline into the request parameters of Triton.

use std::time::Instant;

use crate::Priority;
use crate::bench::endpoint::SendOptions;

/// Returns the name and the value of each parameter. A lower `priority` is more urgent, and `timeout` is in microseconds.
pub fn infer_parameters(options: SendOptions) -> Vec<(&'static str, i64)> {
    let mut parameters = Vec::new();
    match options.priority {
        Some(Priority::High) => parameters.push(("priority", 1)),
        Some(Priority::Low) => parameters.push(("priority", 3)),
        _ => {}
    }
    if let Some(deadline) = options.deadline {
        let time_left = deadline.saturating_duration_since(Instant::now());
        // A timeout of 0 would mean none.
        parameters.push(("timeout", time_left.as_micros().max(1) as i64));
    }
    parameters
}
