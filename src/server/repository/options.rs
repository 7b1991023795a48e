//! The options of a repository: where its models are, when they are loaded, and their default options.

use std::path::PathBuf;
use std::time::Duration;

use crate::ModelSpec;

/// When the models of a repository are loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loading {
    /// All models are loaded as the server starts.
    AtStart,
    /// A model is loaded when a client asks for its load.
    OnRequest,
    /// A model is also loaded when a client first uses it or asks about it.
    OnFirstUse,
}

#[derive(Debug)]
pub enum ModelPath {
    /// A folder of models, each named after its file or its folder.
    Repository(PathBuf),
    /// One model's file or folder.
    Model { name: String, path: PathBuf },
}

pub struct RepositoryOptions {
    pub paths: Vec<ModelPath>,
    pub loading: Loading,
    pub watch_interval: Option<Duration>,
    /// Sets the options that a model has unless its own configuration overrides them.
    pub defaults: Box<dyn Fn(ModelSpec) -> ModelSpec + Send + Sync>,
}
