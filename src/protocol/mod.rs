//! What the server and the benchmark's client share: the vocabulary of the Open Inference Protocol and of Triton's
//! extensions, and a thread for their tasks.
//!
//! A message has the fields that vkserve reads or writes, under the protocol's numbers. Those that HTTP carries too
//! have the same names in its JSON.

#[cfg(any(feature = "bench", feature = "testing"))]
mod codec;
mod control;
mod inference;
mod model;
mod tasks;
mod types;

#[cfg(any(feature = "bench", feature = "testing"))]
pub use codec::{Codec, OutgoingMessage};
pub use control::*;
pub use inference::*;
pub use model::*;
pub use tasks::{AbortOnDrop, TaskThread};
pub use types::{MAX_RANK, datatype, parse_datatype, parse_shape, tensor_bytes, wire_shape};

/// The gRPC service.
pub const SERVICE: &str = "inference.GRPCInferenceService";
/// The HTTP header that says where the JSON ends and binary tensors begin.
pub const JSON_LENGTH: &str = "inference-header-content-length";

const _: () = assert!(cfg!(target_endian = "little"), "tensors travel as they lie in memory");
