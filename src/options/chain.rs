//! One step of a chain of models.

/// One model of a [chain](crate::ModelSpec::chain), with the chain's names for its inputs and outputs.
#[derive(Clone, Debug)]
#[must_use]
pub struct ChainStep {
    pub(crate) model: String,
    pub(crate) version: Option<u64>,
    /// Each of the model's own names, with the chain's.
    pub(crate) inputs: Vec<(String, String)>,
    pub(crate) outputs: Vec<(String, String)>,
}

impl ChainStep {
    /// A step that runs whichever model has this name at the time.
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: model.into(), version: None, inputs: Vec::new(), outputs: Vec::new() }
    }

    /// Runs this version of the model, and not its default.
    pub fn version(mut self, version: u64) -> Self {
        self.version = Some(version);
        self
    }

    /// Gives the model's `input` the chain's `tensor`. Each of the model's inputs needs one.
    pub fn input(mut self, input: impl Into<String>, tensor: impl Into<String>) -> Self {
        self.inputs.push((input.into(), tensor.into()));
        self
    }

    /// Makes the model's `output` the chain's `tensor`.
    pub fn output(mut self, output: impl Into<String>, tensor: impl Into<String>) -> Self {
        self.outputs.push((output.into(), tensor.into()));
        self
    }
}
