//! Generates synthetic inputs that a model accepts.

use std::ops::RangeInclusive;

use fastrand::Rng;

use crate::collections::CollectSmall;
use crate::error::{bail, ensure};
use crate::{Axis, DType, Element, Result, Tensor, TensorInfo, f16};

/// This limit keeps a typo in a shape, or a bad model file, from taking all of the machine's memory.
pub(super) const MAX_BYTES: usize = 2 << 30;

/// Describes how to generate a synthetic request for a model.
///
/// A dynamic axis is 1, unless its input's shape is given or another input has a given axis of the same name. Values depend
/// on an input's name and type:
///
/// | Input | ValuePattern |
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

enum ValuePattern {
    Between(RangeInclusive<f64>),
    Positions,
}

impl Inputs {
    /// Starts with the default shapes and values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives `input` this shape.
    pub fn shape(mut self, input: impl Into<String>, shape: impl Into<Vec<usize>>) -> Self {
        self.shapes.push((input.into(), shape.into()));
        self
    }

    /// Draws the values of `input` uniformly from this range.
    pub fn values(mut self, input: impl Into<String>, range: RangeInclusive<f64>) -> Self {
        self.values.push((input.into(), range));
        self
    }

    /// Generates a tensor for each of a model's `inputs`, as [`Model::infer`](crate::Model::infer) takes them. Equal
    /// seeds give equal values.
    ///
    /// Fails with `InvalidInput` if a name is not among `inputs` or was given twice, or if the tensors are over 2 GiB.
    pub fn generate(&self, inputs: &[TensorInfo], seed: u64) -> Result<Vec<(String, Tensor)>> {
        let named: Vec<_> = self.values.iter().map(|(name, _)| name.as_str()).collect_small();
        check_names(&named, inputs, "a range")?;
        let mut random = Rng::with_seed(seed);
        let mut bytes_left = MAX_BYTES;
        let mut request = Vec::new();
        for (index, shape) in self.shapes_of(inputs)?.into_iter().enumerate() {
            let input = &inputs[index];
            let name = input.name();
            let dtype = input.dtype();
            let bytes = shape.iter().try_fold(dtype.size(), |size, &axis| size.checked_mul(axis));
            match bytes {
                Some(bytes) if bytes <= bytes_left => bytes_left -= bytes,
                _ => bail!(InvalidInput, "with \"{name}\" as {dtype}{shape:?}, the inputs are over 2.00 GiB"),
            }
            let pattern = match self.values.iter().find(|(given, _)| given == name) {
                Some((_, range)) => ValuePattern::Between(range.clone()),
                None => default_pattern(input),
            };
            request.push((name.to_owned(), fill(input, shape, &pattern, &mut random)?));
        }
        Ok(request)
    }

    fn shapes_of(&self, inputs: &[TensorInfo]) -> Result<Vec<Vec<usize>>> {
        let named: Vec<_> = self.shapes.iter().map(|(name, _)| name.as_str()).collect_small();
        check_names(&named, inputs, "a shape")?;
        let size_of = |axis: &Axis| axis.size().or_else(|| self.given_size(inputs, axis.name()?)).unwrap_or(1);
        let mut shapes = Vec::new();
        for input in inputs {
            shapes.push(match (self.given_shape(input), input.shape()) {
                (Some(shape), _) => shape.to_vec(),
                (None, Some(axes)) => axes.iter().map(size_of).collect_small(),
                (None, None) => bail!(InvalidInput, "{input} has no known rank"),
            });
        }
        Ok(shapes)
    }

    fn given_shape(&self, input: &TensorInfo) -> Option<&[usize]> {
        let (_, shape) = self.shapes.iter().find(|(name, _)| name == input.name())?;
        Some(shape)
    }

    /// Returns the size that the given shapes assign to a named axis. If they disagree, the last input counts.
    fn given_size(&self, inputs: &[TensorInfo], axis_name: &str) -> Option<usize> {
        let mut found = None;
        for input in inputs {
            let axes = input.shape().unwrap_or_default();
            for (axis, &size) in axes.iter().zip(self.given_shape(input).unwrap_or_default()) {
                if axis.name() == Some(axis_name) {
                    found = Some(size);
                }
            }
        }
        found
    }
}

