//! The options of an engine and of a model, as plain data. `config` has their names in text.

mod batching;
mod chain;
mod choice;
mod engine;
pub(crate) mod file_log;
pub(crate) mod files;
mod picture;
mod pooling;
mod sequences;
mod spec;
mod user_data;

pub(crate) use batching::Batching;
pub use batching::Priority;
pub use chain::ChainStep;
pub use choice::DeviceChoice;
pub(crate) use engine::EngineOptions;
pub(crate) use file_log::FileLog;
pub(crate) use files::sibling;
pub use picture::{CropRounding, Letterbox, Picture};
pub use pooling::Pooling;
pub(crate) use pooling::PoolingMethod;
pub use sequences::State;
pub use spec::ModelSpec;
pub(crate) use spec::{LOAD_TIMEOUT, ModelOptions, SpecSource};
pub(crate) use user_data::UserData;
#[cfg(feature = "server")]
pub(crate) use user_data::{ImportHook, VersionData};
