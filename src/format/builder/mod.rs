//! The graph builder that importers use. `graph_builder` adds nodes within the limits, and `shorthand` has one short
//! method for each common operator.
//!
//! Methods take `&self`, so that expressions nest: `b.add(b.mul(x, 2.0)?, bias)?`. A size is usually a value in the
//! graph (`b.dim(x, 0)`) and not a number, so that one lowering serves static and dynamic shapes.

mod graph_builder;
mod shorthand;

pub use graph_builder::{Builder, Dequantized, add_node_context};
pub use shorthand::END;
