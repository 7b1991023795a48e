//! The marker that keeps a model's Vulkan objects on the model's own thread.

use std::marker::PhantomData;

/// A field of this type makes its struct neither `Send` nor `Sync`.
pub type ThreadBound = PhantomData<*const ()>;
