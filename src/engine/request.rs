//! Requests: their options, their checks, and their way to a replica.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::model::Model;
use super::outputs::Outputs;
use super::pending::Pending;
use super::version::Version;
use crate::error::{Error, Result, bail, ensure, error};
use crate::options::Priority;
use crate::process::deadline;
use crate::registry::Replica;
use crate::scheduler::{QueuedRequest, Refusal, RequestOptions, Timer};
use crate::signature::TensorInfo;
use crate::stats::KernelTime;
use crate::tensor::Tensor;

impl Model {
    /// Starts a request with a tensor for each input, by name and in any order. It never blocks.
    ///
    /// The answer is `InvalidInput` for a wrong name, type or shape, and `Overloaded` if the model's queue is full.
    pub fn infer<N: AsRef<str>>(&self, inputs: impl IntoIterator<Item = (N, Tensor)>) -> Inference {
        self.request().infer(inputs)
    }

    /// Options for requests: a priority, a deadline, and whether to wait for room.
    pub fn request(&self) -> Request {
        self.request_with(RequestOptions::default())
    }

    pub(super) fn request_with(&self, options: RequestOptions) -> Request {
        Request { model: self.clone(), options, timeout: None, queue_timeout: None, needs_described_version: false }
    }

    /// Runs `inputs` alone a few times, and gives the median time of each kernel on the GPU. The CPU has none to give.
    pub fn profile<N: AsRef<str>>(&self, inputs: impl IntoIterator<Item = (N, Tensor)>) -> Pending<Vec<KernelTime>> {
        self.request().profile(inputs)
    }
}

/// Options for requests to one model, from [`Model::request`]. It can start any number of them.
///
/// ```
/// # use std::time::Duration;
/// # use vkserve::{Engine, ErrorKind, ModelSpec, Priority, Tensor};
/// # let engine = Engine::builder().start()?;
/// let wine = engine.load("wine", ModelSpec::file("src/cli/demo/models/wine.onnx")).wait()?;
/// let urgent = wine.request().priority(Priority::High).timeout(Duration::from_secs(10));
///
/// let outputs = urgent.infer([("x", Tensor::new([2, 13], vec![1.0_f32; 26])?)]).wait()?;
/// assert_eq!(outputs["probabilities"].shape(), [2, 3]);
///
/// let refused = urgent.infer([("x", Tensor::vector(vec![1.0_f32; 13]))]).wait().unwrap_err();
/// assert_eq!(refused.kind(), ErrorKind::InvalidInput);
/// assert_eq!(refused.to_string(), "input \"x\" has shape [13]; the model expects [N,13]");
/// # Ok::<(), vkserve::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    model: Model,
    options: RequestOptions,
    timeout: Option<Duration>,
    /// Bounds the time before the request's run begins.
    queue_timeout: Option<Duration>,
    /// Only the version that `model` describes may take the request.
    needs_described_version: bool,
}

