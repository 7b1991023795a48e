//! A node on its way to a kernel: its inputs against its shape rule, and the thread that its size calls for.

use super::context::Context;
use super::ops::{self, Call, Layer, Packed};
use super::value::Value;
use crate::error::{Result, ensure};
use crate::graph::{Fact, Op, Symbols, infer};
use crate::tensor::{DType, Tensor};

/// An operator whose inputs have passed its shape rule.
pub struct Checked<'a> {
    pub op: &'a Op,
    pub inputs: Vec<Option<Value>>,
    /// The shape of the first output, unless it depends on data.
    shape: Vec<usize>,
    /// The outputs, if none has an element.
    empty: Option<Vec<Value>>,
    pub heavy: bool,
}

impl<'a> Checked<'a> {
    pub fn new(cx: Context, op: &'a Op, inputs: Vec<Option<Value>>) -> Result<Self> {
        cx.cpu_pool.ensure_running()?;
        let describe = |(index, input): (usize, &Option<Value>)| match input {
            Some(value) if op.is_parameter(index) => Ok(Some(Fact::of_constant(value.to_tensor(cx)?))),
            _ => Ok(input.as_ref().map(|value| Fact::of_shape(value.dtype, value.shape()))),
        };
        let facts = inputs.iter().enumerate().map(describe).collect::<Result<Vec<_>>>()?;
        let mut checked = Self { op, inputs, shape: Vec::new(), empty: None, heavy: false };
        if let Op::If { .. } = op {
            // Its rule would describe both branches. The one that is taken checks its own nodes.
            let single = checked.inputs.first().and_then(Option::as_ref).is_some_and(|value| value.len() == 1);
            ensure!(single, InvalidInput, "the condition is not a single element");
            return Ok(checked);
        }
        let outputs = infer(op, &facts.iter().map(Option::as_ref).collect::<Vec<_>>(), &mut Symbols::default())?;
        let sized: Option<Vec<_>> = outputs.iter().map(|fact| Some((fact.dtype, fact.sizes()?))).collect();
        match sized {
            Some(mut sized) if !sized.is_empty() => {
                sized.iter().try_for_each(|(dtype, shape)| cx.memory.admit(*dtype, shape))?;
                if sized.iter().all(|(_, shape)| shape.contains(&0)) {
                    let empty =
                        sized.iter().map(|(dtype, shape)| Ok(Tensor::from_bytes(*dtype, &shape[..], &[])?.into()));
                    checked.empty = Some(empty.collect::<Result<_>>()?);
                    return Ok(checked);
                }
                checked.shape = sized.swap_remove(0).1;
            }
            _ => {
                let expected = matches!(op, Op::NonZero | Op::NonMaxSuppression { .. });
                ensure!(expected, Unsupported, "the shape of the output does not follow from the inputs");
            }
        }
        checked.heavy = cx.cpu_pool.is_heavy(ops::steps(op, &checked.inputs, &checked.shape));
        Ok(checked)
    }

    /// For a layer whose reader may compute it: a value with the shape of its output, and no memory.
    pub fn stand_in(&self) -> Result<Option<Value>> {
        let input = |index: usize| self.inputs.get(index).and_then(Option::as_ref);
        let may_wait = self.empty.is_none() && input(3).is_none() && input(0).is_some_and(|x| x.dtype == DType::F32);
        may_wait.then(|| Value::from(Tensor::scalar(0.0_f32)).broadcast(&self.shape)).transpose()
    }

    /// Computes it, with the `earlier` layers of its block.
    pub fn compute(&self, cx: Context, packed: &Packed, earlier: &[(&Self, &Packed)]) -> Result<Vec<Value>> {
        if let Some(outputs) = &self.empty {
            return Ok(outputs.clone());
        }
        let compute = |cx: Context| {
            if earlier.is_empty() {
                return ops::compute(self.op, &self.call(cx, packed));
            }
            let block = earlier.iter().copied().chain([(self, packed)]);
            let layers = block.map(|(layer, packed)| Layer::new(layer.op, layer.call(cx, packed)));
            Ok(vec![ops::compute_block(&layers.collect::<Result<Vec<_>>>()?)?])
        };
        if self.heavy && cx.is_alone() { cx.hop(compute) } else { compute(cx) }
    }

    fn call<'b>(&'b self, cx: Context<'b>, packed: &'b Packed) -> Call<'b> {
        Call { cx, inputs: &self.inputs, shape: &self.shape, packed }
    }
}
