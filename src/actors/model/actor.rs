//! The model actor's messages: load, run a batch, give up memory, and unload.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, ActorContext, Addr, AsyncContext, Context, Handler};

use super::context::ModelActorContext;
use super::executor::BatchExecutor;
use super::loaded_model::LoadedModel;
use super::warm_up::warm_up_inputs;
use crate::actors::messages::{ChildEvent, DeviceMsg, LoadMode, ModelMsg};
use crate::actors::threads::OnDrop;
use crate::backend::{FaultSite, HostMemory, Runner, RunnerStatus};
use crate::error::{Result, ensure};
use crate::process::{self, ExitHookRenewal, catch_panic};
use crate::registry::{ModelSource, Placement};
use crate::scheduler::Timer;
use crate::telemetry::Trace;

/// A model that has not run for this long gives its working memory on the host back to the system.
const IDLE_TIME: Duration = Duration::from_secs(3);
/// A model measures its kernels once its device has been idle for this long. On a busy device it looks ever less often.
const TUNING_DELAY: Duration = Duration::from_millis(100);
const MAX_TUNING_DELAY: Duration = Duration::from_secs(10);

/// The actor is not `Send`, because its runner is not. The fields drop in this order, also in an unwind.
///
/// A device can go to another thread:
///
/// ```
/// fn send(device: Box<dyn vkserve::testing::backend::Device>) {
///     std::thread::spawn(move || drop(device));
/// }
/// ```
///
/// but a runner cannot:
///
/// ```compile_fail,E0277
/// fn send(runner: vkserve::testing::backend::Runner) {
///     std::thread::spawn(move || drop(runner));
/// }
/// ```
pub struct ModelActor {
    /// `None` until the model is on its device.
    executor: Option<BatchExecutor>,
    context: Rc<ModelActorContext>,
    /// The device's number of pipelines after this actor's latest run.
    pipelines: usize,
    /// Counts runs, because the first few renew the exit hook.
    runs: u8,
    /// Set while the model holds working memory on the host. The timer stays set between runs, so a run sets none.
    idle_timer: Option<Timer>,
    last_run: Instant,
    /// Set while the model has untuned plans.
    tuning_timer: Option<Timer>,
    tuning_delay: Duration,
    /// A panic outside `LoadedModel::call` unwinds the actor. This then reports the exit, and the supervisor restarts the
    /// model as after any other failure.
    _report_exit: OnDrop,
}

impl Actor for ModelActor {
    type Context = Context<Self>;
}

impl Handler<ModelMsg> for ModelActor {
    type Result = ();

    fn handle(&mut self, message: ModelMsg, mailbox: &mut Context<Self>) {
        match message {
            ModelMsg::Load { source, mode, span } => self.on_load(source, mode, span, mailbox),
            ModelMsg::RunBatch => self.on_run_batch(mailbox),
            ModelMsg::Evict => self.on_evict(mailbox),
            ModelMsg::CheckIdle => self.on_check_idle(mailbox),
            ModelMsg::Tune => self.on_tune(mailbox),
            ModelMsg::Unload => self.on_unload(mailbox),
        }
    }
}

impl ModelActor {
    pub fn new(context: ModelActorContext) -> Self {
        let supervisor = context.supervisor.clone();
        let exited = DeviceMsg::Child { actor: context.handle.id, event: ChildEvent::Exited };
        Self {
            executor: None,
            context: Rc::new(context),
            pipelines: 0,
            runs: 0,
            idle_timer: None,
            last_run: Instant::now(),
            tuning_timer: None,
            tuning_delay: TUNING_DELAY,
            _report_exit: OnDrop::new(move || supervisor.do_send(exited)),
        }
    }