impl Request {
    /// Which requests go first, in this model's queue and among the models of its device.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.options.priority = priority;
        self
    }

    /// Answers with `DeadlineExceeded` if there is no other answer by then, whatever the model is busy with. Among
    /// equal priorities the earliest deadline goes first. A request that could not be on time, going by recent runs,
    /// gets that answer early and never runs.
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.options.deadline = Some(deadline);
        self
    }

    /// A [`deadline`](Self::deadline) this long after each call of [`infer`](Self::infer). With both, the earlier holds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Whether a request that finds the queue full waits for room, up to its deadline. By default it is refused as
    /// `Overloaded`.
    pub fn wait_for_room(mut self, wait: bool) -> Self {
        self.options.wait_for_room = wait;
        self
    }

    /// As [`Model::infer`], with these options.
    pub fn infer<N: AsRef<str>>(&self, inputs: impl IntoIterator<Item = (N, Tensor)>) -> Inference {
        self.infer_borrowed(&borrow_inputs(&Vec::from_iter(inputs)))
    }

    /// Answers with `DeadlineExceeded` if the request's run has not begun within `timeout`.
    #[cfg(feature = "server")]
    pub(crate) fn queue_timeout(mut self, timeout: Duration) -> Self {
        self.queue_timeout = Some(timeout);
        self
    }

    /// As [`Self::infer`], on the version that the handle describes. Gives `None` if its requests go elsewhere by now.
    #[cfg(feature = "server")]
    pub(crate) fn infer_on_described_version<N: AsRef<str>>(
        mut self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Option<Inference> {
        self.needs_described_version = true;
        let inference = self.infer(inputs);
        (inference.was_admitted() || !self.model.is_outdated()).then_some(inference)
    }

    fn profile<N: AsRef<str>>(mut self, inputs: impl IntoIterator<Item = (N, Tensor)>) -> Pending<Vec<KernelTime>> {
        self.options.profile = true;
        self.model.core.call(|_| {
            let call = self.start(&borrow_inputs(&Vec::from_iter(inputs)))?;
            Ok(async move {
                call.request.reply.receive().await?;
                Ok(std::mem::take(&mut *call.request.kernel_times.lock()))
            })
        })
    }

    fn infer_borrowed(&self, inputs: &[NamedInput]) -> Inference {
        let mut weak_call = Weak::new();
        let pending = self.model.core.call(|_| {
            let call = self.start(inputs)?;
            weak_call = Arc::downgrade(&call);
            Ok(async move {
                let tensors = call.request.reply.receive().await?;
                let info = call.version.info()?;
                Ok(Outputs::new(info.clone(), call.version.number, tensors))
            })
        });
        Inference { pending, call: weak_call }
    }

    /// Runs inputs that have been checked, on a replica that is known to take them, and gives all outputs.
    pub(super) async fn infer_on_replica(
        &self,
        version: &Arc<Version>,
        replica: &Arc<Replica>,
        inputs: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let request = replica.enqueue(version.info()?, inputs, self.options).map_err(|refusal| match refusal {
            Refusal::Retired => error!(SequenceLost, "the sequence's version has been retired"),
            Refusal::Error(error) => error,
        });
        let request = request.inspect_err(|error| version.identity().metrics.refuse(error))?;
        let call = self.call_of(request, replica.clone(), version.clone(), None);
        call.request.reply.receive().await
    }

    /// Checks the inputs against the version that the handle reaches, and queues them at its least loaded replica.
    fn start(&self, inputs: &[NamedInput]) -> Result<Arc<InferenceCall>> {
        let timeout_end = self.timeout.map(|timeout| deadline(Instant::now(), timeout));
        let earliest = self.options.deadline.into_iter().chain(timeout_end).min();
        let options = RequestOptions { deadline: earliest, ..self.options };
        let model = &self.model;
        loop {
            let version = model.route.find(model.named_version);
            if self.needs_described_version && !version.as_ref().is_ok_and(|version| model.describes(version)) {
                bail!(ModelUnavailable, "model \"{}\" has been swapped", model.name());
            }
            let version = version.inspect_err(|error| model.metrics.refuse(error))?;
            let count_refusal = |error: &Error| version.identity().metrics.refuse(error);
            let info = version.info().inspect_err(count_refusal)?;
            let tensors = check_inputs(&info.inputs, inputs, &|_| false).inspect_err(count_refusal)?;
            let replica = version.least_loaded().clone();
            let request = match replica.enqueue(info, tensors.into_iter().flatten().collect(), options) {
                Ok(request) => request,
                // The version has been replaced or unloaded since `find`.
                Err(Refusal::Retired) => continue,
                Err(Refusal::Error(error)) => return Err(error).inspect_err(count_refusal),
            };
            let timeout = self.timeout.filter(|_| timeout_end == earliest);
            return Ok(Arc::new(self.call_of(request, replica, version, timeout)));
        }
    }

    /// Sets the timers of a request that has been queued. `timeout` is how an error names its deadline, if it came of one.
    fn call_of(
        &self,
        request: Arc<QueuedRequest>,
        replica: Arc<Replica>,
        version: Arc<Version>,
        timeout: Option<Duration>,
    ) -> InferenceCall {
        let model = self.model.clone();
        let mut call = InferenceCall { request, replica, version, timer: Mutex::new(None), queue_timer: None, model };
        call.queue_timer = self.queue_timeout.map(|timeout| call.limit_queue_time(timeout));
        if let Some(end) = call.request.options.deadline {
            call.set_deadline(end, timeout.unwrap_or(end.saturating_duration_since(call.request.created)));
        }
        call
    }
}

pub(super) type NamedInput<'a> = (&'a str, &'a Tensor);

/// Lets all that follows be compiled once, whatever type the caller's names have.
pub(super) fn borrow_inputs<N: AsRef<str>>(inputs: &[(N, Tensor)]) -> Vec<NamedInput<'_>> {
    inputs.iter().map(|(name, tensor)| (name.as_ref(), tensor)).collect()
}

