//! The steps of a matmul or a convolution in integers: quantising its input to codes, multiplying, and decoding its result.
//!
//! A code is an unsigned byte that counts steps from the lowest value of its quantisation.

use super::convolution::{check_implicit_gemm, unless_pointwise};
use super::image::window_axes;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::graph::{Binary, Quantization, Unary, ValueId, Window, WindowAxis};
use crate::plan::expression::Instruction;
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{
    CODE_VECTOR_WIDTH, ElementwiseOp, Expression, Gemm, IntegerGemm, Kernel, QuantizedRows, Region, Step, Storage,
    View, Weight,
};
use crate::tensor::{DType, Layout, element_count};

pub struct IntegerLayer<'a> {
    pub input: LayerInput,
    pub weights: (ValueId, QuantizedRows),
    pub weight_shape: Vec<usize>,
    /// A matmul has none.
    pub window: Option<&'a Window>,
    /// The epilogue applies the next five in order.
    pub bias: Option<View>,
    pub before_residual: Option<Quantization>,
    pub residual: Option<Residual>,
    pub activation: Option<Unary>,
    pub result: Option<Quantization>,
    pub stores_codes: bool,
}

/// `source` holds floats that round to the input.
pub enum LayerInput {
    Fixed { quantization: Quantization, source: View, codes: Option<View> },
    Dynamic { source: View, ranges: View, requests: Option<View> },
}

pub struct Residual {
    pub floats: View,
    pub codes: Option<(View, Quantization)>,
}

impl LayerInput {
    /// Takes the ranges from `step`, if that quantises `source` dynamically.
    pub fn dynamic(step: &Step, source: View) -> Option<Self> {
        let (Kernel::Quantize(None), [_, Some(ranges), requests]) = (&step.kernel, &step.inputs[..]) else {
            return None;
        };
        Some(Self::Dynamic { source, ranges: ranges.clone(), requests: requests.clone() })
    }

    fn source(&self) -> &View {
        let (Self::Fixed { source, .. } | Self::Dynamic { source, .. }) = self;
        source
    }
}

impl IntegerLayer<'_> {
    /// The shape of the sums.
    pub fn shape(&self) -> Result<Vec<usize>> {
        let mut shape = self.input.source().shape().to_vec();
        let rank = shape.len();
        shape[self.row_order()[rank - 1]] = self.weights.1.format.rows;
        if let Some(axes) = self.window_axes()? {
            shape[2..].copy_from_slice(&axes.map(|axis| axis.output)[4 - rank..]);
        }
        Ok(shape)
    }

    fn window_axes(&self) -> Result<Option<[WindowAxis; 2]>> {
        let Some(window) = self.window else { return Ok(None) };
        window_axes(self.input.source(), &|axis, size| window.slide(axis, size, self.weight_shape[2 + axis], false))
            .map(Some)
    }

    /// The order of axes that puts K last in the input, and N last in the result.
    fn row_order(&self) -> Vec<usize> {
        let rank = self.input.source().layout.rank();
        if self.window.is_some() { Layout::channels_last(rank) } else { (0..rank).collect() }
    }
}

