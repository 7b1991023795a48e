//! Quantised weights, table lookups in them, and the dynamic quantisation of activations.

use crate::error::Result;
use crate::graph::{Op, ValueId};
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{Kernel, QuantizedRows, Region, Storage, View, Weight};
use crate::tensor::{Layout, Tensor};

/// The first layer of a network has fewer channels than this, and a faster layout as floats.
pub const MIN_QUANTIZED_CHANNELS: usize = 8;
/// A workgroup finds the range of at least this many elements, and all samples together have about so many such
/// chunks at most. Every workgroup that quantises reads them all.
const MIN_RANGE_CHUNK: usize = 4096;
const MAX_RANGE_CHUNKS: usize = 512;
/// Up to this many elements, each workgroup that quantises finds the range itself sooner than another kernel would.
const MAX_SCANNED_LEN: usize = 24 << 10;

/// A quantised constant that a node's kernel reads as it is.
#[derive(Clone)]
pub struct QuantizedWeights {
    /// The constant's shape in the graph.
    pub shape: Vec<usize>,
    pub rows: QuantizedRows,
    /// `I32` `[1, rows, 1, words of a row]`, or `[directions, words]` for the weights of a recurrent layer's state.
    pub words: View,
}

/// A layer's weights, in either form.
#[derive(Clone, Copy)]
pub enum LayerWeights<'a> {
    Floats(&'a View),
    Quantized(&'a QuantizedWeights),
}

impl LayerWeights<'_> {
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Floats(view) => view.shape(),
            Self::Quantized(weights) => &weights.shape,
        }
    }
}

impl NodeBuilder<'_> {
    /// Declares the constant `source` as quantised weights, if `op` can read it so as its input `index`.
    pub fn quantized_weights(
        &mut self,
        op: &Op,
        index: usize,
        source: ValueId,
        tensor: &Tensor,
    ) -> Result<Option<QuantizedWeights>> {
        let role = op.weight_role(index);
        let Some(matrix) = role.and_then(|role| tensor.quantized_as(role)) else { return Ok(None) };
        let has_kernel = match op {
            Op::Conv { .. } => matrix.format.channels() >= MIN_QUANTIZED_CHANNELS,
            Op::Recurrent(_) => true,
            _ => tensor.shape().len() == 2,
        };
        if !has_kernel {
            return Ok(None);
        }
        let (rows, layout) = match (op, index, tensor.shape()) {
            (Op::Recurrent(_), 2, &[directions, gate_rows, hidden]) => {
                let rows = QuantizedRows::by_unit(matrix.format, gate_rows / hidden);
                (rows, Layout::dense(&[directions, rows.words() / directions]))
            }
            _ => {
                let rows = QuantizedRows::with_scales(matrix.format, self.config.vector_width);
                (rows, Layout::dense(&[1, rows.format.rows, 1, rows.row_words()]))
            }
        };
        let words = self.weight(Weight::quantized(source, rows), layout)?;
        Ok(Some(QuantizedWeights { shape: tensor.shape().to_vec(), rows, words }))
    }

    pub(super) fn gather_quantized(
        &mut self,
        table: &QuantizedWeights,
        indices: &View,
        shape: &[usize],
    ) -> Result<View> {
        let count = indices.layout.len();
        let indices = self.in_device_memory(indices)?;
        let indices = self.reshape(&indices, &[count])?;
        let format = &table.rows.format;
        let words = table.words.with(Layout::dense(&[format.rows, table.rows.row_words()]).permute(&[1, 0]));
        let result = self.reserve(Region::Arena, self.config.storage, self.padded_rows(&[count, format.depth]))?;
        self.emit(Kernel::GatherQuantized(table.rows), result.clone(), vec![Some(words), Some(indices)])?;
        self.reshape(&result, shape)
    }

    pub(super) fn quantize_dynamic(&mut self, x: &View, axis: usize, requests: Option<&View>) -> Result<View> {
        let mut order = x.layout.order();
        if requests.is_some() {
            order.retain(|&other| other != axis);
            order.insert(0, axis);
        }
        let layout = Layout::dense_in(x.shape(), &order);
        let storage = x.storage.writable();
        let is_usable = x.storage == storage && !self.plan.is_uploaded(x) && x.layout.permute(&order).is_dense();
        let x = if is_usable { x.clone() } else { self.relayout(x, layout.clone(), storage)? };

        let samples = requests.map_or(1, |requests| requests.layout.len());
        let sample_len = layout.len() / samples;
        let by_sample =
            |view: &View| view.with(Layout { offset: view.layout.offset, ..Layout::dense(&[samples, 1, sample_len]) });
        let mut ranges = by_sample(&x);
        if samples > 1 || sample_len > MAX_SCANNED_LEN {
            let chunks = sample_len.div_ceil(MIN_RANGE_CHUNK).min(MAX_RANGE_CHUNKS.div_ceil(samples));
            ranges = self.reserve(Region::Arena, Storage::I32, Layout::dense(&[samples, chunks, 2]))?;
            self.emit(Kernel::DynamicRange, ranges.clone(), vec![Some(by_sample(&x))])?;
        }

        let requests = requests.map(|requests| self.in_device_memory(requests)).transpose()?;
        let result = self.reserve(Region::Arena, storage, layout)?;
        let inputs = vec![Some(by_sample(&x)), Some(ranges), requests];
        self.emit(Kernel::Quantize(None), by_sample(&result), inputs)?;
        Ok(result)
    }
}
