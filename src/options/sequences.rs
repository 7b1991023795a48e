//! The options for sequences: which outputs feed which inputs, and the limits on open sequences.

use std::time::Duration;

use crate::error::{Error, Result, ensure};
use crate::signature::TensorInfo;
use crate::tensor::Tensor;

/// An input of a model that each step of a [`Sequence`](crate::Sequence) takes from an output of the step before.
#[derive(Clone, Debug)]
#[must_use]
pub struct State {
    pub(crate) input: String,
    pub(crate) output: String,
    pub(crate) initial: Option<Tensor>,
    pub(crate) is_returned: bool,
}

impl State {
    /// Feeds `input` from `output`. The first step gets zeros, or nothing along an axis that grows, as a KV cache's does.
    pub fn new(input: impl Into<String>, output: impl Into<String>) -> Self {
        Self { input: input.into(), output: output.into(), initial: None, is_returned: false }
    }

    /// What the first step gets in place of zeros.
    pub fn initial(mut self, tensor: Tensor) -> Self {
        self.initial = Some(tensor);
        self
    }

    /// Whether each step's answer has the output too. By default it stays in the sequence.
    pub fn returned(mut self, returned: bool) -> Self {
        self.is_returned = returned;
        self
    }

    /// Checks this state against a model, and gives the positions of its input and its output.
    pub(crate) fn positions(&self, inputs: &[TensorInfo], outputs: &[TensorInfo]) -> Result<[usize; 2]> {
        let in_context = |error: Error| error.context("a sequence's state");
        let input = TensorInfo::index_of(inputs, "input", &self.input).map_err(in_context)?;
        let output = TensorInfo::index_of(outputs, "output", &self.output).map_err(in_context)?;
        let fits = inputs[input].intersection(&outputs[output]).is_some();
        ensure!(fits, InvalidInput, "output {} cannot feed input {}", outputs[output], inputs[input]);
        self.initial.iter().try_for_each(|initial| inputs[input].check(initial)).map_err(in_context)?;
        Ok([input, output])
    }
}

/// The methods of [`ModelSpec`](crate::ModelSpec) document these fields.
#[derive(Clone, Debug)]
pub(crate) struct SequenceOptions {
    pub states: Vec<State>,
    pub max_open: usize,
    pub idle_timeout: Duration,
    pub drain_timeout: Duration,
}

impl Default for SequenceOptions {
    fn default() -> Self {
        Self {
            states: Vec::new(),
            max_open: 4096,
            idle_timeout: Duration::from_secs(60),
            drain_timeout: Duration::from_secs(30),
        }
    }
}