    fn on_load(&mut self, source: Arc<ModelSource>, mode: LoadMode, span: Trace, mailbox: &Context<Self>) {
        let context = self.context.clone();
        let attempt_span = || tracing::info_span!("attempt", device = context.device_info().id);
        let load = || match mode {
            LoadMode::Full => self.load(&source, mailbox.address()),
            LoadMode::DescribeOnly => {
                source.describe(&context.engine.cpu_pool, &context.replica().options).map(ChildEvent::Described)
            }
        };
        let outcome = catch_panic(|| span.child(attempt_span).in_scope(load)).flatten();
        // The span ends before the caller hears of the load, and a lazy model must keep nothing of its file.
        drop(span);
        drop(source);
        self.note_run(mailbox);
        context.handle.session.update_memory_gauges();
        context.report(match outcome {
            Ok(event) => event,
            Err(error) if context.handle.has_reached_device() => ChildEvent::Failed(context.classify(error)),
            Err(error) => ChildEvent::Failed(error),
        });
    }

    /// Imports the model, brings it to the device, and warms it up.
    fn load(&mut self, source: &Arc<ModelSource>, own_address: Addr<Self>) -> Result<ChildEvent> {
        let context = &self.context;
        let options = &context.replica().options;
        let (graph, info) = source.graph(&context.engine.cpu_pool, options)?;
        let is_unchanged = context.replica().info().is_none_or(|registered| registered == info);
        ensure!(is_unchanged, InvalidModel, "its file holds another network than when the model was registered");
        let warm_ups = warm_up_inputs(&info.inputs, info.batch_layout.as_ref().ok(), &options.warm_ups)?;

        ensure!(context.handle.try_reach_device(), ModelUnavailable, "the load was cancelled");
        context.engine.diagnostics.faults.check(FaultSite::Load)?;
        process::block_if_process_exited();
        let _renewal = context.device_info().is_gpu().then(ExitHookRenewal::begin);
        let on_repack = |packed| source.replace_weights(packed);
        let runner = Runner::new(context.lease.device.clone().create_runner(graph, options.precision, &on_repack)?);
        let on_eviction = Arc::new(move || own_address.do_send(ModelMsg::Evict));
        let model = LoadedModel::new(runner, source.clone(), context.clone(), on_eviction);

        // From here on a failed load is freed by `on_unload`, under the stall timer.
        let executor = self.executor.insert(BatchExecutor::new(model, info.clone(), context.clone()));
        let status = executor.model.finish_loading(warm_ups)?;
        let placement = Placement { actor: context.handle.id, session: context.handle.session.clone(), status };
        Ok(ChildEvent::Loaded { placement, info })
    }

    /// Each batch takes a message of its own, so that an eviction or an unload gets in between two batches.
    fn on_run_batch(&mut self, mailbox: &Context<Self>) {
        // Under `keep_clocks_up` most of these messages only look for a request, and must not count as runs.
        if self.has_prefetched() || !self.context.replica().queue.lock_backlog().is_empty() {
            self.run(BatchExecutor::run_next_batch, mailbox);
        }
        let handle = &self.context.handle;
        let stays_awake = |executor: &BatchExecutor| {
            executor.has_prefetched() || (handle.takes_requests() && executor.spin_for_request())
        };
        if self.executor.as_ref().is_some_and(stays_awake) {
            mailbox.address().do_send(ModelMsg::RunBatch);
        } else if handle.takes_requests() {
            // An actor that takes no requests would keep notifying itself. The queue is rearmed for its successor.
            handle.replica.queue.rearm();
        }
    }

    fn on_evict(&mut self, mailbox: &Context<Self>) {
        self.finish_prefetched_batch(mailbox);
        // A stopping actor gives its memory back with the `Unload` that follows.
        if self.context.handle.is_stopping() {
            return;
        }
        if let Some(executor) = &mut self.executor {
            executor.model.handle_eviction();
        }
    }

    fn on_check_idle(&mut self, mailbox: &Context<Self>) {
        if Instant::now() < self.idle_deadline() {
            return self.set_idle_timer(mailbox);
        }
        self.idle_timer = None;
        if let Some(executor) = &mut self.executor {
            executor.model.trim_host_memory();
        }
    }

