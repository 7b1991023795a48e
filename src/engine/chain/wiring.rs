//! Checks a chain's steps against their models, and finds the chain's inputs and outputs.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::collections::CollectSmall;
use crate::engine::route_table::RouteTable;
use crate::error::{Error, Result, bail, ensure, error};
use crate::options::{ChainStep, ModelOptions};
use crate::registry::ModelInfo;
use crate::signature::TensorInfo;

const MAX_STEPS: usize = 1024;

/// A chain whose steps fit together. Its tensors are numbered, and its inputs come first.
pub struct Wiring {
    pub info: Arc<ModelInfo>,
    pub(super) steps: Vec<WiredStep>,
    /// For each tensor, the steps that read it. A step is listed once for each input that it gives the tensor.
    pub(super) readers: Vec<Vec<usize>>,
    pub(super) outputs: Vec<usize>,
}

pub(super) struct WiredStep {
    pub model: String,
    pub version: Option<u64>,
    /// Each of the model's own names, with the number of the chain's tensor.
    pub inputs: Vec<(String, usize)>,
    pub outputs: Vec<(String, usize)>,
}

/// What a step's model says of the tensors that the step reads and gives, under the chain's names.
struct StepTensors {
    inputs: Vec<TensorInfo>,
    outputs: Vec<TensorInfo>,
}

/// A chain's tensors, in the order in which they were first named.
#[derive(Default)]
struct TensorTable {
    infos: Vec<TensorInfo>,
    numbers: HashMap<String, usize>,
}

impl Wiring {
    pub fn new(name: &str, steps: &[ChainStep], options: &ModelOptions, routes: &RouteTable) -> Result<Self> {
        let count = steps.len();
        ensure!((1..=MAX_STEPS).contains(&count), InvalidInput, "a chain takes 1 to {MAX_STEPS} steps, not {count}");
        let is_adapted = !options.pictures.is_empty() || !options.poolings.is_empty();
        ensure!(!is_adapted, InvalidInput, "a chain takes no `pool` or `picture`: set those on its steps' models");
        let step_models: Vec<_> = steps.iter().map(|step| step.model.clone()).collect_small();
        ensure_not_reached(name, &step_models, routes)?;

        let described = |(index, step): (usize, &ChainStep)| {
            StepTensors::of(step, routes).map_err(|error| in_step(error, index, &step.model))
        };
        let described = steps.iter().enumerate().map(described).collect_small::<Result<Vec<_>>>()?;
        let (tensors, input_count) = TensorTable::of(steps, &described)?;
        let numbered = |names: &[(String, String)]| {
            names.iter().map(|(own, tensor)| (own.clone(), tensors.numbers[tensor])).collect_small()
        };
        let wired = |ChainStep { model, version, inputs, outputs }: &ChainStep| WiredStep {
            model: model.clone(),
            version: *version,
            inputs: numbered(inputs),
            outputs: numbered(outputs),
        };
        let steps: Vec<_> = steps.iter().map(wired).collect_small();
        let mut readers = vec![Vec::new(); tensors.infos.len()];
        for (index, step) in steps.iter().enumerate() {
            for &(_, tensor) in &step.inputs {
                readers[tensor].push(index);
            }
        }
        ensure_acyclic(&steps, &readers, &tensors.infos, input_count)?;

        let outputs: Vec<_> = match &options.outputs[..] {
            [] => (input_count..readers.len()).filter(|&tensor| readers[tensor].is_empty()).collect(),
            names => {
                names.iter().map(|name| TensorInfo::index_of(&tensors.infos, "tensor", name)).collect::<Result<_>>()?
            }
        };
        ensure!(!outputs.is_empty(), InvalidInput, "no step of the chain gives an output");
        let output_infos = outputs.iter().map(|&tensor| tensors.infos[tensor].clone()).collect_small();
        let info = ModelInfo::of_chain(tensors.infos[..input_count].to_vec(), output_infos, step_models, options)?;
        Ok(Self { info: Arc::new(info), steps, readers, outputs })
    }
}

