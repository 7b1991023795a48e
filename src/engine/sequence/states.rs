//! The tensors that a sequence carries from one step to the next, and what the first step gets in their place.

use std::sync::Arc;

use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::options::State;
use crate::registry::ModelInfo;
use crate::signature::{Axis, TensorInfo};
use crate::tensor::{Dims, Tensor};

/// How exporters begin the names of a KV cache's inputs, and those of the outputs that belong to them.
const CACHE_PREFIXES: [(&str, &str); 2] = [("past_key_values", "present"), ("past", "present")];

/// A [`State`] that has been checked against a model.
#[derive(Clone)]
pub struct BoundState {
    pub input: usize,
    pub output: usize,
    pub is_returned: bool,
    initial: Option<Tensor>,
    /// Set for the cache of an encoder's keys or values. Only a decoder's first step gives it.
    is_set_once: bool,
}

/// The inputs of one step, in the model's order. A state's is `None` unless the caller has given it.
pub type StepInputs = Vec<Option<Tensor>>;

pub struct StateValues {
    info: Arc<ModelInfo>,
    states: Arc<[BoundState]>,
    /// One for each state, or none before the first step.
    values: Vec<Tensor>,
    /// The state and the axis of each size that was guessed for the running step, with that size.
    guesses: Vec<(usize, usize, usize)>,
}

impl BoundState {
    pub fn all(info: &ModelInfo, states: &[State]) -> Result<Vec<Self>> {
        let mut bound = Vec::<Self>::new();
        for state in states {
            let [input, output] = state.positions(&info.inputs, &info.outputs)?;
            let is_new = bound.iter().all(|earlier| earlier.input != input);
            ensure!(is_new, InvalidInput, "two states feed the input \"{}\"", state.input);
            let initial = state.initial.clone();
            bound.push(Self { input, output, is_returned: state.is_returned, initial, is_set_once: false });
        }
        Ok(bound)
    }

    /// The KV cache of a decoder that optimum, PyTorch or onnxruntime-genai has exported.
    pub fn of_kv_cache(info: &ModelInfo) -> Vec<Self> {
        let state_of = |input: &TensorInfo| {
            CACHE_PREFIXES.iter().find_map(|(past, present)| {
                let state = State::new(input.name(), format!("{present}{}", input.name().strip_prefix(past)?));
                let [input, output] = state.positions(&info.inputs, &info.outputs).ok()?;
                let is_set_once = state.input.contains(".encoder.");
                Some(Self { input, output, is_returned: false, initial: None, is_set_once })
            })
        };
        info.inputs.iter().filter_map(state_of).collect_small()
    }
}

impl StateValues {
    pub fn new(info: Arc<ModelInfo>, states: Arc<[BoundState]>) -> Self {
        Self { info, states, values: Vec::new(), guesses: Vec::new() }
    }

    /// Fills in the states that a step's caller has not given.
    pub fn complete(&mut self, mut inputs: StepInputs) -> Result<Vec<Tensor>> {
        self.guesses.clear();
        let given = if self.values.is_empty() { inputs.clone() } else { Vec::new() };
        for (index, state) in self.states.clone().iter().enumerate() {
            if inputs[state.input].is_none() {
                let known = self.values.get(index).or(state.initial.as_ref()).cloned();
                inputs[state.input] = Some(known.map_or_else(|| self.zeros(index, &given), Ok)?);
            }
        }
        Ok(inputs.into_iter().flatten().collect())
    }

    /// The states that follow from a step's `outputs`. They take effect with [`Self::set`].
    pub fn next(&self, outputs: &[Tensor]) -> Result<Vec<Tensor>> {
        for &(index, axis, guess) in &self.guesses {
            let BoundState { input, output, .. } = self.states[index];
            let shape = outputs[output].shape();
            let size = shape.get(axis).copied();
            if (guess == 0 && size == Some(0)) || (guess > 0 && size != Some(guess)) {
                let input = &self.info.inputs[input];
                bail!(InvalidInput, "state {input} came out as {}; give it in the first step", Dims(shape));
            }
        }
        let next = |(index, state): (usize, &BoundState)| match self.values.get(index) {
            Some(first) if state.is_set_once => Ok(first.clone()),
            _ => {
                let output = outputs[state.output].clone();
                self.info.inputs[state.input].check(&output).map_err(|error| error.context("the next state"))?;
                output.detached()
            }
        };
        self.states.iter().enumerate().map(next).collect_small()
    }

    pub fn set(&mut self, values: Vec<Tensor>) {
        self.values = values;
    }

    /// A dynamic axis has the size of the `given` inputs' axis of the same name, or else the output's fixed size. Any
    /// other is empty if the model makes it grow, and is otherwise taken for the batch.
    fn zeros(&mut self, index: usize, given: &[Option<Tensor>]) -> Result<Tensor> {
        let state = &self.states[index];
        let input = &self.info.inputs[state.input];
        let unranked = || error!(InvalidInput, "state {input} has no known rank; give it in the first step");
        let given = || self.info.inputs.iter().zip(given).filter_map(|(info, tensor)| Some((info, tensor.as_ref()?)));
        let size_named = |name: &str| {
            given().find_map(|(info, tensor)| {
                let axis = info.shape()?.iter().position(|axis| axis.name() == Some(name))?;
                tensor.shape().get(axis).copied()
            })
        };
        let rows = given().find_map(|(_, tensor)| tensor.shape().first().copied()).unwrap_or(1);
        let output_axes = self.info.outputs[state.output].shape().unwrap_or_default();
        let mut shape = Vec::new();
        for (at, axis) in input.shape().ok_or_else(unranked)?.iter().enumerate() {
            let size = axis.size().or_else(|| size_named(axis.name()?)).or_else(|| output_axes.get(at)?.size());
            shape.push(size.unwrap_or_else(|| {
                let grows = axis.name().is_some() && output_axes.get(at).is_none_or(|it| *it == Axis::Dynamic(None));
                let guess = if grows || state.is_set_once { 0 } else { rows };
                self.guesses.push((index, at, guess));
                guess
            }));
        }
        Tensor::zeros(input.dtype(), shape)
    }
}
