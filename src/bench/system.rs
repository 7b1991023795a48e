//! The system under test: an engine in this process, or a remote server.

use super::definition::ModelDefinition;
use super::endpoint::Endpoint;
use super::text::TextEndpoint;
use crate::{Engine, EngineStats, ModelStats, Result, TensorInfo};

pub trait SystemUnderTest: Sync {
    /// Gets a model ready for requests. An engine loads the model, and a server is asked for its metadata.
    fn open(&self, model: &ModelDefinition) -> Result<OpenedModel>;

    /// Returns whatever statistics are available for `models`. Those of other models may be included.
    fn stats(&self, models: &[ModelDefinition]) -> EngineStats;

    /// Returns `None` for a server. Copies, churn and unloading all need an engine.
    fn engine(&self) -> Option<&Engine>;
}

pub struct OpenedModel {
    pub endpoint: Box<dyn Endpoint>,
    pub inputs: Vec<TensorInfo>,
    pub location: ModelLocation,
}

pub enum ModelLocation {
    Engine(Box<ModelStats>),
    #[cfg_attr(not(feature = "server"), expect(dead_code))]
    Server {
        url: String,
    },
}

impl SystemUnderTest for Engine {
    fn open(&self, model: &ModelDefinition) -> Result<OpenedModel> {
        let loaded = self.load(&model.name, model.original_spec()).wait()?;
        let location = ModelLocation::Engine(loaded.stats().into());
        if model.text.is_some() {
            let endpoint = Box::new(TextEndpoint { task: loaded.text_info()?.task, model: loaded });
            return Ok(OpenedModel { endpoint, inputs: Vec::new(), location });
        }
        Ok(OpenedModel { inputs: loaded.inputs().into(), location, endpoint: Box::new(loaded) })
    }

    fn stats(&self, _: &[ModelDefinition]) -> EngineStats {
        self.stats()
    }

    fn engine(&self) -> Option<&Engine> {
        Some(self)
    }
}
