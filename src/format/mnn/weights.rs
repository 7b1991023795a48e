//! Decodes weights, which lie in the model's file or in the `.weight` file beside it.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::path::PathBuf;

use half::f16;

use super::flat::Table;
use super::store::{Span, Store};
use crate::error::{Result, bail, ensure, error};
use crate::format::file::{self, ModelFile};
use crate::format::limits;
use crate::options::files::ignoring_case;
use crate::tensor::{self, DType, Dims, Element, Tensor};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Encoding {
    F32,
    F16,
    Bf16,
    I32,
    I64,
    I8,
    U8,
}

/// Where an array lies, and how it is stored.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Array {
    span: Span,
    is_external: bool,
    encoding: Encoding,
}

pub struct Weights<'a> {
    own: &'a Store,
    /// The model's file, and the path of its `.weight` file.
    files: Option<(ModelFile<'a>, PathBuf)>,
    external: OnceCell<Result<Store>>,
    /// A loop's body is lowered many times. The number is that of the rows, for a matrix that was transposed.
    decoded: RefCell<HashMap<(Array, Option<usize>), Tensor>>,
    decoded_bytes: Cell<u64>,
}

impl Encoding {
    fn width(self) -> u64 {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::I8 | Self::U8 => 1,
        }
    }

    /// MNN computes with no wider integers than 32 bits.
    fn dtype(self) -> DType {
        match self {
            Self::F32 | Self::F16 | Self::Bf16 => DType::F32,
            Self::I32 | Self::I64 => DType::I32,
            Self::I8 => DType::I8,
            Self::U8 => DType::U8,
        }
    }
}

impl Array {
    /// A vector of `table`. Floats of 16 bits are kept in vectors of bytes.
    pub fn inline(table: &Table, slot: u16, encoding: Encoding) -> Result<Self> {
        let width = if encoding.width() == 2 { 1 } else { encoding.width() };
        Ok(Self { span: table.span(slot, width)?, is_external: false, encoding })
    }

    /// The same, unless it has moved to the `.weight` file. Then `external` has an offset and the lengths of the arrays
    /// that follow it, and this one is number `part` of those.
    pub fn or_external(self, external: &[u64], part: usize) -> Self {
        let Some(&bytes) = external.get(part + 1) else { return self };
        let start = external[..=part].iter().fold(0_u64, |sum, &bytes| sum.saturating_add(bytes));
        Self { span: Span { start, bytes }, is_external: true, ..self }
    }

    pub fn count(self) -> usize {
        usize::try_from(self.span.bytes / self.encoding.width()).unwrap_or(usize::MAX)
    }
}

impl<'a> Weights<'a> {
    pub fn new(own: &'a Store, file: Option<ModelFile<'a>>) -> Self {
        let files = file.map(|file| (file, ignoring_case(&file.path.with_added_extension("weight"))));
        Self { own, files, external: OnceCell::new(), decoded: RefCell::default(), decoded_bytes: Cell::new(0) }
    }

    pub fn stored_bytes(&self) -> u64 {
        self.own.length() + self.external.get().and_then(|store| store.as_ref().ok()).map_or(0, Store::length)
    }

    pub fn tensor(&self, array: Array, shape: &[usize]) -> Result<Tensor> {
        self.cached(array, shape, None, Ok)?.reshape(shape)
    }

    /// The transpose of a matrix of floats. Made here, it costs no second copy of all the weights.
    pub fn transposed(&self, array: Array, [rows, columns]: [usize; 2]) -> Result<Tensor> {
        self.cached(array, &[rows, columns], Some(rows), |matrix| match matrix.encoding() {
            Some(encoding) => transpose::<f16>(&matrix.stored(), [rows, columns])?.encoded_as(encoding),
            None => transpose::<f32>(&matrix, [rows, columns]),
        })
    }

