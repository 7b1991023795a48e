//! How one model's requests are concatenated, padded or packed into a batch, and how its outputs are split again.

use std::ops::Range;

use super::latency::{BatchShape, RowClass};
use super::packing::{DEFAULT_MAX_TEXTS, DEFAULT_TOKEN_BUDGET, count_tokens, pack, round_up_tokens};
use super::padding::{resize_axis, scalar};
use crate::backend::BatchedInput;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Graph, TokenPacking};
use crate::optimize::padded_axes;
use crate::options::Batching;
use crate::signature::TensorInfo;
use crate::tensor::{Dims, Tensor};

/// The most rows of a batch, unless `max_batch` is set.
const DEFAULT_MAX_ROWS: usize = 32;
/// A batch has no more input elements than this, unless one row has. Far fewer keep a device busy.
const MAX_BATCH_ELEMENTS: u64 = 16 << 20;
/// Requests merge only if they agree on each input that has no batch axis. Inputs larger than this are not compared.
const MAX_UNBATCHED_BYTES: usize = 256;

#[derive(Debug, PartialEq)]
pub struct BatchLayout {
    /// Set if rows are texts that are packed end to end. A batch's length is then that of all its rows together.
    packing: Option<TokenPacking>,
    inputs: Vec<InputRole>,
    /// For each output, the axes that have the padded length.
    padded_output_axes: Vec<Vec<usize>>,
    length_buckets: Vec<usize>,
    pub max_rows: usize,
    /// The most rows times length in a batch.
    pub token_budget: usize,
    /// The rows of one request depend on each other. The graph's last input says which request each row belongs to.
    pub keeps_requests_whole: bool,
}

#[derive(Debug, PartialEq)]
enum InputRole {
    /// The input has no batch axis, like a sample rate.
    Unbatched,
    Batched,
    /// The input is batched, and its `axis` is padded to the batch's length.
    Padded {
        name: String,
        axis: usize,
        fill: Tensor,
    },
}

/// What the scheduler knows of one request's inputs.
#[derive(Clone, Debug)]
pub struct RequestShape {
    pub rows: usize,
    /// The size of the padded axis, such as the number of tokens. Both lengths are 1 if the model pads nothing.
    pub length: usize,
    /// The length of the request's bucket, or its own length if it has no bucket.
    pub padded_length: usize,
    /// The tokens of each row, if the rows are packed. `padded_length` is then that of all rows together.
    pub row_tokens: Vec<usize>,
    /// Requests can merge if their keys are equal. A request with no key runs alone, and counts as one row.
    pub batch_key: Option<Vec<usize>>,
    /// A row has `fixed_elements + elements_per_token * length` input elements.
    fixed_elements: u64,
    elements_per_token: u64,
    row_class: RowClass,
}

impl RequestShape {
    /// The shape of a request that runs as it is.
    pub fn unbatched(inputs: &[Tensor]) -> Self {
        let fixed_elements = inputs.iter().map(|input| input.len() as u64).sum();
        let row_class = inputs.iter().fold(RowClass::default(), RowClass::with_unbatched_input);
        Self {
            rows: 1,
            length: 1,
            padded_length: 1,
            row_tokens: Vec::new(),
            batch_key: None,
            fixed_elements,
            elements_per_token: 0,
            row_class,
        }
    }

    /// A token takes about the same time in any text that is not long, so such texts are of one class.
    fn packed(row_tokens: Vec<usize>) -> Self {
        const LONG_TEXT: usize = 512;
        let length = row_tokens.iter().copied().max().unwrap_or(0);
        Self {
            rows: row_tokens.len(),
            length,
            padded_length: round_up_tokens(row_tokens.iter().sum()),
            row_tokens,
            batch_key: Some(Vec::new()),
            row_class: RowClass::default().with_axis(length.max(LONG_TEXT).next_power_of_two()),
            ..Self::unbatched(&[])
        }
    }

    pub fn is_packed(&self) -> bool {
        !self.row_tokens.is_empty()
    }

    /// The shape of a batch of such requests.
    pub(super) fn in_batch(&self, rows: usize, length: usize) -> BatchShape {
        if self.is_packed() {
            return BatchShape { row_class: self.row_class, elements: length as u64 };
        }
        BatchShape { row_class: self.row_class.with_axis(length), elements: self.row_elements(length) * rows as u64 }
    }

    fn row_elements(&self, length: usize) -> u64 {
        self.fixed_elements + self.elements_per_token * length as u64
    }
}

