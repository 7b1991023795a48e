//! The flags of `vkserve demo`, and loading the demo's models with them.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use vkserve::{Engine, ModelSpec};

use super::bundle;
use super::model::DemoModel;
use crate::cli::options::OptionFlags;

#[derive(Args)]
pub struct DemoArgs {
    #[command(flatten)]
    pub(super) options: OptionFlags,

    /// How many threads send requests
    #[arg(long, value_name = "N", default_value_t = 6, value_parser = clap::value_parser!(u16).range(1..=512))]
    pub(super) concurrency: u16,

    /// How long they go on
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    pub(super) duration: Duration,
}

impl DemoArgs {
    /// Starts all the loads before it waits for any.
    pub(super) fn load_models(&self, engine: &Engine) -> Result<Vec<DemoModel>> {
        let start_load = |classifier: bundle::Classifier| {
            (self.options.load(engine, classifier.name, ModelSpec::bytes(classifier.onnx)), classifier)
        };
        let mut models = Vec::new();
        for (load, classifier) in bundle::classifiers()?.map(start_load) {
            models.push(DemoModel::new(classifier, load.wait()?)?);
        }
        Ok(models)
    }
}
