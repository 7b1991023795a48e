//! The crate's insides, for its own tests and benchmarks. Outside the compatibility promise.

pub mod backend {
    pub use crate::backend::*;
}

pub mod cpu {
    pub use crate::cpu::*;
}

pub mod format {
    pub use crate::format::*;
}

pub mod graph {
    pub use crate::graph::*;
}

pub mod optimize {
    pub use crate::optimize::*;
}

pub mod plan {
    pub use crate::plan::*;
}

#[cfg(feature = "server")]
pub mod protocol {
    pub use crate::protocol::*;
}

pub mod vulkan {
    pub use crate::vulkan::*;
}

pub mod weights {
    pub use crate::weights::*;
}

pub use crate::process::memory_limit;
pub use crate::tensor::{CodeLayout, Layout, StoredCodes, broadcast_shapes};

#[cfg(feature = "pictures")]
pub use crate::tasks::decode::decode as decode_picture;