impl StepTensors {
    fn of(step: &ChainStep, routes: &RouteTable) -> Result<Self> {
        let version = routes.find(&step.model)?.find(step.version)?;
        let ModelInfo { inputs, outputs, user_data, .. } = &**version.info()?;
        for input in inputs {
            let count = step.inputs.iter().filter(|(name, _)| name == input.name()).count();
            ensure!(count == 1, InvalidInput, "its input {input} needs one of the chain's tensors, and gets {count}");
        }
        let mut tensors = Self { inputs: Vec::new(), outputs: Vec::new() };
        for (name, tensor) in &step.inputs {
            let own = &inputs[TensorInfo::index_of(inputs, "input", name)?];
            let shown = user_data.0.as_ref().map_or_else(|| own.clone(), |data| data.shown_input(own));
            tensors.inputs.push(shown.renamed(tensor));
        }
        for (name, tensor) in &step.outputs {
            let own = &outputs[TensorInfo::index_of(outputs, "output", name)?];
            let shown = user_data.0.as_ref().map_or_else(|| own.clone(), |data| data.shown_output(own));
            tensors.outputs.push(shown.renamed(tensor));
        }
        Ok(tensors)
    }
}

impl TensorTable {
    /// Also returns the number of the chain's inputs.
    fn of(steps: &[ChainStep], described: &[StepTensors]) -> Result<(Self, usize)> {
        let mut given = HashSet::new();
        for output in described.iter().flat_map(|step| &step.outputs) {
            ensure!(
                given.insert(output.name()),
                InvalidInput,
                "two outputs give the chain's tensor {:?}",
                output.name()
            );
        }
        let mut table = Self::default();
        let read =
            || described.iter().enumerate().flat_map(|(index, step)| step.inputs.iter().map(move |it| (index, it)));
        for (_, input) in read().filter(|(_, input)| !given.contains(input.name())) {
            table.add(input);
        }
        let input_count = table.infos.len();
        for output in described.iter().flat_map(|step| &step.outputs) {
            table.add(output);
        }
        for (index, input) in read() {
            let known = &mut table.infos[table.numbers[input.name()]];
            let mismatch = || error!(InvalidInput, "it takes {input}, but the chain has {known}");
            *known = known.intersection(input).ok_or_else(|| in_step(mismatch(), index, &steps[index].model))?;
        }
        Ok((table, input_count))
    }

    fn add(&mut self, info: &TensorInfo) {
        self.numbers.entry(info.name().into()).or_insert_with(|| {
            self.infos.push(info.clone());
            self.infos.len() - 1
        });
    }
}

pub(super) fn in_step(error: Error, index: usize, model: &str) -> Error {
    error.context(format_args!("step {} (model \"{model}\")", index + 1))
}

/// Fails if some step can never have all its inputs.
fn ensure_acyclic(steps: &[WiredStep], readers: &[Vec<usize>], infos: &[TensorInfo], input_count: usize) -> Result<()> {
    let mut missing: Vec<_> = steps.iter().map(|step| step.inputs.len()).collect_small();
    let given_by = |step: usize| steps[step].outputs.iter().map(|&(_, tensor)| tensor);
    let without_inputs = (0..steps.len()).filter(|&step| missing[step] == 0);
    let mut known: Vec<_> = (0..input_count).chain(without_inputs.flat_map(given_by)).collect();
    while let Some(tensor) = known.pop() {
        for &reader in &readers[tensor] {
            missing[reader] -= 1;
            if missing[reader] == 0 {
                known.extend(given_by(reader));
            }
        }
    }
    let stuck = (0..steps.len()).filter(|&step| missing[step] > 0);
    let names: Vec<_> = stuck.flat_map(given_by).map(|tensor| infos[tensor].name()).collect_small();
    ensure!(missing.iter().all(|&count| count == 0), InvalidInput, "the chain has a cycle among its tensors {names:?}");
    Ok(())
}

/// Fails if one of `models` is the chain `name` itself, or is a chain that leads to it.
fn ensure_not_reached(name: &str, models: &[String], routes: &RouteTable) -> Result<()> {
    let mut visited = HashSet::new();
    let mut pending: Vec<_> = models.iter().map(|model| (model.clone(), model.as_str())).collect_small();
    while let Some((model, first)) = pending.pop() {
        if model == name {
            bail!(InvalidInput, "the chain \"{name}\" has a cycle: its step's model \"{first}\" leads back to it");
        }
        let Some(route) = routes.find(&model).ok().filter(|_| visited.insert(model)) else { continue };
        for version in route.serving() {
            let step_models = version.info().map_or(&[][..], |info| &info.step_models);
            pending.extend(step_models.iter().map(|model| (model.clone(), first)));
        }
    }
    Ok(())
}
