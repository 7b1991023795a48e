//! How one model's requests become rows of a batch, and its outputs answers again. Plain data.

use std::iter::repeat_n;
use std::ops::Range;

use half::f16;

use crate::backend::BatchedInput;
use crate::error::{Result, bail, ensure, error};
use crate::graph::Graph;
use crate::optimize::padded_axes;
use crate::options::Batching;
use crate::tensor::{DType, Dims, Element, Tensor, with_element};

/// A batch has no more input elements than this, unless one row has. A device is busy with far fewer.
const MOST_ELEMENTS: u64 = 16 << 20;
/// Requests merge only if they agree on the inputs without rows, and larger ones are not compared.
const MOST_COMMON_BYTES: usize = 256;

#[derive(Debug, PartialEq)]
pub struct Stacking {
    inputs: Vec<Role>,
    /// For each output, the axes that have the padded length.
    trimmed: Vec<Vec<usize>>,
    buckets: Vec<usize>,
    pub max_rows: usize,
    pub tokens: usize,
}

#[derive(Debug, PartialEq)]
enum Role {
    /// It has no rows.
    Common,
    Stacked,
    Padded {
        name: String,
        axis: usize,
        fill: Tensor,
    },
}

/// What the scheduler knows of one request's inputs.
#[derive(Clone, Debug)]
pub struct Form {
    pub rows: usize,
    /// Its own length, and that of its bucket. Both are 1 if nothing is padded.
    pub lengths: (usize, usize),
    /// Requests merge if theirs are equal. Without one it runs as it is, and counts as one row.
    pub family: Option<Vec<usize>>,
    /// The elements of a row: so many, and so many more for each unit of length.
    pub elements: (u64, u64),
}

impl Form {
    pub fn whole(inputs: &[Tensor]) -> Self {
        Self { rows: 1, lengths: (1, 1), family: None, elements: (inputs.iter().map(|it| it.len() as u64).sum(), 0) }
    }

    /// The input elements of a batch of such requests.
    pub fn size(&self, rows: usize, length: usize) -> u64 {
        (self.elements.0 + self.elements.1 * length as u64) * rows as u64
    }
}

impl Stacking {
    /// For a graph whose rows are independent, and its inputs that have them.
    pub fn new(graph: &Graph, stacked: &[bool], options: &Batching) -> Result<Self> {
        let mut inputs: Vec<_> =
            stacked.iter().map(|&has_rows| if has_rows { Role::Stacked } else { Role::Common }).collect();
        let mut padded = Vec::new();
        for (name, &(axis, fill)) in &options.padded {
            let index = graph.inputs().iter().position(|port| port.info.name() == name);
            let index = index.ok_or_else(|| error!(InvalidInput, "the model has no input \"{name}\" to pad"))?;
            let info = &graph.inputs()[index].info;
            let is_open = info.shape().and_then(|axes| axes.get(axis)).is_some_and(|axis| axis.size().is_none());
            ensure!(stacked[index] && axis > 0 && is_open, InvalidInput, "{info} has no length on axis {axis} to pad");
            let fill = scalar(info.dtype(), fill).ok_or_else(|| error!(InvalidInput, "{info} cannot hold {fill}"))?;
            inputs[index] = Role::Padded { name: name.clone(), axis, fill };
            padded.push((index, axis));
        }
        let trimmed =
            if padded.is_empty() { vec![Vec::new(); graph.outputs().len()] } else { padded_axes(graph, &padded)? };
        Ok(Self {
            inputs,
            trimmed,
            buckets: options.buckets.clone(),
            max_rows: options.max_rows,
            tokens: options.tokens,
        })
    }

    pub fn form(&self, inputs: &[Tensor]) -> Result<Form> {
        let mut rows = None;
        let mut length = None;
        let mut family = Vec::new();
        let mut elements = (0, 0);
        for (role, tensor) in self.inputs.iter().zip(inputs) {
            let shape = tensor.shape();
            family.push(shape.len());
            if *role == Role::Common {
                if tensor.as_bytes().len() > MOST_COMMON_BYTES {
                    return Ok(Form::whole(inputs));
                }
                family.extend(shape.iter().copied().chain(tensor.as_bytes().iter().map(|&byte| byte.into())));
                continue;
            }
            // The model may broadcast one against another, or refuse them.
            if tensor.is_empty() || shape.first().is_none_or(|count| rows.get_or_insert(*count) != count) {
                return Ok(Form::whole(inputs));
            }
            let row = (tensor.len() / shape[0]) as u64;
            let open = role.padded_axis();
            family.extend(shape.iter().enumerate().skip(1).filter(|&(at, _)| Some(at) != open).map(|(_, &size)| size));
            let Role::Padded { name, axis, .. } = role else {
                elements.0 += row;
                continue;
            };
            let own = shape[*axis];
            let expected = *length.get_or_insert(shape[*axis]);
            ensure!(
                own == expected,
                InvalidInput,
                "input \"{name}\" has length {own}, and another padded one {expected}"
            );
            elements.1 += row / own as u64;
        }
        let Some(rows) = rows else { return Ok(Form::whole(inputs)) };
        let bucket = length.and_then(|length| self.buckets.iter().copied().find(|&bucket| bucket >= length));
        family.extend(bucket);
        let length = length.unwrap_or(1);
        Ok(Form { rows, lengths: (length, bucket.unwrap_or(length)), family: Some(family), elements })
    }