    fn cached(
        &self,
        array: Array,
        shape: &[usize],
        rows: Option<usize>,
        arrange: impl FnOnce(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let Array { span, encoding, .. } = array;
        let store = self.store(array)?;
        store.check(span)?;
        let count = limits::check_tensor(encoding.dtype(), shape)? / encoding.dtype().size() as u64;
        let shape = Dims(shape);
        let stored = array.count();
        let fits = count * encoding.width() == span.bytes;
        ensure!(fits, InvalidModel, "a weight of shape {shape} has {stored} elements in the file");
        if let Some(tensor) = self.decoded.borrow().get(&(array, rows)) {
            return Ok(tensor.clone());
        }
        // Each array may be wanted both as it is and transposed.
        self.decoded_bytes.set(self.decoded_bytes.get() + span.bytes);
        ensure!(self.decoded_bytes.get() <= 2 * self.stored_bytes(), InvalidModel, "the weights overlap in the file");
        let tensor = arrange(decode(store, array)?)?;
        self.decoded.borrow_mut().insert((array, rows), tensor.clone());
        Ok(tensor)
    }

    fn store(&self, array: Array) -> Result<&Store> {
        if !array.is_external {
            return Ok(self.own);
        }
        let open = || {
            let Some((model, path)) = &self.files else {
                bail!(InvalidModel, "its weights are in a .weight file, so load the model by its path");
            };
            Ok(Store::in_file(model.open_companion(path)?, path))
        };
        let store = self.external.get_or_init(open).as_ref().map_err(Clone::clone)?;
        // Weights may start with any bytes, so what else the file may be counts only once they do not fit.
        if let (Err(error), Some((_, path))) = (store.check(array.span), &self.files) {
            let start = store.bytes(Span { start: 0, bytes: store.length().min(256) })?;
            return Err(file::refuse_non_model(&start).map_or_else(|why| why.context(path.display()), |()| error));
        }
        Ok(store)
    }
}

fn transpose<T: Element>(matrix: &Tensor, [rows, columns]: [usize; 2]) -> Result<Tensor> {
    const TILE: usize = 16;
    let values = matrix.as_slice::<T>()?;
    let mut turned = vec![T::default(); values.len()];
    for first in (0..rows).step_by(TILE) {
        for column in 0..columns {
            for row in first..rows.min(first + TILE) {
                turned[column * rows + row] = values[row * columns + column];
            }
        }
    }
    Tensor::new([columns, rows], turned)
}

fn decode(store: &Store, Array { span, encoding, .. }: Array) -> Result<Tensor> {
    let saturated = |bytes| i64::from_le_bytes(bytes).clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    let halves = || store.decode(span, f16::from_le_bytes).map(Tensor::vector);
    Ok(match encoding {
        Encoding::F32 => Tensor::vector(store.decode(span, f32::from_le_bytes)?),
        Encoding::F16 => halves()?.encoded_as(tensor::Encoding::F16)?,
        Encoding::Bf16 => halves()?.encoded_as(tensor::Encoding::BF16)?,
        Encoding::I32 => Tensor::vector(store.decode(span, i32::from_le_bytes)?),
        Encoding::I64 => Tensor::vector(store.decode(span, saturated)?),
        Encoding::I8 => Tensor::vector(store.decode(span, i8::from_le_bytes)?),
        Encoding::U8 => Tensor::vector(store.decode(span, u8::from_le_bytes)?),
    })
}

/// The code of the boolean type, whose values MNN holds as the integers 0 and 1.
pub const BOOL: i64 = 10;

/// What MNN computes in, for the type that has this code.
pub fn dtype(code: i64) -> Result<DType> {
    match code {
        1 | 2 | 14 | 19 => Ok(DType::F32),
        3 | 9 | BOOL => Ok(DType::I32),
        4 => Ok(DType::U8),
        6 => Ok(DType::I8),
        _ => Err(error!(Unsupported, "element type {code} is not supported")),
    }
}
