//! Made-up requests that a model accepts.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use fastrand::Rng;

use crate::error::{bail, ensure, error};
use crate::{Axis, DType, Element, Result, Tensor, TensorInfo, f16};

/// A slip in a shape, or in a model's file, must not take all of the machine's memory.
pub(super) const MAX_BYTES: usize = 2 << 30;

/// How to make up a request for a model.
///
/// A dynamic axis is 1, unless its input's shape is given or another input has a given axis of the same name. Values go
/// by an input's name and type:
///
/// | Input | Values |
/// |---|---|
/// | `mask` in its name, or booleans | 1 |
/// | integers with `type` or `segment` in its name | 0 |
/// | integers with `position` in its name | 0, 1, 2 and so on along the last axis |
/// | bytes | any |
/// | other integers | 1 to 20, which are token ids in any vocabulary |
/// | floats | -1 to 1 |
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Inputs {
    pub(super) shapes: Vec<(String, Vec<usize>)>,
    pub(super) values: Vec<(String, RangeInclusive<f64>)>,
}

enum Values {
    Between(RangeInclusive<f64>),
    Positions,
}

impl Inputs {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives `input` this shape.
    pub fn shape(mut self, input: impl Into<String>, shape: impl Into<Vec<usize>>) -> Self {
        self.shapes.push((input.into(), shape.into()));
        self
    }

    /// Draws the values of `input` evenly from this range.
    pub fn values(mut self, input: impl Into<String>, range: RangeInclusive<f64>) -> Self {
        self.values.push((input.into(), range));
        self
    }

    /// A tensor for each of a model's `inputs`, as [`Model::infer`](crate::Model::infer) takes them. The same `seed`
    /// gives the same values.
    ///
    /// Fails with `InvalidInput` if a name is not among `inputs` or was given twice, or if the tensors are over 2 GiB.
    pub fn generate(&self, inputs: &[TensorInfo], seed: u64) -> Result<Vec<(String, Tensor)>> {
        let ranges = by_name(&self.values, inputs, "a range")?;
        let mut random = Rng::with_seed(seed);
        let mut room = MAX_BYTES;
        let tensors = inputs.iter().zip(self.shapes_of(inputs)?).map(|(input, shape)| {
            let name = input.name();
            let dtype = input.dtype();
            let bytes = shape.iter().try_fold(dtype.size(), |size, &axis| size.checked_mul(axis));
            let Some(left) = bytes.and_then(|bytes| room.checked_sub(bytes)) else {
                bail!(InvalidInput, "with \"{name}\" as {dtype}{shape:?}, the inputs are over 2.00 GiB");
            };
            room = left;
            let values = ranges.get(name).map_or_else(|| usual_values(input), |&range| Values::Between(range.clone()));
            Ok((name.to_owned(), fill(input, shape, &values, &mut random)?))
        });
        tensors.collect()
    }

    fn shapes_of(&self, inputs: &[TensorInfo]) -> Result<Vec<Vec<usize>>> {
        let given = by_name(&self.shapes, inputs, "a shape")?;
        let sized = inputs.iter().filter_map(|input| Some(input.shape()?.iter().zip(*given.get(input.name())?)));
        let sizes: HashMap<_, _> = sized.flatten().filter_map(|(axis, &size)| Some((axis.name()?, size))).collect();
        let size = |axis: &Axis| axis.size().or_else(|| sizes.get(axis.name()?).copied()).unwrap_or(1);
        let shape = |input: &TensorInfo| match (given.get(input.name()), input.shape()) {
            (Some(&shape), _) => Ok(shape.clone()),
            (None, Some(axes)) => Ok(axes.iter().map(size).collect()),
            (None, None) => Err(error!(InvalidInput, "{input} has no known rank")),
        };
        inputs.iter().map(shape).collect()
    }
}

fn by_name<'a, T>(given: &'a [(String, T)], inputs: &[TensorInfo], what: &str) -> Result<HashMap<&'a str, &'a T>> {
    let names = inputs.iter().map(TensorInfo::name).collect::<Vec<_>>();
    let mut found = HashMap::new();
    for (name, item) in given {
        let known = names.contains(&name.as_str());
        ensure!(known, InvalidInput, "{what} is given for \"{name}\", but the model's inputs are {names:?}");
        ensure!(found.insert(name.as_str(), item).is_none(), InvalidInput, "{what} is given for \"{name}\" twice");
    }
    Ok(found)
}

fn usual_values(input: &TensorInfo) -> Values {
    let named = |word| input.name().to_lowercase().contains(word);
    Values::Between(match input.dtype() {
        dtype if dtype == DType::Bool || named("mask") => 1.0..=1.0,
        dtype if dtype.is_float() => -1.0..=1.0,
        DType::U8 => 0.0..=255.0,
        DType::I8 => -128.0..=127.0,
        _ if named("type") || named("segment") => 0.0..=0.0,
        _ if named("position") => return Values::Positions,
        _ => 1.0..=20.0,
    })
}

