//! The public handles. They route by name and check requests; all else is left to the actors.

mod builder;
mod model;
mod outputs;
mod pending;
mod request;
mod rollout;
mod route;
mod routes;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

pub use builder::EngineBuilder;
pub use model::Model;
pub use outputs::Outputs;
pub use pending::Pending;
pub use request::{Inference, Request};

use self::rollout::Rollout;
use self::route::Route;
use self::routes::RouteTable;
use crate::actors::{Crew, Promise, on_engine_thread, stopped};
use crate::error::{Result, ensure};
use crate::options::{ModelOptions, ModelSpec};
use crate::process::{self, Origin, Stage};
use crate::stats::{EngineStats, Health, ShutdownReport};

/// Hosts models on the devices of this machine. Clones are handles to the same engine, for use on any thread.
///
/// It runs until [`shutdown`](Self::shutdown), until the process exits, or until the last `Engine`, [`Model`] and
/// pending call has been dropped. That last drop waits for the shutdown.
#[derive(Clone)]
pub struct Engine {
    core: Arc<Core>,
}

/// What every handle keeps alive. The actors hold no reference to it.
struct Core {
    origin: Origin,
    crew: Arc<Crew>,
    routes: Arc<RouteTable>,
}

impl Engine {
    /// Options for a new engine.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }

    /// Loads a model under `name`, which no other model of this engine may have.
    ///
    /// Dropping the pending call cancels the load and frees the name. Dropping the [`Model`] unloads nothing.
    pub fn load(&self, name: impl Into<String>, spec: ModelSpec) -> Pending<Model> {
        self.core.call(|core| {
            core.check_running()?;
            let name = name.into();
            let ModelSpec { source, options } = spec;
            ensure!(!name.is_empty(), InvalidInput, "a model's name must not be empty");
            options.check(&name)?;
            let replicas = core.crew.replicas(&options);
            let route = Route::new(name, options, replicas);
            core.routes.reserve(&route)?;
            let (loaded, reply) = Promise::new();
            let rollout = core.rollout(route.clone());
            rollout.clone().load(source, loaded);
            let mut unclaimed = Unclaimed(Some(move || rollout.unload(drop)), core.clone());
            Ok(async move {
                let loaded = reply.read().await;
                loaded.and(Model::new(unclaimed.claim(), route))
            })
        })
    }

    /// Replaces the model of this name with a new version, and fails no request on the way.
    ///
    /// The new version is loaded and warmed while the old one serves. Then it takes all new requests, also those of
    /// existing handles, and the old one finishes what it has. The call ends when that one's memory is free. If the load
    /// fails, nothing changes. Dropping the pending call calls the swap off, unless the traffic has moved.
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
        self.core.call(|core| {
            core.check_running()?;
            let route = core.routes.find(name)?;
            let ModelSpec { source, options } = spec;
            options.check(name)?;
            let replicas = core.crew.replicas(&options);
            let version = route.expect(ModelOptions { lazy: false, ..options }, replicas)?;
            let (swapped, reply) = Promise::new();
            let rollout = core.rollout(route.clone());
            rollout.clone().swap(version.clone(), source, swapped);
            let mut unclaimed = Unclaimed(Some(move || rollout.call_off(version)), core.clone());
            Ok(async move {
                let swapped = reply.read().await;
                swapped.and(Model::new(unclaimed.claim(), route))
            })
        })
    }

    /// Unloads a model, or calls off its load. Its name is free at once, and its memory when the call has finished.
    ///
    /// A request that is running finishes; those that wait get `ModelUnavailable`. Dropping the pending call does not
    /// stop the unload.
    pub fn unload(&self, name: &str) -> Pending<()> {
        self.core.call(|core| {
            core.check_running()?;
            let (unloaded, reply) = Promise::new();
            core.rollout(core.routes.take(name)?).unload(|outcome| unloaded.keep(outcome));
            let core = core.clone();
            Ok(async move { (reply.read().await, core).0 })
        })
    }

    /// The loaded model of this name. Fails with `ModelUnavailable` if there is none.
    pub fn model(&self, name: &str) -> Result<Model> {
        self.core.origin.check()?;
        self.core.check_running()?;
        Model::new(&self.core, self.core.routes.find(name)?)
    }

    /// Every loaded model, by name.
    pub fn models(&self) -> Vec<Model> {
        if self.core.origin.is_forked() {
            return Vec::new();
        }
        self.core.routes.all().into_iter().filter_map(|route| Model::new(&self.core, route).ok()).collect()
    }

    /// The state of the engine, its devices and its models. It never waits for a device or a model.
    pub fn stats(&self) -> EngineStats {
        if self.core.origin.is_forked() {
            return EngineStats::default();
        }
        let mut stats = self.core.crew.stats();
        stats.models = self.models().iter().map(Model::stats).collect();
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

    /// Clears every verdict that [`remember_hangs`](EngineBuilder::remember_hangs) has led to, in this engine and in
    /// its cache folder. A GPU that was passed over at the start is used again from the next start.
    pub fn forget_hangs(&self) -> Result<()> {
        self.core.origin.check()?;
        self.core.crew.forget_hangs()
    }

    /// Answers every waiting call with `Stopped`, unloads the models, destroys the devices and joins the threads.
    ///
    /// It may be called from any thread and any number of times, and always gives the same report. It takes no longer
    /// than [`shutdown_timeout`](EngineBuilder::shutdown_timeout). Dropping the pending call does not stop it.
    pub fn shutdown(&self) -> Pending<ShutdownReport> {
        self.core.call(|core| {
            let reply = core.crew.shutdown();
            Ok(async move { reply.read().await })
        })
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("models", &self.models()).finish_non_exhaustive()
    }
}

impl Core {
    /// Starts a call, unless this is a forked child. `start` gives the wait for its answer.
    fn call<T, F>(self: &Arc<Self>, start: impl FnOnce(&Arc<Self>) -> Result<F>) -> Pending<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let started = self.origin.check().and_then(|()| start(self));
        Pending::new(self.origin, async move { started?.await })
    }

    fn check_running(&self) -> Result<()> {
        if self.crew.lifeline.stage() == Stage::Running { Ok(()) } else { Err(stopped()) }
    }

    fn rollout(&self, route: Arc<Route>) -> Rollout {
        Rollout { crew: self.crew.clone(), routes: self.routes.clone(), route }
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        if self.origin.is_forked() {
            return std::mem::forget((self.crew.clone(), self.routes.clone()));
        }
        self.crew.lifeline.advance(Stage::Stopping);
        if !on_engine_thread() && !process::exiting() {
            self.crew.lifeline.wait_for(Stage::Reported, Instant::now());
            process::retire();
        }
    }
}

/// Undoes a load or a swap whose caller has gone before taking the result.
struct Unclaimed<F: FnOnce()>(Option<F>, Arc<Core>);

impl<F: FnOnce()> Unclaimed<F> {
    fn claim(&mut self) -> &Arc<Core> {
        self.0 = None;
        &self.1
    }
}

impl<F: FnOnce()> Drop for Unclaimed<F> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|undo| undo());
    }
}
