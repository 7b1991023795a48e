//! Triton's `sequence_batching`: the states that the server keeps for a sequence, and the control inputs that it fills in.

use std::time::Duration;

use super::pbtxt::PbtxtMessage;
use super::shapes::parse_data_type;
use crate::collections::CollectSmall;
use crate::error::{bail, ensure, error};
use crate::protocol::parse_shape;
use crate::server::request::{SequenceId, SequenceStep};
use crate::{DType, Result, State, Tensor, TensorInfo};

/// Triton's default.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct SequenceBatching {
    pub idle_timeout: Duration,
    pub batch_delay: Option<Duration>,
    pub states: Vec<DeclaredState>,
    pub controls: Vec<ControlInput>,
}

pub struct DeclaredState {
    input: String,
    pub output: String,
    dtype: DType,
    /// The shape of the initial state, without the batch axis.
    shape: Vec<usize>,
    /// The file in the model's folder `initial_state` that has its elements. Without one they are zeros.
    pub data_file: Option<String>,
}

/// An input that tells the model where a step stands in its sequence.
#[derive(Clone)]
pub struct ControlInput {
    pub name: String,
    kind: ControlKind,
}

/// A flag has its value for false, and then for true.
#[derive(Clone)]
enum ControlKind {
    Start([Tensor; 2]),
    End([Tensor; 2]),
    /// This is always true, since a batch has no empty rows.
    Ready([Tensor; 2]),
    Id(DType),
}

impl SequenceBatching {
    pub fn read(message: &mut PbtxtMessage) -> Result<Self> {
        ensure!(!message.boolean("iterative_sequence")?, Unsupported, "vkserve does not have `iterative_sequence`");
        let idle_timeout = message.duration("max_sequence_idle_microseconds")?.unwrap_or(IDLE_TIMEOUT);
        let mut read = Self { idle_timeout, batch_delay: None, states: Vec::new(), controls: Vec::new() };
        for strategy in ["direct", "oldest"] {
            message.read_messages(strategy, &mut |strategy| {
                read.batch_delay = strategy.duration("max_queue_delay_microseconds")?;
                Ok(())
            })?;
        }
        message.read_messages("state", &mut |state| DeclaredState::read(state).map(|state| read.states.push(state)))?;
        message.read_messages("control_input", &mut |input| {
            let name: String = input.required("name")?;
            input.read_messages("control", &mut |control| {
                let kind =
                    ControlKind::read(control).map_err(|error| error.context(format_args!("control {name:?}")))?;
                read.controls.push(ControlInput { name: name.clone(), kind });
                Ok(())
            })
        })?;
        Ok(read)
    }
}

impl DeclaredState {
    fn read(message: &mut PbtxtMessage) -> Result<Self> {
        message.skip(&["use_same_buffer_for_input_output", "use_growable_memory"]);
        // Without an initial state, Triton gives an axis of any size one element.
        let dims: Vec<_> =
            message.values::<i64>("dims")?.into_iter().map(|size| if size == -1 { 1 } else { size }).collect();
        let mut state = Self {
            input: message.required("input_name")?,
            output: message.required("output_name")?,
            dtype: parse_data_type(&message.required::<String>("data_type")?)?,
            shape: parse_shape(&dims)?,
            data_file: None,
        };
        message.read_messages("initial_state", &mut |initial| {
            initial.skip(&["name", "data_type", "zero_data"]);
            state.shape = parse_shape(&initial.values("dims")?)?;
            state.data_file = initial.value("data_file")?;
            Ok(())
        })?;
        Ok(state)
    }

    /// `data` is the contents of the state's file, if it has one.
    pub fn to_state(&self, has_batch_axis: bool, data: Option<&[u8]>) -> Result<State> {
        let shape: Vec<_> = has_batch_axis.then_some(1).into_iter().chain(self.shape.iter().copied()).collect_small();
        let initial = match data {
            Some(bytes) => Tensor::from_bytes(self.dtype, shape, bytes),
            None => Tensor::zeros(self.dtype, shape),
        };
        let initial = initial.map_err(|error| error.context(format_args!("the initial state of {:?}", self.input)))?;
        Ok(State::new(&self.input, &self.output).initial(initial))
    }
}

impl ControlKind {
    fn read(message: &mut PbtxtMessage) -> Result<Self> {
        let kind = message.value::<String>("kind")?;
        Ok(match kind.as_deref() {
            None | Some("CONTROL_SEQUENCE_START" | "0") => Self::Start(false_and_true(message)?),
            Some("CONTROL_SEQUENCE_READY" | "1") => Self::Ready(false_and_true(message)?),
            Some("CONTROL_SEQUENCE_END" | "2") => Self::End(false_and_true(message)?),
            Some("CONTROL_SEQUENCE_CORRID" | "3") => {
                Self::Id(parse_data_type(&message.required::<String>("data_type")?)?)
            }
            Some(other) => bail!(InvalidInput, "`kind` cannot be {other:?}"),
        })
    }
}

fn false_and_true(message: &mut PbtxtMessage) -> Result<[Tensor; 2]> {
    message.skip_values("data_type", &["TYPE_INVALID", "0"]);
    let mut values: Vec<_> = message.values::<f32>("fp32_false_true")?.into_iter().map(Tensor::scalar).collect();
    values.extend(message.values::<i32>("int32_false_true")?.into_iter().map(Tensor::scalar));
    values.extend(message.booleans("bool_false_true")?.into_iter().map(Tensor::scalar));
    let wrong =
        |_| error!(InvalidInput, "give two values as `fp32_false_true`, `int32_false_true` or `bool_false_true`");
    values.try_into().map_err(wrong)
}

impl ControlInput {
    /// The input's value for one step. It has one element, and the rank of the model's input.
    pub fn value(&self, step: &SequenceStep, inputs: &[TensorInfo]) -> Result<Tensor> {
        let info = &inputs[TensorInfo::index_of(inputs, "input", &self.name)?];
        let value = match &self.kind {
            ControlKind::Start(flag) => flag[usize::from(step.starts)].clone(),
            ControlKind::End(flag) => flag[usize::from(step.ends)].clone(),
            ControlKind::Ready([_, ready]) => ready.clone(),
            &ControlKind::Id(dtype) => {
                let id = match (&step.id, dtype) {
                    (&SequenceId::Number(id), DType::I64) => i64::try_from(id).ok().map(Tensor::scalar),
                    (&SequenceId::Number(id), DType::I32) => i32::try_from(id).ok().map(Tensor::scalar),
                    _ => None,
                };
                id.ok_or_else(|| error!(InvalidInput, "input {info} cannot hold the sequence's id, {}", step.id))?
            }
        };
        let value = value.reshape(vec![1; info.shape().map_or(1, <[_]>::len)])?;
        info.check(&value)?;
        Ok(value)
    }
}
