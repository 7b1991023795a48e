//! A row-major array of f64 or i64 that remembers the type it stands for.

use vkserve::{DType, Element, Tensor, f16};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Number {
    Float(f64),
    Integer(i64),
}

impl From<usize> for Number {
    fn from(index: usize) -> Self {
        Self::Integer(index as i64)
    }
}

impl From<bool> for Number {
    fn from(truth: bool) -> Self {
        Self::Integer(truth.into())
    }
}

impl Number {
    pub fn float(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Integer(value) => value as f64,
        }
    }

    pub fn integer(self) -> i64 {
        match self {
            Self::Float(value) => value as i64,
            Self::Integer(value) => value,
        }
    }

    /// Integers wrap to the type's width, and floats first stop at the ends of `I32`. `F32` keeps every digit.
    pub fn cast(self, dtype: DType) -> Self {
        let word = if let Self::Float(value) = self { value as i32 } else { self.integer() as i32 };
        match dtype {
            DType::F32 | DType::F64 => Self::Float(self.float()),
            DType::F16 => Self::Float(f16::from_f64(self.float()).into()),
            DType::I32 => Self::Integer(word.into()),
            DType::I8 => Self::Integer((word as i8).into()),
            DType::U8 => Self::Integer((word as u8).into()),
            DType::Bool => (self.float() != 0.0).into(),
            _ => Self::Integer(self.integer()),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<Number>,
}

/// Calls `visit` with every index of `shape`, in row-major order.
pub fn each_index(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut index = vec![0; shape.len()];
    for _ in 0..shape.iter().product() {
        visit(&index);
        for axis in (0..shape.len()).rev() {
            index[axis] = (index[axis] + 1) % shape[axis];
            if index[axis] > 0 {
                break;
            }
        }
    }
}

pub fn broadcast(a: &[usize], b: &[usize]) -> Vec<usize> {
    let size = |shape: &[usize], back: usize| shape.iter().rev().nth(back).copied().unwrap_or(1);
    let joint = |back| if size(a, back) == 1 { size(b, back) } else { size(a, back) };
    (0..a.len().max(b.len())).rev().map(joint).collect()
}

/// A shape or an index, with another entry for `axis`.
pub fn with(entries: &[usize], axis: usize, entry: usize) -> Vec<usize> {
    let mut entries = entries.to_vec();
    entries[axis] = entry;
    entries
}

impl Array {
    pub fn from_fn(dtype: DType, shape: &[usize], mut element: impl FnMut(&[usize]) -> Number) -> Self {
        let mut values = Vec::new();
        each_index(shape, |index| values.push(element(index)));
        Self { dtype, shape: shape.to_vec(), values }
    }

    pub fn of_floats(shape: &[usize], mut element: impl FnMut(&[usize]) -> f64) -> Self {
        Self::from_fn(DType::F32, shape, |index| Number::Float(element(index)))
    }

    pub fn from_tensor(tensor: &Tensor) -> Self {
        fn read<T: Element + Into<W>, W>(tensor: &Tensor, wrap: fn(W) -> Number) -> Vec<Number> {
            tensor.as_slice::<T>().unwrap().iter().map(|&value| wrap(value.into())).collect()
        }
        let values = match tensor.dtype() {
            // The elements of a quantised constant cannot be borrowed.
            DType::F32 => tensor.iter_f64().map(Number::Float).collect(),
            DType::F16 => read::<f16, _>(tensor, Number::Float),
            DType::F64 => read::<f64, _>(tensor, Number::Float),
            DType::I32 => read::<i32, _>(tensor, Number::Integer),
            DType::I8 => read::<i8, _>(tensor, Number::Integer),
            DType::U8 => read::<u8, _>(tensor, Number::Integer),
            DType::Bool => read::<bool, _>(tensor, Number::Integer),
            _ => read::<i64, _>(tensor, Number::Integer),
        };
        Self { dtype: tensor.dtype(), shape: tensor.shape().to_vec(), values }
    }

    pub fn to_tensor(&self) -> Tensor {
        fn write<T: Element>(array: &Array, convert: fn(Number) -> T) -> Tensor {
            Tensor::new(&array.shape[..], array.values.iter().copied().map(convert).collect()).unwrap()
        }
        match self.dtype {
            DType::F32 => write(self, |value| value.float() as f32),
            DType::F16 => write(self, |value| f16::from_f64(value.float())),
            DType::F64 => write(self, Number::float),
            DType::I32 => write(self, |value| value.integer() as i32),
            DType::I8 => write(self, |value| value.integer() as i8),
            DType::U8 => write(self, |value| value.integer() as u8),
            DType::Bool => write(self, |value| value.integer() != 0),
            _ => write(self, Number::integer),
        }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn axis(&self, axis: i64) -> usize {
        axis.rem_euclid(self.rank() as i64) as usize
    }

    pub fn integers(&self) -> Vec<i64> {
        self.values.iter().map(|value| value.integer()).collect()
    }

    pub fn floats(&self) -> Vec<f64> {
        self.values.iter().map(|value| value.float()).collect()
    }

    /// The row-major position of `index`, which may be into any shape that this one broadcasts to.
    pub fn position(&self, index: &[usize]) -> usize {
        let mut position = 0;
        let skipped = index.len() - self.rank();
        for (axis, &size) in self.shape.iter().enumerate() {
            let along = if size == 1 { 0 } else { index[skipped + axis] };
            assert!(along < size, "{index:?} is outside {:?}", self.shape);
            position = position * size + along;
        }
        position
    }

    pub fn index_of(&self, position: usize) -> Vec<usize> {
        let along = |axis: usize| position / self.shape[axis + 1..].iter().product::<usize>() % self.shape[axis];
        (0..self.rank()).map(along).collect()
    }

    pub fn at(&self, index: &[usize]) -> Number {
        self.values[self.position(index)]
    }

    pub fn float(&self, index: &[usize]) -> f64 {
        self.at(index).float()
    }

    /// The elements along `axis` through `index`.
    pub fn line(&self, index: &[usize], axis: usize) -> Vec<Number> {
        (0..self.shape[axis]).map(|along| self.at(&with(index, axis, along))).collect()
    }

    pub fn map(&self, dtype: DType, function: impl Fn(Number) -> Number) -> Self {
        Self { dtype, shape: self.shape.clone(), values: self.values.iter().copied().map(function).collect() }
    }

    pub fn reshaped(&self, shape: &[usize]) -> Self {
        assert_eq!(shape.iter().product::<usize>(), self.values.len());
        Self { shape: shape.to_vec(), ..self.clone() }
    }

    /// An array of `shape` whose every element is the one at `source` of its index.
    pub fn rearranged(&self, shape: &[usize], source: impl Fn(&[usize]) -> Vec<usize>) -> Self {
        Self::from_fn(self.dtype, shape, |index| self.at(&source(index)))
    }
}
