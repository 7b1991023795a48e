//! Loads the models of a chain's steps before the chain itself, as Triton does for an ensemble.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::load_plan::LoadPlanner;
use super::managed_model::ManagedModel;
use super::manager::{LoadReason, ModelManager};
use super::model_files::ModelFiles;
use super::pbtxt::PbtxtMessage;
use crate::Result;
use crate::error::{ensure, error};
use crate::options::FileLog;

impl ModelManager {
    /// Does nothing unless `files` are a chain's. The caller holds the lock of the chain, whose record is `entry`.
    pub(super) fn load_step_models<'a>(
        self: &'a Arc<Self>,
        entry: &'a ManagedModel,
        files: &'a ModelFiles,
        client_config: Option<&'a PbtxtMessage>,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let defaults = &*self.options.defaults;
            for step in (LoadPlanner { files, client_config, defaults, file_log: FileLog::default() }).step_models() {
                entry.history.lock().missing_step = Some(step.clone());
                self.ensure_no_cycle(&files.name, &step)?;
                self.load_step_model(&step).await.map_err(|error| error.context(format_args!("its step {step:?}")))?;
            }
            entry.history.lock().missing_step = None;
            Ok(())
        })
    }

    async fn load_step_model(self: &Arc<Self>, name: &str) -> Result<()> {
        let guard = self.lock_model(name).await;
        if self.engine.model(name).is_ok() {
            return Ok(());
        }
        let files = self.scan(Some(name))?.pop().ok_or_else(|| error!(NotFound, "there is no such model"))?;
        let outcome = self.clone().load(guard, files, LoadReason::FirstUse).await;
        // An older version may serve in place of one that has failed.
        self.engine.model(name).map(drop).or_else(|_| outcome.map_err(|error| error!(InvalidModel, "{error}")))
    }

    /// Fails if the load of `step` is waiting for `chain`, directly or not. Every load runs on one thread, so none can
    /// begin to wait during this check.
    fn ensure_no_cycle(&self, chain: &str, step: &str) -> Result<()> {
        let mut path = vec![chain.to_owned()];
        let mut next = Some(step.to_owned());
        while let Some(name) = next {
            let is_repeated = path.contains(&name);
            next = self.entry(&name).and_then(|entry| {
                let history = entry.history.lock();
                history.missing_step.clone().filter(|_| history.is_loading)
            });
            path.push(name);
            ensure!(!is_repeated, InvalidInput, "the chains form a cycle: {path:?}");
        }
        Ok(())
    }
}