/// Checks named tensors against `expected`, and puts them in its order. Only an optional input may be `None`.
pub(super) fn check_inputs(
    expected: &[TensorInfo],
    given: &[NamedInput],
    is_optional: &dyn Fn(usize) -> bool,
) -> Result<Vec<Option<Tensor>>> {
    let mut tensors = vec![None; expected.len()];
    for &(name, tensor) in given {
        let index = TensorInfo::index_of(expected, "input", name)?;
        expected[index].check(tensor)?;
        ensure!(tensors[index].replace(tensor.clone()).is_none(), InvalidInput, "input \"{name}\" was given twice");
    }
    if let Some(missing) = (0..expected.len()).find(|&index| tensors[index].is_none() && !is_optional(index)) {
        bail!(InvalidInput, "input \"{}\" is missing; give {}", expected[missing].name(), expected[missing]);
    }
    Ok(tensors)
}

/// A request that has started. `.await` it on any executor, or [`wait`](Self::wait) for it on any thread.
///
/// Dropping it cancels the request: one that is still queued never runs.
#[must_use = "a request is cancelled when it is dropped"]
#[derive(Debug)]
pub struct Inference {
    pending: Pending<Outputs>,
    call: Weak<InferenceCall>,
}

/// The caller's side of a request. It lives until the answer has been taken.
struct InferenceCall {
    request: Arc<QueuedRequest>,
    replica: Arc<Replica>,
    version: Arc<Version>,
    timer: Mutex<Option<Timer>>,
    queue_timer: Option<Timer>,
    model: Model,
}

impl Inference {
    /// Sets the [deadline](Request::deadline) to this long after [`Model::infer`] was called. This replaces any
    /// deadline that the request had.
    pub fn timeout(self, timeout: Duration) -> Self {
        if let Some(call) = self.call.upgrade().filter(|call| !call.model.core.owner.is_forked()) {
            call.set_deadline(deadline(call.request.created, timeout), timeout);
        }
        self
    }

    /// Says whether the request got into a queue. This holds only until the answer has been taken.
    #[cfg(feature = "server")]
    fn was_admitted(&self) -> bool {
        self.call.strong_count() > 0
    }

    /// Blocks this thread until the answer is there.
    pub fn wait(self) -> Result<Outputs> {
        let call = self.call.upgrade().filter(|call| !call.model.core.owner.is_forked());
        self.pending.wait_expecting(call.and_then(|call| call.replica.queue.expected_answer(&call.request)))
    }
}

impl Future for Inference {
    type Output = Result<Outputs>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.pending).poll(context)
    }
}

impl InferenceCall {
    /// `timeout` is how the error message names the `deadline`.
    fn set_deadline(&self, deadline: Instant, timeout: Duration) {
        self.replica.queue.set_deadline(&self.request, deadline);
        let request = self.request.clone();
        let replica = self.replica.clone();
        let expire = move || {
            let late = error!(DeadlineExceeded, "model \"{}\" did not answer within {timeout:?}", replica.name());
            replica.queue.answer(&request, Err(late));
        };
        *self.timer.lock() = Some(self.model.core.control.deadlines().set(deadline, Box::new(expire)));
    }

    fn limit_queue_time(&self, timeout: Duration) -> Timer {
        let request = self.request.clone();
        let replica = self.replica.clone();
        let expire = move || {
            let name = replica.name();
            let late = error!(DeadlineExceeded, "the request waited {timeout:?} in the queue of \"{name}\"");
            replica.queue.time_out(&request, late);
        };
        self.model.core.control.deadlines().set(deadline(self.request.created, timeout), Box::new(expire))
    }
}

impl Drop for InferenceCall {
    fn drop(&mut self) {
        self.replica.queue.cancel(&self.request);
    }
}

impl Request {
    pub(super) fn model(&self) -> &Model {
        &self.model
    }

    pub(super) fn options(&self) -> RequestOptions {
        self.options
    }

    /// These options with their timeout counted from now, so that several requests end at the same time.
    pub(super) fn with_fixed_deadline(&self) -> Self {
        let timeout_end = self.timeout.map(|timeout| deadline(Instant::now(), timeout));
        let deadline = self.options.deadline.into_iter().chain(timeout_end).min();
        Self { options: RequestOptions { deadline, ..self.options }, timeout: None, ..self.clone() }
    }

    /// These options for requests that only the version which `model` describes may take.
    #[cfg(any(feature = "pictures", feature = "text"))]
    pub(super) fn on_described_version(&self, model: Model) -> Self {
        Self { model, needs_described_version: true, ..*self }
    }
}
