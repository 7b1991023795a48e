//! What a model is made from, and what it looks like from outside.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::stacking::{Form, Stacking};
use crate::cpu::CpuPool;
use crate::error::Result;
use crate::format;
use crate::graph::{Graph, Op, Port};
use crate::optimize::{BatchableGraph, optimize, prove_batchable};
use crate::options::{ModelOptions, SpecSource, UserData};
use crate::signature::TensorInfo;
use crate::tensor::Tensor;
use crate::weights::PackedModel;

#[derive(Debug, PartialEq)]
pub struct Description {
    pub inputs: Vec<TensorInfo>,
    pub outputs: Vec<TensorInfo>,
    pub user_data: UserData,
    pub(super) operators: BTreeMap<String, usize>,
    /// Or why its requests are not merged.
    pub(super) stacking: Result<Stacking, String>,
}

impl Description {
    /// The most rows of a batch, if requests are merged.
    #[cfg(feature = "server")]
    pub fn max_batch(&self) -> Option<usize> {
        self.stacking.as_ref().ok().map(|stacking| stacking.max_rows)
    }

    pub(super) fn form(&self, inputs: &[Tensor]) -> Result<Form> {
        self.stacking.as_ref().map_or_else(|_| Ok(Form::whole(inputs)), |stacking| stacking.form(inputs))
    }
}

/// Shared by the replicas of a model. The first actor to import it leaves the result here, so that a fallback or a
/// restart serves the same model even if its file has changed or gone.
pub struct Blueprint(Mutex<State>);

#[derive(Clone)]
enum State {
    Source(SpecSource),
    Imported(PackedModel, Arc<Description>),
}

impl Blueprint {
    pub(crate) fn new(source: SpecSource) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State::Source(source))))
    }

    /// Imports the model to check it, and keeps nothing.
    pub(super) fn describe(&self, cpu_pool: &CpuPool, options: &ModelOptions) -> Result<Arc<Description>> {
        Ok(self.read(cpu_pool, options)?.1)
    }

    pub(super) fn graph(&self, cpu_pool: &CpuPool, options: &ModelOptions) -> Result<(Arc<Graph>, Arc<Description>)> {
        let (mut packed_model, mut description) = self.read(cpu_pool, options)?;
        match &mut *self.0.lock() {
            State::Imported(earlier, described) => (packed_model, description) = (earlier.clone(), described.clone()),
            source => *source = State::Imported(packed_model.clone(), description.clone()),
        }
        Ok((packed_model.full_graph()?, description))
    }

    /// Takes a runner's form of the model in place of the earlier one, so that the host holds the weights once.
    pub(super) fn keep(&self, mut packed_model: PackedModel) {
        if let State::Imported(earlier, _) = &mut *self.0.lock() {
            std::mem::swap(earlier, &mut packed_model);
        }
    }

    fn read(&self, cpu_pool: &CpuPool, options: &ModelOptions) -> Result<(PackedModel, Arc<Description>)> {
        let evaluate = |op: &Op, inputs: &[Option<Tensor>]| cpu_pool.evaluate(op, inputs);
        let state = self.0.lock().clone();
        let imported = match state {
            State::Imported(packed_model, description) => return Ok((packed_model, description)),
            State::Source(source) => format::read(source, &options.outputs, &options.file_log, &evaluate)?,
        };
        let adapted = format::adapt(imported, &options.pictures, &options.poolings, &evaluate)?;
        let mut graph = optimize(adapted, &evaluate)?;

        // A static export keeps the signature of its file, whatever batches it is made to run.
        let infos = |ports: &[Port]| ports.iter().map(|port| port.info.clone()).collect::<Vec<_>>();
        let inputs = infos(graph.inputs());
        let outputs = infos(graph.outputs());
        let mut operators = BTreeMap::new();
        graph.nodes().iter().for_each(|node| *operators.entry(node.op.name()).or_default() += 1);
        check_input_names(&inputs, options)?;
        let user_data = options.import_hook.as_ref().map(|hook| hook.after_import(&inputs, &outputs));
        let user_data = user_data.transpose()?.unwrap_or_default();
        let rows = match options.batching.max_rows {
            1 => Err("its largest batch was set to 1".into()),
            _ => prove_batchable(&graph, options.batching.independent, &evaluate),
        };
        let stacking = match rows {
            Ok(BatchableGraph { graph: batched, stacked }) => {
                graph = batched;
                Ok(Stacking::new(&graph, &stacked, &options.batching)?)
            }
            Err(reason) => Err(reason),
        };
        Ok((
            PackedModel::new(Arc::new(graph)),
            Arc::new(Description { inputs, outputs, user_data, operators, stacking }),
        ))
    }
}

/// Checks the options that might not be used during the load: padding without batches, and a lazy model's warm-up.
fn check_input_names(inputs: &[TensorInfo], options: &ModelOptions) -> Result<()> {
    let padded = options.batching.padded.keys().map(|name| (name, "padding"));
    let warmed = options.warm_ups.iter().flat_map(BTreeMap::keys).map(|name| (name, "warming up"));
    for (name, purpose) in padded.chain(warmed) {
        TensorInfo::index_of(inputs, "input", name).map_err(|error| error.context(purpose))?;
    }
    Ok(())
}