impl BatchLayout {
    /// `graph` must have been proved batchable. `is_batched` says which of a request's inputs have a batch axis.
    pub fn new(graph: &Graph, is_batched: &[bool], options: &Batching) -> Result<Self> {
        let role = |&is_batched: &bool| if is_batched { InputRole::Batched } else { InputRole::Unbatched };
        let mut inputs: Vec<_> = is_batched.iter().map(role).collect();
        let mut padded = Vec::new();
        let infos: Vec<_> = graph.inputs().iter().map(|port| port.info.clone()).collect_small();
        let keeps_requests_whole = graph.inputs().len() > is_batched.len();
        // Padding would count towards the range over which a request is quantised.
        for (name, &(axis, fill)) in options.padded.iter().filter(|_| !keeps_requests_whole) {
            let index = TensorInfo::index_of(&infos, "input", name).map_err(|error| error.context("padding"))?;
            let info = &infos[index];
            let is_dynamic = info.shape().and_then(|axes| axes.get(axis)).is_some_and(|axis| axis.size().is_none());
            let can_pad = is_batched[index] && axis > 0 && is_dynamic;
            ensure!(can_pad, InvalidInput, "{info} has no length on axis {axis} to pad");
            let fill = scalar(info.dtype(), fill).ok_or_else(|| error!(InvalidInput, "{info} cannot hold {fill}"))?;
            inputs[index] = InputRole::Padded { name: name.clone(), axis, fill };
            padded.push((index, axis));
        }
        let padded_output_axes =
            if padded.is_empty() { vec![Vec::new(); graph.outputs().len()] } else { padded_axes(graph, &padded)? };
        Ok(Self {
            packing: None,
            inputs,
            padded_output_axes,
            length_buckets: options.buckets.clone(),
            max_rows: options.max_rows.unwrap_or(DEFAULT_MAX_ROWS),
            token_budget: options.tokens.unwrap_or(usize::MAX),
            keeps_requests_whole,
        })
    }

    /// The layout of a graph that takes packed texts, and has so many `outputs`.
    pub fn packed(packing: TokenPacking, outputs: usize, options: &Batching) -> Self {
        Self {
            packing: Some(packing),
            inputs: Vec::new(),
            padded_output_axes: vec![Vec::new(); outputs],
            length_buckets: Vec::new(),
            max_rows: options.max_rows.unwrap_or(DEFAULT_MAX_TEXTS),
            token_budget: options.tokens.unwrap_or(DEFAULT_TOKEN_BUDGET),
            keeps_requests_whole: false,
        }
    }

    pub fn request_shape(&self, inputs: &[Tensor]) -> Result<RequestShape> {
        if let Some(packing) = &self.packing {
            return count_tokens(packing, inputs).map(RequestShape::packed);
        }
        let mut rows = None;
        let mut length = None;
        let mut batch_key = Vec::new();
        let mut fixed_elements = 0;
        let mut elements_per_token = 0;
        let mut row_class = RowClass::default();
        for (role, tensor) in self.inputs.iter().zip(inputs) {
            let shape = tensor.shape();
            batch_key.push(shape.len());
            if *role == InputRole::Unbatched {
                if tensor.as_bytes().len() > MAX_UNBATCHED_BYTES {
                    return Ok(RequestShape::unbatched(inputs));
                }
                batch_key.extend(shape);
                batch_key.extend(tensor.as_bytes().iter().map(|&byte| usize::from(byte)));
                row_class = row_class.with_unbatched_input(tensor);
                continue;
            }
            // If inputs differ in their rows, the model may broadcast one against another, or refuse them.
            if tensor.is_empty() || shape.first().is_none_or(|count| rows.get_or_insert(*count) != count) {
                return Ok(RequestShape::unbatched(inputs));
            }
            let fixed_axes = (1..shape.len()).filter(|&axis| Some(axis) != role.padded_axis());
            for size in fixed_axes.map(|axis| shape[axis]) {
                batch_key.push(size);
                row_class = row_class.with_axis(size);
            }
            let row_elements = (tensor.len() / shape[0]) as u64;
            let InputRole::Padded { name, axis, .. } = role else {
                fixed_elements += row_elements;
                continue;
            };
            let own = shape[*axis];
            let other = *length.get_or_insert(own);
            ensure!(own == other, InvalidInput, "input \"{name}\" has length {own}, and another padded one {other}");
            elements_per_token += row_elements / own as u64;
        }
        let Some(rows) = rows else { return Ok(RequestShape::unbatched(inputs)) };
        let bucket = length.and_then(|length| self.length_buckets.iter().copied().find(|&bucket| bucket >= length));
        batch_key.extend(bucket);
        let length = length.unwrap_or(1);
        let padded_length = bucket.unwrap_or(length);
        let batch_key = Some(batch_key);
        let row_tokens = Vec::new();
        Ok(RequestShape {
            rows,
            length,
            padded_length,
            row_tokens,
            batch_key,
            fixed_elements,
            elements_per_token,
            row_class,
        })
    }

