//! Tasks: calls that take text or pictures in place of tensors.
//!
//! A task prepares its inputs on the engine's task workers, and then makes ordinary requests. So priorities, deadlines,
//! cancellation, batching and the memory budget apply as to any other request.

#[cfg(feature = "pictures")]
pub mod decode;
#[cfg(feature = "pictures")]
mod pictures;
#[cfg(feature = "text")]
pub mod text;
mod window;
