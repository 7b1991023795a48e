//! Makes up requests with which to put models under load. It is built on the crate's public API alone.

mod inputs;

pub use inputs::Inputs;
