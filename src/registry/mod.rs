//! The records of an engine's devices and replicas, and the policies that place replicas on devices.
//!
//! The records are what any thread may know without asking an actor, which might be stuck in a driver. They are plain
//! data under short locks. From the longest life to the shortest:
//!
//! | Record | Lasts |
//! |---|---|
//! | [`DeviceInfo`] | as long as the engine |
//! | [`DeviceSession`] | from one opening of a device until it is lost or closed |
//! | [`Replica`] | from a load until the unload |
//! | [`Assignment`] | while a replica is placed on one session |
//! | [`ActorHandle`] | from one start of a model actor until it is joined |

mod actor_handle;
mod adapter_selection;
mod assignment;
mod backoff;
mod device;
mod gpu_source;
mod hang_cache;
mod id;
mod model_source;
mod open_sequences;
mod placement;
mod replica;

pub use actor_handle::{ActorHandle, ActorTimeout};
pub use adapter_selection::{AdapterSelection, adapter_label, select_adapters};
pub use assignment::Assignment;
pub use backoff::Backoff;
pub use device::{DeviceInfo, DeviceRecord, DeviceSession};
pub use gpu_source::GpuSource;
pub use hang_cache::{HangCache, KNOWN_TO_HANG};
pub use id::next_id;
pub use model_source::{ModelInfo, ModelSource};
pub use open_sequences::{OpenSequence, SequenceLease};
pub use placement::{GpuCandidate, GpuChoice, choose_gpu, may_use_adapter, may_use_cpu};
pub use replica::{ModelIdentity, Placement, Replica};