impl NodeBuilder<'_> {
    /// Returns the result as floats, and as codes if the layer stores those.
    pub fn integer_layer(&mut self, layer: &IntegerLayer) -> Result<(View, Option<View>)> {
        let (source, rows) = layer.weights;
        let shape = layer.shape()?;
        let order = layer.row_order();
        let n = rows.format.rows;
        let result_shape = [1, element_count(&shape)? / n, n];
        let window = layer.window_axes()?;
        if let Some(window) = window {
            check_implicit_gemm(window, rows.format.channels().div_ceil(CODE_VECTOR_WIDTH))?;
        }

        let (a, row_scales) = self.input_codes(&layer.input, &order)?;
        let b = self.weight(Weight::quantized(source, rows), Layout::dense(&[1, rows.words()]))?;
        let bias = layer.bias.as_ref().map(|bias| self.bias(bias, &[1, n])).transpose()?;
        let residual =
            layer.residual.as_ref().map(|residual| self.residual_rows(residual, &shape, &order)).transpose()?;
        let integers = IntegerGemm {
            input: if let LayerInput::Fixed { quantization, .. } = layer.input { Some(quantization) } else { None },
            before_residual: layer.before_residual,
            residual: residual.as_ref().and_then(|(_, quantization)| *quantization),
            result: layer.result,
            float_storage: self.config.storage,
        };
        let gemm = Gemm {
            window: window.and_then(unless_pointwise),
            quantized: Some(rows),
            integers: Some(integers),
            ..Gemm::with_activation(layer.activation)
        };
        let inputs = vec![Some(a), Some(b), bias, residual.map(|(view, _)| view), row_scales];

        let floats = self.activation(self.config.storage, &shape, &order, true)?;
        let float_rows = floats.with(self.padded_rows(&result_shape));
        let Some(quantization) = layer.result.filter(|_| layer.stores_codes) else {
            self.emit(Kernel::Gemm(gemm), float_rows, inputs)?;
            return Ok((floats, None));
        };
        let padded = Layout::dense(&[1, result_shape[1], n.next_multiple_of(CODE_VECTOR_WIDTH)]);
        let codes = self.reserve(Region::Arena, Storage::U8, padded)?;
        self.emit(Kernel::Gemm(gemm), codes.clone(), inputs)?;
        self.emit_expression(decoding(quantization), &[codes.slice(2, 0, n)], &float_rows)?;
        Ok((floats, Some(codes.with(self.for_codes().padded(&shape, &order)))))
    }

    /// Returns the input as rows of codes, and for a dynamic scale the table of each row's scale and zero point.
    fn input_codes(&mut self, input: &LayerInput, order: &[usize]) -> Result<(View, Option<View>)> {
        let source = input.source().permute(order);
        let k = source.shape()[order.len() - 1];
        let count = source.layout.len() / k;
        let (quantization, ranges, requests) = match input {
            LayerInput::Fixed { quantization, codes, .. } => {
                if let Some(rows) = codes.as_ref().and_then(|codes| self.code_rows(codes, order)) {
                    return Ok((rows, None));
                }
                (Some(*quantization), None, None)
            }
            LayerInput::Dynamic { ranges, requests, .. } => (None, Some(ranges.clone()), requests.clone()),
        };
        let samples = ranges.as_ref().map_or(1, |ranges| ranges.shape()[0]);
        let x = self.aligned_rows_in(source.storage.writable(), &source, &[samples, count / samples, k])?;
        let rows = self.for_codes().padded_rows(&[1, count, k]);
        let code_bytes = count * k.next_multiple_of(CODE_VECTOR_WIDTH);
        let table = ranges.is_some().then(|| Layout { offset: code_bytes / 4, ..Layout::dense(&[count, 2]) });

        let kernel = Kernel::Quantize(quantization);
        let inputs = vec![Some(x.clone()), ranges, requests];
        let is_same =
            |codes: &&View| self.plan.only_writer(codes).is_some_and(|it| it.kernel == kernel && it.inputs == inputs);
        let key = (x, rows.clone(), Storage::U8);
        let codes = match self.plan.copies.get(&key).filter(is_same) {
            Some(codes) => codes.clone(),
            None => {
                let bytes = code_bytes + table.as_ref().map_or(0, |table| 4 * table.len());
                let codes = self.reserve(Region::Arena, Storage::U8, Layout::dense(&[bytes]))?;
                self.emit(kernel, codes.clone(), inputs)?;
                self.plan.copies.insert(key, codes.clone());
                codes
            }
        };
        Ok((codes.with(rows), table.map(|layout| View { storage: Storage::I32, ..codes.with(layout) })))
    }

    /// Returns the residual as rows `[1, m, n]`, with its quantisation if those are codes.
    fn residual_rows(
        &mut self,
        residual: &Residual,
        shape: &[usize],
        order: &[usize],
    ) -> Result<(View, Option<Quantization>)> {
        if let Some((codes, quantization)) = residual.codes.as_ref().filter(|(codes, _)| codes.shape() == shape)
            && let Some(rows) = self.code_rows(codes, order)
        {
            return Ok((rows, Some(*quantization)));
        }
        let floats = self.broadcast(&residual.floats, shape)?.permute(order);
        let n = floats.shape()[order.len() - 1];
        Ok((self.aligned_rows(&floats, &[1, floats.layout.len() / n, n])?, None))
    }

    /// Returns `codes` as aligned rows `[1, rows, columns]`, if their axes are nested in `order`.
    fn code_rows(&mut self, codes: &View, order: &[usize]) -> Option<View> {
        let layout = codes.layout.permute(order);
        let columns = layout.shape[order.len() - 1];
        let rows = codes.with(layout.reshape(&[1, layout.len() / columns, columns])?);
        self.for_codes().has_aligned_rows(&rows).then_some(rows)
    }
}

/// Computes `(code + min) * scale`.
fn decoding(Quantization { scale, min, .. }: Quantization) -> Expression {
    let register = |instruction: usize| Expression::MAX_INPUTS + instruction;
    let scalar = |number: f32| (ElementwiseOp::Scalar(number.to_bits().into()), [0; 3]);
    let instructions = [
        (ElementwiseOp::Cast, [0; 3]),
        scalar(min.into()),
        (ElementwiseOp::Binary(Binary::Add), [register(0), register(1), 0]),
        scalar(scale),
        (ElementwiseOp::Binary(Binary::Mul), [register(2), register(3), 0]),
    ];
    let instruction = |(function, operands)| Instruction { function, dtype: DType::F32, operands };
    Expression { instructions: instructions.into_iter().map(instruction).collect_small() }
}
