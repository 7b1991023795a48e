//! Requests: their options, their checks, and their way to a replica.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::route::Version;
use super::{Model, Outputs, Pending};
use crate::actors::{Alarm, Refusal, Terms, Ticket};
use crate::error::{Result, bail, ensure, error};
use crate::options::Priority;
use crate::process::deadline;
use crate::signature::TensorInfo;
use crate::stats::KernelTime;
use crate::tensor::Tensor;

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
    terms: Terms,
    timeout: Option<Duration>,
    /// Bounds the time before the request's run begins.
    queue_timeout: Option<Duration>,
    /// Whether only the version that `model` describes may take the request.
    is_pinned: bool,
}

impl Request {
    pub(super) fn new(model: Model) -> Self {
        Self { model, terms: Terms::default(), timeout: None, queue_timeout: None, is_pinned: false }
    }

    /// Which requests go first, in this model's queue and among the models of its device.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.terms.priority = priority;
        self
    }

    /// Answers with `DeadlineExceeded` if there is no other answer by then, whatever the model is busy with. Among
    /// equal priorities the earliest deadline goes first. A request that could not be on time, going by recent runs,
    /// gets that answer early and never runs.
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.terms.deadline = Some(deadline);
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
        self.terms.patient = wait;
        self
    }

    /// As [`Model::infer`], with these options.
    pub fn infer<N: AsRef<str>>(&self, inputs: impl IntoIterator<Item = (N, Tensor)>) -> Inference {
        let mut weak = Weak::new();
        let pending = self.model.core.call(|_| {
            let call = self.start(&Vec::from_iter(inputs))?;
            weak = Arc::downgrade(&call);
            Ok(async move {
                let tensors = call.ticket.reply.read().await?;
                Ok(Outputs::new(call.version.description(call.model.name())?.clone(), call.version.number, tensors))
            })
        });
        Inference { pending, call: weak }
    }

    /// Answers with `DeadlineExceeded` if the request's run has not begun within `timeout`.
    #[cfg(feature = "server")]
    pub(crate) fn queue_timeout(mut self, timeout: Duration) -> Self {
        self.queue_timeout = Some(timeout);
        self
    }

    /// As [`Self::infer`], on the version that the handle describes. Gives `None` if a swap has replaced that version.
    #[cfg(feature = "server")]
    pub(crate) fn infer_pinned<N: AsRef<str>>(
        mut self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Option<Inference> {
        self.is_pinned = true;
        let inference = self.infer(inputs);
        let has_started = inference.call.strong_count() > 0;
        (has_started || !self.model.is_outdated()).then_some(inference)
    }

    pub(super) fn profile<N: AsRef<str>>(
        mut self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Pending<Vec<KernelTime>> {
        self.terms.profiled = true;
        self.model.core.call(|_| {
            let call = self.start(&Vec::from_iter(inputs))?;
            Ok(async move { call.ticket.reply.read().await.map(|_| std::mem::take(&mut *call.ticket.kernels.lock())) })
        })
    }

    fn start(&self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Arc<Call>> {
        let timed = self.timeout.map(|timeout| deadline(Instant::now(), timeout));
        let terms = Terms { deadline: self.terms.deadline.into_iter().chain(timed).min(), ..self.terms };
        let route = &self.model.route;
        let (ticket, version) = loop {
            let version = route.current();
            if self.is_pinned && !Arc::ptr_eq(version.description(&route.name)?, &self.model.description) {
                bail!(ModelUnavailable, "model \"{}\" has been swapped", route.name);
            }
            let arranged = version.description(&route.name).and_then(|it| Ok((it, arrange(&it.inputs, inputs)?)));
            let submitted = arranged.map_err(Refusal::Error);
            match submitted.and_then(|(description, inputs)| version.least_loaded().submit(description, inputs, terms))
            {
                Ok(ticket) => break (ticket, version),
                // A swap came between.
                Err(Refusal::Retired) => {}
                Err(Refusal::Error(error)) => {
                    route.meters.refuse(&error);
                    return Err(error);
                }
            }
        };
        let _queue_alarm = self.queue_timeout.map(|timeout| self.expire_in_queue(ticket.clone(), timeout));
        let call = Arc::new(Call { ticket, version, alarm: Mutex::new(None), _queue_alarm, model: self.model.clone() });
        if let Some(deadline) = terms.deadline {
            let timeout = self.timeout.filter(|_| timed == terms.deadline);
            call.expire_at(deadline, timeout.unwrap_or(deadline.saturating_duration_since(call.ticket.made)));
        }
        Ok(call)
    }

    fn expire_in_queue(&self, ticket: Arc<Ticket>, timeout: Duration) -> Alarm {
        let route = self.model.route.clone();
        self.model.core.crew.deadlines().set(deadline(ticket.made, timeout), move || {
            if ticket.is_waiting() {
                let late =
                    error!(DeadlineExceeded, "the request waited {timeout:?} in the queue of \"{}\"", route.name);
                ticket.answer(Err(late));
            }
        })
    }
}

/// Checks named tensors against `expected`, and puts them in its order.
fn arrange(expected: &[TensorInfo], given: &[(impl AsRef<str>, Tensor)]) -> Result<Vec<Tensor>> {
    let mut tensors = vec![None; expected.len()];
    for (name, tensor) in given {
        let name = name.as_ref();
        let Some(index) = expected.iter().position(|input| input.name() == name) else {
            let names: Vec<_> = expected.iter().map(|input| format!("\"{}\"", input.name())).collect();
            let names = if names.is_empty() { "none".into() } else { names.join(", ") };
            bail!(InvalidInput, "the model has no input \"{name}\"; it takes {names}");
        };
        expected[index].check(tensor)?;
        ensure!(tensors[index].replace(tensor.clone()).is_none(), InvalidInput, "input \"{name}\" was given twice");
    }
    let missing = |input: &TensorInfo| error!(InvalidInput, "input \"{}\" is missing; give {input}", input.name());
    tensors.into_iter().zip(expected).map(|(tensor, input)| tensor.ok_or_else(|| missing(input))).collect()
}

/// A request that has started. `.await` it on any executor, or [`wait`](Self::wait) for it on any thread.
///
/// Dropping it cancels the request: one that is still queued never runs.
#[must_use = "a request is cancelled when it is dropped"]
#[derive(Debug)]
pub struct Inference {
    pending: Pending<Outputs>,
    call: Weak<Call>,
}

/// The caller's side of a request. It lives until the answer has been taken.
struct Call {
    ticket: Arc<Ticket>,
    version: Arc<Version>,
    alarm: Mutex<Option<Alarm>>,
    _queue_alarm: Option<Alarm>,
    model: Model,
}

impl Inference {
    /// Sets the [deadline](Request::deadline) to this long after [`Model::infer`] was called.
    pub fn timeout(self, timeout: Duration) -> Self {
        if let Some(call) = self.call.upgrade().filter(|call| !call.model.core.origin.is_forked()) {
            call.expire_at(deadline(call.ticket.made, timeout), timeout);
        }
        self
    }

    /// Blocks this thread until the answer is there.
    pub fn wait(self) -> Result<Outputs> {
        let call = self.call.upgrade().filter(|call| !call.model.core.origin.is_forked());
        self.pending.wait_expecting(call.and_then(|call| call.ticket.expected()))
    }
}

impl Future for Inference {
    type Output = Result<Outputs>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.pending).poll(context)
    }
}

impl Call {
    fn expire_at(&self, deadline: Instant, timeout: Duration) {
        let ticket = self.ticket.clone();
        let route = self.model.route.clone();
        ticket.set_deadline(deadline);
        let expire = move || {
            ticket.answer(Err(error!(DeadlineExceeded, "model \"{}\" did not answer within {timeout:?}", route.name)));
        };
        *self.alarm.lock() = Some(self.model.core.crew.deadlines().set(deadline, expire));
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.ticket.cancel();
    }
}
