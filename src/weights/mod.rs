//! A model's weights on the host, packed in the layout that its device reads. They are plain data, for any thread.

mod chunk;
mod convert;
mod pack;
mod packed_model;
mod spill_file;

pub use chunk::WeightChunk;
pub use convert::write_tensor;
pub use packed_model::{OnRepack, PackOptions, PackedModel, Restore};
pub use spill_file::SpillFile;
