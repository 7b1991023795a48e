//! What runs the models: an engine in this process, or a server.

use super::endpoint::Endpoint;
use super::plan::ModelPlan;
use crate::{Engine, EngineStats, ModelStats, Result, TensorInfo};

pub trait Host: Sync {
    /// Gets the model ready for requests.
    fn open(&self, model: &ModelPlan) -> Result<Opened>;

    /// Those of `models` at least, as far as they are known.
    fn stats(&self, models: &[ModelPlan]) -> EngineStats;

    /// For copies and churn, and to unload what was opened. A server has none to give.
    fn engine(&self) -> Option<&Engine>;
}

pub struct Opened {
    pub endpoint: Box<dyn Endpoint>,
    pub inputs: Vec<TensorInfo>,
    pub place: Place,
}

pub enum Place {
    Engine(Box<ModelStats>),
    /// Its address.
    #[cfg_attr(not(feature = "server"), expect(dead_code))]
    Server(String),
}

impl Host for Engine {
    fn open(&self, model: &ModelPlan) -> Result<Opened> {
        let model = self.load(&model.name, model.original()).wait()?;
        Ok(Opened {
            inputs: model.inputs().into(),
            place: Place::Engine(model.stats().into()),
            endpoint: Box::new(model),
        })
    }

    fn stats(&self, _: &[ModelPlan]) -> EngineStats {
        self.stats()
    }

    fn engine(&self) -> Option<&Engine> {
        Some(self)
    }
}
