//! The wire format of KServe's Open Inference Protocol and of Triton's extensions, shared by the server and by the
//! benchmark's client.
//!
//! Each protobuf message has only the fields that vkserve reads or writes, under the protocol's field numbers. A message
//! that HTTP also carries has the same field names in JSON.

mod control;
mod framing;
mod inference;
mod model;
mod socket;
mod tasks;
mod types;

pub use control::*;
pub use framing::*;
pub use inference::*;
pub use model::*;
#[cfg(feature = "bench")]
pub use socket::BoxedSocket;
pub use socket::{MAX_FRAME_BYTES, STREAM_WINDOW_BYTES, boxed_socket};
pub use tasks::{AbortOnDrop, TaskThread, default_worker_count};
pub use types::{
    BYTES, MAX_RANK, datatype, datatype_of_number, parse_datatype, parse_shape, tensor_bytes, type_number, wire_shape,
};

/// The gRPC service.
pub const SERVICE: &str = "inference.GRPCInferenceService";
/// The HTTP header that says where the JSON ends and binary tensors begin.
pub const JSON_LENGTH: &str = "inference-header-content-length";

const _: () =
    assert!(cfg!(target_endian = "little"), "tensors are sent in native byte order, and the protocol is little-endian");
