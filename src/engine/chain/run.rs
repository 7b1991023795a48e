//! Answers a chain's requests. Each step is an ordinary request to its model, which starts once its inputs are there.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Instant;

use super::wiring::{WiredStep, Wiring, in_step};
use crate::collections::CollectSmall;
use crate::engine::core::EngineCore;
use crate::engine::inline_task::InlineTask;
use crate::engine::model::Model;
use crate::engine::outputs::Outputs;
use crate::engine::request::Inference;
use crate::error::{Result, ensure, error};
use crate::registry::Replica;
use crate::scheduler::{QueuedRequest, RequestOptions, engine_stopped};
use crate::telemetry::Trace;
use crate::tensor::Tensor;

/// How deeply chains may be steps of chains. This also ends a cycle that two loads at the same time have made.
const MAX_DEPTH: u8 = 16;

/// One request on its way through a chain. Dropping it cancels the steps that are running.
struct ChainRun {
    wiring: Arc<Wiring>,
    core: Weak<EngineCore>,
    request: Arc<QueuedRequest>,
    span: Trace,
    /// A tensor is here from the end of its step until the start of its last reader.
    tensors: Vec<Option<Tensor>>,
    /// For each tensor, the reads that are still to come.
    reads: Vec<usize>,
    /// For each step, the number of its inputs that are still to come.
    missing: Vec<usize>,
    ready: Vec<usize>,
    running: Vec<(usize, Inference)>,
}

/// Makes `replica` answer its requests by running the chain. It holds no handle, so it keeps no engine alive.
pub fn serve(wiring: Wiring, core: &Arc<EngineCore>, replica: &Arc<Replica>) {
    replica.mark_ready(wiring.info.clone());
    let wiring = Arc::new(wiring);
    let core = Arc::downgrade(core);
    let weak_replica = Arc::downgrade(replica);
    // A request that fails at once lets the next one into the queue. The task makes a loop of that recursion.
    let starter = InlineTask::new(poll_fn(move |_| {
        let Some(replica) = weak_replica.upgrade() else { return Poll::Ready(()) };
        for request in replica.queue.take_all() {
            start(&wiring, &core, &replica, request);
        }
        Poll::Pending
    }));
    replica.queue.set_notifier(Some(Arc::new(move || starter.waker().wake())));
}

fn start(wiring: &Arc<Wiring>, core: &Weak<EngineCore>, replica: &Arc<Replica>, request: Arc<QueuedRequest>) {
    let Some((inputs, span)) = request.begin_run() else { return };
    let mut run = ChainRun::new(wiring.clone(), core.clone(), request.clone(), span);
    for (tensor, input) in inputs.into_iter().enumerate() {
        run.give(tensor, input);
    }
    let replica = replica.clone();
    let task = InlineTask::new(async move {
        let started = Instant::now();
        let answer = poll_fn(|context| run.advance(context)).await;
        run.running.clear();
        let request = &run.request;
        let rows_and_queue_time = (request.shape.rows, started.saturating_duration_since(request.created));
        replica.model.metrics.batch([rows_and_queue_time].into_iter(), started.elapsed());
        replica.queue.answer(request, answer);
    });
    let waker = task.waker();
    request.hold_until_answered(Box::new(task));
    waker.wake();
}

impl ChainRun {
    fn new(wiring: Arc<Wiring>, core: Weak<EngineCore>, request: Arc<QueuedRequest>, span: Trace) -> Self {
        let missing: Vec<_> = wiring.steps.iter().map(|step| step.inputs.len()).collect_small();
        let mut reads: Vec<_> = wiring.readers.iter().map(Vec::len).collect_small();
        for &output in &wiring.outputs {
            reads[output] += 1;
        }
        let ready = (0..missing.len()).filter(|&step| missing[step] == 0).collect();
        Self {
            tensors: vec![None; reads.len()],
            reads,
            missing,
            ready,
            running: Vec::new(),
            wiring,
            core,
            request,
            span,
        }
    }

    /// Starts the steps that are ready, and takes the answers that have come, until neither is left to do.
    fn advance(&mut self, context: &mut Context) -> Poll<Result<Vec<Tensor>>> {
        let wiring = self.wiring.clone();
        let blame = |index: usize, error| in_step(error, index, &wiring.steps[index].model);
        let mut position = 0;
        loop {
            for index in std::mem::take(&mut self.ready) {
                let inference = self.start_step(&wiring.steps[index]).map_err(|error| blame(index, error))?;
                self.running.push((index, inference));
            }
            let Some((index, inference)) = self.running.get_mut(position) else { break };
            let index = *index;
            let Poll::Ready(answer) = Pin::new(inference).poll(context) else {
                position += 1;
                continue;
            };
            drop(self.running.swap_remove(position));
            answer
                .and_then(|outputs| self.end_step(&wiring.steps[index], &outputs))
                .map_err(|error| blame(index, error))?;
        }
        if !self.running.is_empty() {
            return Poll::Pending;
        }
        Poll::Ready(wiring.outputs.iter().map(|&tensor| self.read(tensor)).collect_small())
    }

    /// The chain's own queue has admitted the request, so a step waits for room and is not refused.
    fn start_step(&mut self, step: &WiredStep) -> Result<Inference> {
        let core = self.core.upgrade().ok_or_else(engine_stopped)?;
        let chain_depth = self.request.options.chain_depth + 1;
        ensure!(chain_depth <= MAX_DEPTH, InvalidInput, "chains are nested more than {MAX_DEPTH} deep");
        let route = core.routes.find(&step.model);
        // A shutdown frees the models' names.
        core.check_running()?;
        let model = Model::new(&core, route?, step.version)?;
        let named = |(name, tensor): &(String, usize)| Ok((name.clone(), self.read(*tensor)?));
        let mut inputs: Vec<_> = step.inputs.iter().map(named).collect_small::<Result<_>>()?;
        if let Some(data) = &model.info.user_data.0 {
            inputs = data.inputs_for_model(&inputs)?;
        }
        let deadline = self.request.deadline();
        let options =
            RequestOptions { deadline, wait_for_room: true, profile: false, chain_depth, ..self.request.options };
        Ok(self.span.in_scope(|| model.request_with(options).infer(inputs)))
    }

    fn end_step(&mut self, step: &WiredStep, outputs: &Outputs) -> Result<()> {
        for (name, tensor) in &step.outputs {
            let output =
                outputs.get(name).ok_or_else(|| error!(ModelUnavailable, "it no longer has the output {name:?}"))?;
            let shown = match &outputs.info().user_data.0 {
                Some(data) => data.output_as_shown(name, output)?,
                None => output.clone(),
            };
            self.give(*tensor, shown);
        }
        Ok(())
    }

    fn give(&mut self, tensor: usize, value: Tensor) {
        self.tensors[tensor] = Some(value);
        for &reader in &self.wiring.readers[tensor] {
            self.missing[reader] -= 1;
            if self.missing[reader] == 0 {
                self.ready.push(reader);
            }
        }
    }

    fn read(&mut self, tensor: usize) -> Result<Tensor> {
        self.reads[tensor] -= 1;
        let value = if self.reads[tensor] == 0 { self.tensors[tensor].take() } else { self.tensors[tensor].clone() };
        value.ok_or_else(|| error!(Internal, "a chain read a tensor before its step had run"))
    }
}
