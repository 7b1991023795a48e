//! What a task needs of the engine: work on the task workers, and requests to one version under one deadline.

use std::sync::Arc;

use parking_lot::Mutex;

use super::pending::Pending;
use super::request::{Inference, Request};
use crate::error::{ErrorKind, Result, error};
use crate::graph::Graph;
use crate::process::catch_panic;
use crate::registry::ModelInfo;
use crate::scheduler::{Promise, Reply, Timer};
use crate::tensor::Tensor;

/// Work on fewer bytes is done by the caller, in less time than a worker would take to wake.
const MAX_INLINE_BYTES: usize = 2 << 10;

/// One call of a task, such as the embedding of some texts. Clones belong to the same call.
#[derive(Clone)]
pub struct TaskCall {
    request: Request,
    #[cfg_attr(not(feature = "text"), expect(dead_code))]
    pub version: u64,
}

/// A result that a worker is making. Dropping it cancels the work, or drops what that has made.
pub struct Work<T> {
    /// The worker and the timer race to take the promise.
    promise: Arc<Mutex<Option<Promise<T>>>>,
    reply: Arc<Reply<T>>,
    _timer: Option<Timer>,
}

impl Request {
    /// Starts a task. `start` returns the future of its answer. If a swap retires the version meanwhile, `start` is
    /// called again, so that the whole answer comes from one version and from that version's tokenizer.
    pub(crate) fn run_task<T, F>(&self, start: impl Fn(TaskCall) -> Result<F> + Send + 'static) -> Pending<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.model().core.call(|_| {
            let request = self.with_fixed_deadline();
            let mut call = TaskCall::new(&request)?;
            let mut answer = start(call.clone())?;
            Ok(async move {
                loop {
                    match answer.await {
                        Err(error)
                            if error.kind() == ErrorKind::ModelUnavailable && call.request.model().is_outdated() => {}
                        answer => return answer,
                    }
                    call = TaskCall::new(&request)?;
                    answer = start(call.clone())?;
                }
            })
        })
    }
}

impl TaskCall {
    /// A call that finds room in the model's queue is admitted as a whole: its requests wait for room if they must.
    fn new(request: &Request) -> Result<Self> {
        let handle = request.model();
        handle.core.check_running()?;
        let version = handle.route.find(handle.named_version)?;
        let model = handle.describing(&version)?;
        let request = request.on_described_version(model);
        let has_room = version.least_loaded().queue.can_grow();
        Ok(Self { request: if has_room { request.wait_for_room(true) } else { request }, version: version.number })
    }

    pub fn model_name(&self) -> &str {
        self.request.model().name()
    }

    pub fn info(&self) -> &Arc<ModelInfo> {
        &self.request.model().info
    }

    pub fn infer(&self, inputs: Vec<(&str, Tensor)>) -> Inference {
        self.request.infer(inputs)
    }

    /// Runs a small graph on the calling thread, with the CPU's workers for its larger nodes.
    pub fn evaluate(&self, graph: &Graph, inputs: Vec<Tensor>) -> Result<Tensor> {
        let cpu_pool = self.request.model().core.control.cpu_pool();
        graph.evaluate(inputs, &|op, operands| cpu_pool.evaluate(op, operands))
    }

    /// Starts `work` on so many `bytes`, at the call's priority. Its result is `DeadlineExceeded` once the call is late.
    pub fn work<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Work<T> {
        let (promise, reply) = Promise::with_reply();
        let promise = Arc::new(Mutex::new(Some(promise)));
        let mut started = Work { promise: promise.clone(), reply, _timer: None };
        if bytes <= MAX_INLINE_BYTES {
            fulfil(&promise, catch_panic(|| work(self)).flatten());
            return started;
        }
        let control = &self.request.model().core.control;
        let options = self.request.options();
        started._timer = options.deadline.map(|deadline| {
            let promise = promise.clone();
            let late = error!(DeadlineExceeded, "the inputs of model \"{}\" were not ready in time", self.model_name());
            control.deadlines().set(deadline, Box::new(move || fulfil(&promise, Err(late))))
        });
        let job = Job { call: self.clone(), promise: promise.clone() };
        if let Err(error) = control.task_workers().spawn(options.priority, bytes, Box::new(move || job.run(work))) {
            // The refused job has been dropped, and has answered as if the engine had stopped.
            let (refusal, reply) = Promise::with_reply();
            refusal.fulfil(Err(error));
            started.reply = reply;
        }
        started
    }
}

/// If a job is dropped before it has run, its promise answers that the engine has stopped.
struct Job<T> {
    call: TaskCall,
    promise: Arc<Mutex<Option<Promise<T>>>>,
}

impl<T: Send + 'static> Job<T> {
    fn run(self, work: impl FnOnce(&TaskCall) -> Result<T>) {
        let is_awaited = self.promise.lock().is_some();
        if is_awaited {
            fulfil(&self.promise, catch_panic(|| work(&self.call)).flatten());
        }
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        let _promise = self.promise.lock().take();
    }
}

fn fulfil<T: Send + 'static>(promise: &Mutex<Option<Promise<T>>>, result: Result<T>) {
    let promise = promise.lock().take();
    if let Some(promise) = promise {
        promise.fulfil(result);
    }
}

impl<T> Work<T> {
    pub async fn result(self) -> Result<T> {
        self.reply.receive().await
    }
}

impl<T> Drop for Work<T> {
    fn drop(&mut self) {
        let _promise = self.promise.lock().take();
    }
}
