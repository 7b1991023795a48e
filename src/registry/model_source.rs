//! Imports a model once for all its replicas and restarts, and describes its inputs, outputs and batching.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::collections::CollectSmall;
use crate::cpu::CpuPool;
use crate::device::WeightFormat;
use crate::error::{Result, ensure};
use crate::format::{ImportedModel, TaskSupport, import_model};
use crate::graph::{Graph, Op, Port, TokenPacking};
use crate::optimize::{BatchableGraph, optimize, prove_batchable, round_weights};
use crate::options::{ModelOptions, SpecSource, UserData};
use crate::scheduler::{BatchLayout, RequestShape};
use crate::signature::TensorInfo;
use crate::tensor::Tensor;
use crate::weights::PackedModel;

/// A model as its callers see it.
#[derive(Debug, PartialEq)]
pub struct ModelInfo {
    pub inputs: Vec<TensorInfo>,
    pub outputs: Vec<TensorInfo>,
    pub user_data: UserData,
    pub tasks: TaskSupport,
    /// The number of nodes of each operator.
    pub operators: BTreeMap<String, usize>,
    /// The error says why the model's requests are not merged.
    pub batch_layout: Result<BatchLayout, String>,
    /// For a chain, the name of each step's model.
    pub step_models: Vec<String>,
}

impl ModelInfo {
    pub(crate) fn of_chain(
        inputs: Vec<TensorInfo>,
        outputs: Vec<TensorInfo>,
        step_models: Vec<String>,
        options: &ModelOptions,
    ) -> Result<Self> {
        Ok(Self {
            user_data: check_options(&inputs, &outputs, options)?,
            inputs,
            outputs,
            tasks: TaskSupport::of_chain(),
            operators: BTreeMap::new(),
            batch_layout: Err("it is a chain, and each step is batched by its own model".into()),
            step_models,
        })
    }

    /// The most rows of a batch, if requests are merged.
    pub fn max_batch(&self) -> Option<usize> {
        self.batch_layout.as_ref().ok().map(|layout| layout.max_rows)
    }

    pub fn request_shape(&self, inputs: &[Tensor]) -> Result<RequestShape> {
        match &self.batch_layout {
            Ok(layout) => layout.request_shape(inputs),
            Err(_) => Ok(RequestShape::unbatched(inputs)),
        }
    }
}

/// The replicas of one version share their source. The first actor to import the model leaves the result here, so a
/// fallback or a restart serves the same model even if its file has changed or gone.
pub struct ModelSource(Mutex<SourceState>);

#[derive(Clone)]
enum SourceState {
    NotImported(SpecSource),
    Imported(Imported),
}

#[derive(Clone)]
struct Imported {
    model: PackedModel,
    info: Arc<ModelInfo>,
}

impl ModelSource {
    pub(crate) fn new(source: SpecSource) -> Arc<Self> {
        Arc::new(Self(Mutex::new(SourceState::NotImported(source))))
    }

    /// Imports the model to check it, and does not keep its weights.
    pub(crate) fn describe(&self, cpu_pool: &CpuPool, options: &ModelOptions) -> Result<Arc<ModelInfo>> {
        Ok(self.get_or_import(cpu_pool, options)?.info)
    }

    /// The optimised graph, with all its weights.
    pub(crate) fn graph(&self, cpu_pool: &CpuPool, options: &ModelOptions) -> Result<(Arc<Graph>, Arc<ModelInfo>)> {
        let mut imported = self.get_or_import(cpu_pool, options)?;
        match &mut *self.0.lock() {
            // Another replica may have finished first.
            SourceState::Imported(first) => imported = first.clone(),
            state => *state = SourceState::Imported(imported.clone()),
        }
        Ok((imported.model.full_graph()?, imported.info))
    }

    /// Keeps a runner's packed weights in place of the earlier ones, so that the host holds them only once.
    pub fn replace_weights(&self, mut model: PackedModel) {
        if let SourceState::Imported(imported) = &mut *self.0.lock() {
            // The earlier weights are freed outside the lock.
            std::mem::swap(&mut imported.model, &mut model);
        }
    }

    fn get_or_import(&self, cpu_pool: &CpuPool, options: &ModelOptions) -> Result<Imported> {
        let state = self.0.lock().clone();
        match state {
            SourceState::Imported(imported) => Ok(imported),
            SourceState::NotImported(source) => import(source, cpu_pool, options),
        }
    }
}

/// Reads the file, adds pre- and post-processing, optimises the graph, and finds out whether its requests can be merged.
fn import(source: SpecSource, cpu_pool: &CpuPool, options: &ModelOptions) -> Result<Imported> {
    let evaluate = |op: &Op, inputs: &[Option<Tensor>]| cpu_pool.evaluate(op, inputs);
    let ImportedModel { graph, packing, tasks } = import_model(source, options, &evaluate)?;
    let mut graph = optimize(graph, &evaluate)?;
    match options.weights {
        WeightFormat::File => {}
        WeightFormat::Int8 => round_weights(&mut graph, 8)?,
        WeightFormat::Int4 => round_weights(&mut graph, 4)?,
    }

    // The signature is taken first: a model that was exported for one row keeps it, though it is made to run batches.
    let infos = |ports: &[Port]| ports.iter().map(|port| port.info.clone()).collect_small::<Vec<_>>();
    let inputs = packing.as_ref().map_or_else(|| infos(graph.inputs()), TokenPacking::request_inputs);
    let outputs = infos(graph.outputs());
    let mut operators = BTreeMap::new();
    for node in graph.nodes() {
        *operators.entry(node.op.name()).or_default() += 1;
    }
    let user_data = check_options(&inputs, &outputs, options)?;
    let batching = &options.batching;
    let has_lengths = packing.is_some() || !batching.padded.is_empty();
    ensure!(has_lengths || batching.tokens.is_none(), InvalidInput, "a token budget needs a padded input");
    let batch_layout = match packing {
        Some(packing) => Ok(BatchLayout::packed(packing, outputs.len(), batching)),
        None if batching.max_rows == Some(1) => Err("its largest batch was set to 1".into()),
        None => match prove_batchable(&graph, batching.independent, &evaluate) {
            Ok(BatchableGraph { graph: batched, stacked }) => {
                graph = batched;
                Ok(BatchLayout::new(&graph, &stacked, batching)?)
            }
            Err(reason) => Err(reason),
        },
    };
    let info = ModelInfo { inputs, outputs, user_data, tasks, operators, batch_layout, step_models: Vec::new() };
    Ok(Imported { model: PackedModel::new(Arc::new(graph)), info: Arc::new(info) })
}

/// Checks the options that might not be used during the load, such as a lazy model's warm-up. Then runs the import hook.
fn check_options(inputs: &[TensorInfo], outputs: &[TensorInfo], options: &ModelOptions) -> Result<UserData> {
    let padded = options.batching.padded.keys().map(|name| (name, "padding"));
    let warmed = options.warm_ups.iter().flat_map(|shapes| shapes.keys()).map(|name| (name, "warming up"));
    for (name, purpose) in padded.chain(warmed) {
        TensorInfo::index_of(inputs, "input", name).map_err(|error| error.context(purpose))?;
    }
    for state in &options.sequences.states {
        state.positions(inputs, outputs)?;
    }
    options.import_hook.as_ref().map_or_else(|| Ok(UserData::default()), |hook| hook.after_import(inputs, outputs))
}