    /// The most rows of a batch of such requests.
    pub fn limit(&self, form: &Form) -> usize {
        self.max_rows.min((MOST_ELEMENTS / form.size(1, form.lengths.1).max(1)).max(1) as usize)
    }

    /// The shapes of a batch of one row of `inputs`, padded to `length`.
    pub fn row_shapes(&self, inputs: &[Tensor], length: usize) -> Vec<Vec<usize>> {
        let row_shape = |(role, input): (&Role, &Tensor)| {
            let mut shape = input.shape().to_vec();
            if *role != Role::Common {
                shape[0] = 1;
            }
            if let Some(axis) = role.padded_axis() {
                shape[axis] = length;
            }
            shape
        };
        self.inputs.iter().zip(inputs).map(row_shape).collect()
    }

    /// Stacks these rows of these requests, padded to `length`, and repeats the first row until there are `rows`.
    pub fn stack(
        &self,
        requests: &[(Vec<Tensor>, Range<usize>)],
        rows: usize,
        length: usize,
    ) -> Result<Vec<BatchedInput>> {
        let stack = |(index, role): (usize, &Role)| {
            let mut pieces = requests.iter().map(|(inputs, range)| match role {
                Role::Common => Ok(inputs[index].clone()),
                Role::Stacked => inputs[index].rows(range.clone()),
                Role::Padded { axis, fill, .. } => {
                    resize(&inputs[index].rows(range.clone())?, *axis, length, Some(fill))
                }
            });
            let mut stack = BatchedInput::from(pieces.next().ok_or_else(|| error!(Internal, "a batch is empty"))??);
            if *role != Role::Common {
                pieces.try_for_each(|piece| stack.push(piece?))?;
                for _ in stack.shape()[0]..rows {
                    stack.push(stack.pieces()[0].rows(0..1)?)?;
                }
            }
            Ok(stack)
        };
        self.inputs.iter().enumerate().map(stack).collect()
    }

    /// Some `rows` of a batch of `all`, trimmed back to `length`.
    pub fn unstack(&self, outputs: &[Tensor], all: usize, rows: Range<usize>, length: usize) -> Result<Vec<Tensor>> {
        let own = |(output, axes): (&Tensor, &Vec<usize>)| {
            if output.shape().first() != Some(&all) {
                bail!(Internal, "a batch of {all} rows gave an output of shape {}", Dims(output.shape()));
            }
            axes.iter().try_fold(output.rows(rows.clone())?, |tensor, &axis| resize(&tensor, axis, length, None))
        };
        outputs.iter().zip(&self.trimmed).map(own).collect()
    }
}

impl Role {
    fn padded_axis(&self) -> Option<usize> {
        if let Self::Padded { axis, .. } = self { Some(*axis) } else { None }
    }
}

/// `tensor` with `axis` cut down to `length`, or filled up to it.
fn resize(tensor: &Tensor, axis: usize, length: usize, fill: Option<&Tensor>) -> Result<Tensor> {
    fn copy<T: Element>(tensor: &Tensor, axis: usize, length: usize, fill: Option<&Tensor>) -> Result<Tensor> {
        let fill = fill.map_or(Ok(T::default()), |fill| fill.as_slice().map(|fill| fill[0]))?;
        let mut shape = tensor.shape().to_vec();
        let mut values = Vec::new();
        let inner: usize = shape[axis + 1..].iter().product();
        let from = std::mem::replace(&mut shape[axis], length) * inner;
        let to = length * inner;
        let room = values.try_reserve_exact(crate::tensor::element_count(&shape)?);
        room.map_err(|_| error!(OutOfMemory, "the host has no room for a tensor of shape {}", Dims(&shape)))?;
        for run in tensor.as_slice::<T>()?.chunks(from.max(1)) {
            values.extend_from_slice(&run[..from.min(to)]);
            values.extend(repeat_n(fill, to.saturating_sub(from)));
        }
        Tensor::new(shape, values)
    }
    if tensor.shape()[axis] == length {
        return Ok(tensor.clone());
    }
    with_element!(tensor.dtype(), T => copy::<T>(tensor, axis, length, fill))
}

/// `None` if `value` is no integer of an integer type's range.
pub fn scalar(dtype: DType, value: f64) -> Option<Tensor> {
    let integer = Some(value as i64).filter(|&integer| integer as f64 == value);
    match dtype {
        DType::F32 => Some(Tensor::scalar(value as f32)),
        DType::F16 => Some(Tensor::scalar(f16::from_f64(value))),
        DType::F64 => Some(Tensor::scalar(value)),
        DType::I64 => integer.map(Tensor::scalar),
        DType::I32 => i32::try_from(integer?).ok().map(Tensor::scalar),
        DType::I8 => i8::try_from(integer?).ok().map(Tensor::scalar),
        DType::U8 => u8::try_from(integer?).ok().map(Tensor::scalar),
        DType::Bool => matches!(integer?, 0 | 1).then(|| Tensor::scalar(value == 1.0)),
    }
}
