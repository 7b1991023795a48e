//! The handle of an engine: loading, swapping and unloading models, statistics, and shutting down.

use std::fmt;
use std::sync::Arc;

use super::chain::{self, Wiring};
use super::core::EngineCore;
use super::model::Model;
use super::pending::Pending;
use super::route::{Route, VersionRole};
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::options::{ModelSpec, SpecSource};
use crate::scheduler::{Promise, Reply};
use crate::stats::{EngineStats, Health, ShutdownReport};

/// Hosts models on the devices of this machine. Clones are handles to the same engine, for use on any thread.
///
/// The engine runs until [`shutdown`](Self::shutdown), until the process exits, or until the last `Engine`, [`Model`] and
/// pending call has been dropped. That last drop waits for the shutdown.
#[derive(Clone)]
pub struct Engine {
    pub(super) core: Arc<EngineCore>,
}

impl Engine {
    /// Loads a model under `name`, which no other model of this engine may have.
    ///
    /// Dropping the pending call cancels the load and frees the name. Dropping the [`Model`] unloads nothing.
    pub fn load(&self, name: impl Into<String>, spec: ModelSpec) -> Pending<Model> {
        self.core.call(|core| {
            core.check_running()?;
            let name = name.into();
            ensure!(!name.is_empty(), InvalidInput, "a model's name must not be empty");
            let (chain, replicas) = prepare_load(core, &name, &spec)?;
            let ModelSpec { source, options } = spec;
            let route = Route::new(name, options, replicas);
            if let Some(wiring) = chain {
                chain::serve(wiring, core, &route.default_version().replicas[0]);
            }
            core.routes.reserve(&route)?;
            let (loaded, reply) = Promise::with_reply();
            let rollout = core.rollout(route.clone());
            rollout.clone().load(source, loaded);
            let undo = move || rollout.unload(Promise::with_callback(drop));
            Ok(model_when_loaded(core.clone(), route, None, reply, Box::new(undo)))
        })
    }

    /// Replaces the default version of a model with a new version, and fails no request on the way.
    ///
    /// The new version is loaded and warmed while the old one serves. Then it takes all new requests, also those of
    /// existing handles, and the old one finishes what it has. Its open sequences go on
    /// [for a while](ModelSpec::sequence_drain_timeout). The call ends when the old version's memory is free. If the load
    /// fails, nothing changes. Dropping the pending call cancels the swap, unless the traffic has moved.
    ///
    /// ```
    /// # use vkserve::{Engine, ModelSpec, Tensor};
    /// # let engine = Engine::builder().start()?;
    /// let spec = ModelSpec::file("src/cli/demo/models/wine.onnx");
    /// let wine = engine.load("wine", spec.clone()).wait()?;
    /// engine.swap("wine", spec.version(7)).wait()?;
    ///
    /// let outputs = wine.infer([("x", Tensor::new([1, 13], vec![1.0_f32; 13])?)]).wait()?;
    /// assert_eq!(outputs.version(), 7);
    /// # Ok::<(), vkserve::Error>(())
    /// ```
    pub fn swap(&self, name: &str, spec: ModelSpec) -> Pending<Model> {
        self.load_further_version(name, spec, VersionRole::Swap)
    }

    /// Loads a further version of a loaded model beside its others, and gives a handle [for that version](Model::at_version).
    ///
    /// Requests that name no version still go to the [default](Self::set_default_version). A version that has the same
    /// [number](ModelSpec::version) is replaced, as in a [swap](Self::swap). If the load fails, nothing changes. Dropping
    /// the pending call cancels the load, unless the version serves already.
    ///
    /// ```
    /// # use vkserve::{Engine, ModelSpec, Tensor};
    /// # let engine = Engine::builder().start()?;
    /// # let spec = ModelSpec::file("src/cli/demo/models/wine.onnx");
    /// # let inputs = [("x", Tensor::new([1, 13], vec![1.0_f32; 13])?)];
    /// let wine = engine.load("wine", spec.clone()).wait()?;
    /// let canary = engine.load_version("wine", spec.version(2)).wait()?;
    /// assert_eq!(wine.infer(inputs.clone()).wait()?.version(), 1);
    /// assert_eq!(canary.infer(inputs.clone()).wait()?.version(), 2);
    ///
    /// engine.set_default_version("wine", 2)?;
    /// engine.unload_version("wine", 1).wait()?;
    /// assert_eq!(wine.infer(inputs).wait()?.version(), 2);
    /// # Ok::<(), vkserve::Error>(())
    /// ```
    pub fn load_version(&self, name: &str, spec: ModelSpec) -> Pending<Model> {
        self.load_further_version(name, spec, VersionRole::Beside)
    }

    /// Chooses the loaded version that takes the requests which name none, also those of existing handles.
    ///
    /// Until this is called, that is the version of the model's load or of its latest swap. With `None` it is always the
    /// highest version that has not failed. Fails with `ModelUnavailable` for a version that is not loaded or has failed.
    pub fn set_default_version(&self, name: &str, version: impl Into<Option<u64>>) -> Result<()> {
        self.model(name)?.route.set_default(version.into())
    }

    /// Unloads one version of a model. That version takes no new request and answers those that it has. The call ends
    /// when its memory is free, and dropping the pending call does not stop the unload.
    ///
    /// Fails with `InvalidInput` for a model's only version, and for the one that was chosen as its default.
    pub fn unload_version(&self, name: &str, version: u64) -> Pending<()> {
        self.core.call(|core| {
            core.check_running()?;
            let route = core.routes.find(name)?;
            let retiring = route.retire(version)?;
            let (unloaded, reply) = Promise::with_reply();
            core.rollout(route).drain(&[retiring], unloaded);
            Ok(when_unloaded(core.clone(), reply))
        })
    }