    /// The most rows of a batch of such requests.
    pub(super) fn max_rows_for(&self, shape: &RequestShape) -> usize {
        let row_elements = shape.row_elements(shape.padded_length).max(1);
        self.max_rows.min((MAX_BATCH_ELEMENTS / row_elements).max(1) as usize)
    }

    /// The shapes of a batch of the longest row of `inputs`.
    pub(super) fn row_shapes(&self, inputs: &[Tensor], request: &RequestShape) -> Vec<Vec<usize>> {
        if request.is_packed() {
            return TokenPacking::graph_shapes(1, request.length);
        }
        let row_shape = |(role, input): (&InputRole, &Tensor)| {
            let mut shape = input.shape().to_vec();
            if *role != InputRole::Unbatched {
                shape[0] = 1;
            }
            if let Some(axis) = role.padded_axis() {
                shape[axis] = request.padded_length;
            }
            shape
        };
        self.inputs.iter().zip(inputs).map(row_shape).chain(self.keeps_requests_whole.then(|| vec![1])).collect()
    }

    /// The graph's inputs for a request that has no batch key, and so runs as it is.
    pub fn unmerged_inputs(&self, mut inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        if let Some(packing) = &self.packing {
            let rows = count_tokens(packing, &inputs)?.len();
            return pack(packing, &[(inputs, 0..rows)], 0, 0);
        }
        inputs.extend(self.keeps_requests_whole.then(|| Tensor::vector(vec![0_i32])));
        Ok(inputs)
    }

    /// Concatenates a range of rows from the inputs of each request, padded to `length`. The first row is repeated until
    /// the batch has `rows`.
    pub fn merge_inputs(
        &self,
        requests: &[(Vec<Tensor>, Range<usize>)],
        rows: usize,
        length: usize,
    ) -> Result<Vec<BatchedInput>> {
        if let Some(packing) = &self.packing {
            return Ok(pack(packing, requests, rows, length)?.into_iter().map(BatchedInput::from).collect_small());
        }
        let merge = |(index, role): (usize, &InputRole)| {
            let mut pieces = requests.iter().map(|(inputs, range)| role.piece(&inputs[index], range.clone(), length));
            let first = pieces.next().ok_or_else(|| error!(Internal, "a batch is empty"))?;
            let mut merged = BatchedInput::from(first?);
            if *role == InputRole::Unbatched {
                return Ok(merged);
            }
            for piece in pieces {
                merged.push(piece?)?;
            }
            for _ in merged.shape()[0]..rows {
                merged.push(merged.pieces()[0].rows(0..1)?)?;
            }
            Ok(merged)
        };
        let request_numbers = || {
            let mut numbers: Vec<i32> =
                (0..).zip(requests).flat_map(|(number, (_, own))| own.clone().map(move |_| number)).collect();
            numbers.resize(rows.max(numbers.len()), 0);
            Ok(Tensor::vector(numbers).into())
        };
        self.inputs.iter().enumerate().map(merge).chain(self.keeps_requests_whole.then(request_numbers)).collect()
    }

    /// One request's `rows` of the outputs of a batch of `batch_rows`, trimmed back to the request's `length`.
    pub fn split_outputs(
        &self,
        outputs: &[Tensor],
        batch_rows: usize,
        rows: Range<usize>,
        length: usize,
    ) -> Result<Vec<Tensor>> {
        let split = |(output, axes): (&Tensor, &Vec<usize>)| {
            if output.shape().first() != Some(&batch_rows) {
                bail!(Internal, "a batch of {batch_rows} rows gave an output of shape {}", Dims(output.shape()));
            }
            let mut tensor = output.rows(rows.clone())?;
            for &axis in axes {
                tensor = resize_axis(&tensor, axis, length, None)?;
            }
            Ok(tensor)
        };
        outputs.iter().zip(&self.padded_output_axes).map(split).collect()
    }
}

impl InputRole {
    fn padded_axis(&self) -> Option<usize> {
        if let Self::Padded { axis, .. } = self { Some(*axis) } else { None }
    }

    /// What `rows` of one request's `input` add to a batch.
    fn piece(&self, input: &Tensor, rows: Range<usize>, length: usize) -> Result<Tensor> {
        match self {
            Self::Unbatched => Ok(input.clone()),
            Self::Batched => input.rows(rows),
            Self::Padded { axis, fill, .. } => resize_axis(&input.rows(rows)?, *axis, length, Some(fill)),
        }
    }
}