fn fill(input: &TensorInfo, shape: Vec<usize>, values: &Values, random: &mut Rng) -> Result<Tensor> {
    fn typed<T: Element>(shape: Vec<usize>, value: impl FnMut(usize) -> T) -> Result<Tensor> {
        let values = (0..shape.iter().product()).map(value).collect();
        Tensor::new(shape, values)
    }

    let dtype = input.dtype();
    let width = shape.last().copied().unwrap_or(1);
    if let Values::Between(range) = values {
        let (least, most) = match dtype {
            DType::F32 => (f32::MIN.into(), f32::MAX.into()),
            DType::F64 => (f64::MIN, f64::MAX),
            DType::F16 => (f16::MIN.into(), f16::MAX.into()),
            DType::I64 => (i64::MIN as f64, i64::MAX as f64),
            DType::I32 => (i32::MIN.into(), i32::MAX.into()),
            DType::I8 => (-128.0, 127.0),
            DType::U8 => (0.0, 255.0),
            DType::Bool => (0.0, 1.0),
        };
        let low = *range.start();
        let high = *range.end();
        let whole = dtype.is_float() || (low.fract() == 0.0 && high.fract() == 0.0);
        let fits = whole && least <= low && low <= high && high <= most;
        ensure!(fits, InvalidInput, "{input} cannot hold the values from {low} to {high}");
    }
    let mut value = |index: usize| match values {
        Values::Positions => (index % width) as f64,
        Values::Between(range) if dtype.is_float() => range.start() + random.f64() * (range.end() - range.start()),
        Values::Between(range) => random.i64(*range.start() as i64..=*range.end() as i64) as f64,
    };
    match dtype {
        DType::F32 => typed(shape, |index| value(index) as f32),
        DType::F64 => typed(shape, value),
        DType::F16 => typed(shape, |index| f16::from_f64(value(index))),
        DType::I64 => typed(shape, |index| value(index) as i64),
        DType::I32 => typed(shape, |index| value(index) as i32),
        DType::I8 => typed(shape, |index| value(index) as i8),
        DType::U8 => typed(shape, |index| value(index) as u8),
        DType::Bool => typed(shape, |index| value(index) != 0.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(name: &str) -> Axis {
        Axis::Dynamic(Some(name.to_owned()))
    }

    #[test]
    fn a_given_shape_carries_over_to_axes_of_the_same_name() {
        let input = |name, axes| TensorInfo::new(name, DType::I64, Some(axes));
        let inputs = [
            input("mask", vec![named("batch"), named("length"), named("other"), Axis::Dynamic(None), Axis::Fixed(7)]),
            input("ids", vec![named("batch"), named("length"), Axis::Dynamic(None)]),
        ];
        let shapes = Inputs::new().shape("ids", [2, 128, 3]).shapes_of(&inputs).unwrap();
        assert_eq!(shapes, [vec![2, 128, 1, 1, 7], vec![2, 128, 3]]);
    }

    #[test]
    fn an_input_of_unknown_rank_needs_a_shape_which_may_be_empty() {
        let inputs = [TensorInfo::new("x", DType::F32, None)];
        assert_eq!(Inputs::new().shapes_of(&inputs).unwrap_err().to_string(), "x: f32[...] has no known rank");
        assert_eq!(Inputs::new().shape("x", []).shapes_of(&inputs).unwrap(), [[0; 0]]);
    }

    #[test]
    fn a_text_model_gets_token_ids_a_full_mask_and_positions() {
        let inputs = ["input_ids", "attention_mask", "token_type_ids", "position_ids"]
            .map(|name| TensorInfo::new(name, DType::I64, Some(vec![named("batch"), named("length")])));
        let generate = |seed| Inputs::new().shape("input_ids", [2, 3]).generate(&inputs, seed).unwrap();
        let request = generate(0);
        let values = |index: usize| request[index].1.as_slice::<i64>().unwrap();
        assert!(values(0).iter().all(|id| (1..=20).contains(id)));
        assert_eq!([values(1), values(2), values(3)], [[1; 6], [0; 6], [0, 1, 2, 0, 1, 2]]);
        assert!(request == generate(0) && request != generate(1));
    }

    #[test]
    fn a_given_range_is_kept_to_and_must_fit_the_type() {
        let inputs = [TensorInfo::new("x", DType::U8, Some(vec![Axis::Fixed(100)]))];
        let generate = |range| Inputs::new().values("x", range).generate(&inputs, 0);
        let request = generate(7.0..=8.0).unwrap();
        let values = request[0].1.as_slice::<u8>().unwrap();
        assert_eq!((values.iter().min(), values.iter().max()), (Some(&7), Some(&8)));
        for range in [0.0..=256.0, -1.0..=1.0, 0.5..=1.0, RangeInclusive::new(2.0, 1.0), f64::NAN..=1.0] {
            assert!(generate(range).unwrap_err().to_string().contains("cannot hold"));
        }
    }
}