    /// Unloads a model with all its versions, or cancels its load. Its name is free at once, and its memory when the
    /// call has finished.
    ///
    /// A request that is running finishes; those that wait get `ModelUnavailable`. Dropping the pending call does not
    /// stop the unload.
    pub fn unload(&self, name: &str) -> Pending<()> {
        self.core.call(|core| {
            core.check_running()?;
            let (unloaded, reply) = Promise::with_reply();
            core.rollout(core.routes.take(name)?).unload(unloaded);
            Ok(when_unloaded(core.clone(), reply))
        })
    }

    /// The loaded model of this name. Fails with `ModelUnavailable` if there is none.
    pub fn model(&self, name: &str) -> Result<Model> {
        self.core.owner.check()?;
        self.core.check_running()?;
        Model::new(&self.core, self.core.routes.find(name)?, None)
    }

    /// Every loaded model, by name.
    pub fn models(&self) -> Vec<Model> {
        if self.core.owner.is_forked() {
            return Vec::new();
        }
        self.core.routes.all().into_iter().filter_map(|route| Model::new(&self.core, route, None).ok()).collect_small()
    }

    /// The state of the engine, its devices and its models. It never waits for a device or a model.
    pub fn stats(&self) -> EngineStats {
        if self.core.owner.is_forked() {
            return EngineStats::default();
        }
        let mut stats = self.core.control.stats();
        stats.models = self.models().iter().map(Model::stats).collect_small();
        let any_model = |health| stats.models.iter().any(|model| model.health == health);
        let rebuilding = stats.devices.iter().any(|device| device.health == Health::Recovering);
        stats.health = match self.core.check_running() {
            Err(_) => Health::Stopped,
            Ok(()) if any_model(Health::Failed) => Health::Failed,
            Ok(()) if any_model(Health::Recovering) || rebuilding => Health::Recovering,
            Ok(()) => Health::Ready,
        };
        stats
    }

    /// Clears every hang that [`remember_hangs`](crate::EngineBuilder::remember_hangs) has recorded, in this engine and in
    /// its cache folder. A GPU that was passed over at the start is used again from the next start.
    pub fn forget_hangs(&self) -> Result<()> {
        self.core.owner.check()?;
        self.core.control.forget_hangs()
    }

    /// Answers every waiting call with `Stopped`, unloads the models, destroys the devices and joins the threads.
    ///
    /// Any thread may call this any number of times, and always gets the same report. A shutdown takes no longer
    /// than [`shutdown_timeout`](crate::EngineBuilder::shutdown_timeout). Dropping the pending call does not stop it.
    pub fn shutdown(&self) -> Pending<ShutdownReport> {
        self.core.call(|core| {
            let (stopped, reply) = Promise::with_reply();
            core.control.shut_down(stopped);
            Ok(async move { reply.receive().await })
        })
    }

    fn load_further_version(&self, name: &str, spec: ModelSpec, role: VersionRole) -> Pending<Model> {
        self.core.call(|core| {
            core.check_running()?;
            let route = core.routes.find(name)?;
            let (chain, replicas) = prepare_load(core, name, &spec)?;
            let ModelSpec { source, options } = spec;
            let version = route.begin_load(role, options, replicas)?;
            if let Some(wiring) = chain {
                chain::serve(wiring, core, &version.replicas[0]);
            }
            let named_version = (role == VersionRole::Beside).then_some(version.number);
            let (loaded, reply) = Promise::with_reply();
            let rollout = core.rollout(route.clone());
            rollout.clone().load_version(version.clone(), source, loaded);
            let undo = move || rollout.cancel_load(version);
            Ok(model_when_loaded(core.clone(), route, named_version, reply, Box::new(undo)))
        })
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("models", &self.models()).finish_non_exhaustive()
    }
}

/// Checks what can be checked without reading a file. Returns the wiring if `spec` is a chain, and the number of replicas.
fn prepare_load(core: &EngineCore, name: &str, spec: &ModelSpec) -> Result<(Option<Wiring>, usize)> {
    spec.options.check(name)?;
    Ok(match &spec.source {
        SpecSource::Chain(steps) => (Some(Wiring::new(name, steps, &spec.options, &core.routes)?), 1),
        _ => (None, core.control.replica_count(&spec.options)),
    })
}

/// Waits for a load or a swap. If the caller goes away before it has taken the result, `undo` is called.
fn model_when_loaded(
    core: Arc<EngineCore>,
    route: Arc<Route>,
    named_version: Option<u64>,
    reply: Arc<Reply<()>>,
    undo: Box<dyn FnOnce() + Send>,
) -> impl Future<Output = Result<Model>> {
    let mut guard = UndoOnDrop { undo: Some(undo), core };
    async move {
        let loaded = reply.receive().await;
        let core = guard.disarm();
        loaded?;
        Model::new(core, route, named_version)
    }
}

/// Keeps the engine running until an unload has ended.
async fn when_unloaded(_core: Arc<EngineCore>, reply: Arc<Reply<()>>) -> Result<()> {
    reply.receive().await
}

struct UndoOnDrop {
    undo: Option<Box<dyn FnOnce() + Send>>,
    /// Keeps the engine running until the call has ended.
    core: Arc<EngineCore>,
}

impl UndoOnDrop {
    fn disarm(&mut self) -> &Arc<EngineCore> {
        self.undo = None;
        &self.core
    }
}

impl Drop for UndoOnDrop {
    fn drop(&mut self) {
        if let Some(undo) = self.undo.take() {
            undo();
        }
    }
}