    /// Each step takes a message of its own, so that a request gets in between two steps.
    fn on_tune(&mut self, mailbox: &Context<Self>) {
        let ModelActorContext { handle, lease, .. } = &*self.context;
        let Some(executor) = self.executor.as_mut().filter(|_| handle.takes_requests() && !process::exiting()) else {
            self.tuning_timer = None;
            return;
        };
        let is_idle = !executor.has_prefetched() && lease.gate.is_idle(TUNING_DELAY);
        if is_idle && executor.model.tune() {
            self.tuning_delay = TUNING_DELAY;
            return mailbox.address().do_send(ModelMsg::Tune);
        }
        self.tuning_delay = (2 * self.tuning_delay).min(MAX_TUNING_DELAY);
        self.tuning_timer = None;
        self.schedule_tuning(mailbox);
    }

    fn on_unload(&mut self, mailbox: &mut Context<Self>) {
        self.finish_prefetched_batch(mailbox);
        process::block_if_process_exited();
        self.idle_timer = None;
        self.tuning_timer = None;
        let handle = &self.context.handle;
        if let Some(mut executor) = self.executor.take() {
            executor.model.trim_host_memory();
            let status = executor.model.status().clone();
            let _ = catch_panic(|| drop(executor));
            let host_memory = HostMemory::default();
            let freed =
                RunnerStatus { weight_bytes: 0, working_bytes: 0, host_memory, plans: 0, untuned_plans: 0, ..status };
            handle.replica.update_status(handle.id, freed);
        }
        handle.session.update_memory_gauges();
        mailbox.stop();
    }

    fn has_prefetched(&self) -> bool {
        self.executor.as_ref().is_some_and(BatchExecutor::has_prefetched)
    }

    fn finish_prefetched_batch(&mut self, mailbox: &Context<Self>) {
        if self.has_prefetched() {
            self.run(BatchExecutor::finish_prefetched_batch, mailbox);
        }
    }

    /// Runs one batch. A driver may add exit handlers in a model's first runs and whenever it compiles, so the exit hook
    /// is renewed then.
    fn run(&mut self, run_batch: fn(&mut BatchExecutor), mailbox: &Context<Self>) {
        let Some(executor) = &mut self.executor else { return };
        if self.context.device_info().is_gpu() {
            let _renewal = ExitHookRenewal::for_early_run(&mut self.runs);
            run_batch(executor);
            let pipelines = self.context.lease.device.status().pipelines;
            if self.pipelines != pipelines {
                self.pipelines = pipelines;
                process::renew_exit_hook();
            }
        } else {
            run_batch(executor);
        }
        self.note_run(mailbox);
    }

    /// Restarts the idle time of a model that holds working memory on the host, and sees that a new plan gets tuned.
    fn note_run(&mut self, mailbox: &Context<Self>) {
        self.schedule_tuning(mailbox);
        if self.executor.as_ref().is_some_and(|executor| executor.model.status().host_memory.bytes > 0) {
            self.last_run = Instant::now();
            if self.idle_timer.is_none() {
                self.set_idle_timer(mailbox);
            }
        }
    }

    fn schedule_tuning(&mut self, mailbox: &Context<Self>) {
        let has_work = self.executor.as_ref().is_some_and(|executor| executor.model.status().untuned_plans > 0);
        if has_work && self.tuning_timer.is_none() {
            let address = mailbox.address();
            let tune = Box::new(move || address.do_send(ModelMsg::Tune));
            self.tuning_timer = Some(self.context.engine.deadlines.set(Instant::now() + self.tuning_delay, tune));
        }
    }

    fn set_idle_timer(&mut self, mailbox: &Context<Self>) {
        let address = mailbox.address();
        let check_idle = Box::new(move || address.do_send(ModelMsg::CheckIdle));
        self.idle_timer = Some(self.context.engine.deadlines.set(self.idle_deadline(), check_idle));
    }

    fn idle_deadline(&self) -> Instant {
        process::deadline(self.last_run, self.context.engine.diagnostics.overrides.idle_time.unwrap_or(IDLE_TIME))
    }
}