/// Checks that each of `names` is an input, and is named only once.
fn check_names(names: &[&str], inputs: &[TensorInfo], what: &str) -> Result<()> {
    let known: Vec<_> = inputs.iter().map(TensorInfo::name).collect_small();
    for (index, name) in names.iter().enumerate() {
        let is_known = known.contains(name);
        ensure!(is_known, InvalidInput, "{what} is given for \"{name}\", but the model's inputs are {known:?}");
        ensure!(!names[..index].contains(name), InvalidInput, "{what} is given for \"{name}\" twice");
    }
    Ok(())
}

fn default_pattern(input: &TensorInfo) -> ValuePattern {
    let named = |word| input.name().to_lowercase().contains(word);
    ValuePattern::Between(match input.dtype() {
        dtype if dtype == DType::Bool || named("mask") => 1.0..=1.0,
        dtype if dtype.is_float() => -1.0..=1.0,
        DType::U8 => 0.0..=255.0,
        DType::I8 => -128.0..=127.0,
        _ if named("type") || named("segment") => 0.0..=0.0,
        _ if named("position") => return ValuePattern::Positions,
        _ => 1.0..=20.0,
    })
}

fn check_range(input: &TensorInfo, range: &RangeInclusive<f64>) -> Result<()> {
    let representable = match input.dtype() {
        DType::F32 => f32::MIN.into()..=f32::MAX.into(),
        DType::F64 => f64::MIN..=f64::MAX,
        DType::F16 => f16::MIN.into()..=f16::MAX.into(),
        DType::I64 => i64::MIN as f64..=i64::MAX as f64,
        DType::I32 => i32::MIN.into()..=i32::MAX.into(),
        DType::I8 => -128.0..=127.0,
        DType::U8 => 0.0..=255.0,
        DType::Bool => 0.0..=1.0,
    };
    let low = *range.start();
    let high = *range.end();
    let fits = |bound: f64| representable.contains(&bound) && (input.dtype().is_float() || bound.fract() == 0.0);
    ensure!(
        fits(low) && fits(high) && low <= high,
        InvalidInput,
        "{input} cannot hold the values from {low} to {high}"
    );
    Ok(())
}

fn fill(input: &TensorInfo, shape: Vec<usize>, pattern: &ValuePattern, random: &mut Rng) -> Result<Tensor> {
    fn tensor<T: Element>(shape: Vec<usize>, next: &mut dyn FnMut() -> f64, cast: fn(f64) -> T) -> Result<Tensor> {
        let count = shape.iter().product();
        let mut elements = Vec::with_capacity(count);
        while elements.len() < count {
            elements.push(cast(next()));
        }
        Tensor::new(shape, elements)
    }

    if let ValuePattern::Between(range) = pattern {
        check_range(input, range)?;
    }
    let dtype = input.dtype();
    let last_axis = shape.last().copied().unwrap_or(1);
    let mut generated = 0;
    let next = &mut || match pattern {
        ValuePattern::Positions => {
            let position = generated % last_axis;
            generated += 1;
            position as f64
        }
        ValuePattern::Between(range) if dtype.is_float() => {
            range.start() + random.f64() * (range.end() - range.start())
        }
        ValuePattern::Between(range) => random.i64(*range.start() as i64..=*range.end() as i64) as f64,
    };
    match dtype {
        DType::F32 => tensor(shape, next, |value| value as f32),
        DType::F64 => tensor(shape, next, |value| value),
        DType::F16 => tensor(shape, next, f16::from_f64),
        DType::I64 => tensor(shape, next, |value| value as i64),
        DType::I32 => tensor(shape, next, |value| value as i32),
        DType::I8 => tensor(shape, next, |value| value as i8),
        DType::U8 => tensor(shape, next, |value| value as u8),
        DType::Bool => tensor(shape, next, |value| value != 0.0),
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
