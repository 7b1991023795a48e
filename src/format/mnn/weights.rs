//! Decodes MNN weights, from the model's file or from the `.weight` file beside it.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::path::PathBuf;

use half::f16;

use super::byte_source::{ByteRange, ByteSource};
use super::flatbuffer::FlatTable;
use crate::error::{Result, bail, ensure, error};
use crate::format::file::{self, ModelFile};
use crate::format::limits;
use crate::options::files::ignoring_case;
use crate::tensor::{self, DType, Dims, Element, Tensor};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum StoredType {
    F32,
    F16,
    Bf16,
    I32,
    I64,
    I8,
    U8,
}

/// The location and the element type of a stored array.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StoredArray {
    span: ByteRange,
    is_external: bool,
    encoding: StoredType,
}

pub struct MnnWeights<'a> {
    model_bytes: &'a ByteSource,
    /// The model's file, and the path of its `.weight` file.
    files: Option<(ModelFile<'a>, PathBuf)>,
    external: OnceCell<Result<ByteSource>>,
    /// A cache, because a loop body is lowered many times. For a transposed matrix the key includes the number of rows,
    /// and for an unpacked array 0.
    decoded: RefCell<HashMap<(StoredArray, Option<usize>), Tensor>>,
    decoded_bytes: Cell<u64>,
}

impl StoredType {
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

impl StoredArray {
    /// The vector in `slot` of `table`. MNN stores 16-bit floats in vectors of bytes.
    pub fn inline(table: &FlatTable, slot: u16, encoding: StoredType) -> Result<Self> {
        let width = if encoding.width() == 2 { 1 } else { encoding.width() };
        Ok(Self { span: table.span(slot, width)?, is_external: false, encoding })
    }

    /// The vector of 16-bit numbers in `slot` of `table`, which hold f16 values.
    pub fn of_halves(table: &FlatTable, slot: u16) -> Result<Self> {
        Ok(Self { span: table.span(slot, 2)?, is_external: false, encoding: StoredType::F16 })
    }

    /// Redirects the array to the `.weight` file, if it is stored there. `external` then holds an offset, followed by
    /// the lengths of consecutive arrays, of which this one is number `part`.
    pub fn or_external(self, external: &[u64], part: usize) -> Self {
        let Some(&bytes) = external.get(part + 1) else { return self };
        let start = external[..=part].iter().fold(0_u64, |sum, &bytes| sum.saturating_add(bytes));
        Self { span: ByteRange { start, bytes }, is_external: true, ..self }
    }

    pub fn count(self) -> usize {
        usize::try_from(self.span.bytes / self.encoding.width()).unwrap_or(usize::MAX)
    }
}

impl<'a> MnnWeights<'a> {
    pub fn new(model_bytes: &'a ByteSource, file: Option<ModelFile<'a>>) -> Self {
        let files = file.map(|file| (file, ignoring_case(&file.path.with_added_extension("weight"))));
        Self { model_bytes, files, external: OnceCell::new(), decoded: RefCell::default(), decoded_bytes: Cell::new(0) }
    }

    pub fn stored_bytes(&self) -> u64 {
        let external = self.external.get().and_then(|source| source.as_ref().ok());
        self.model_bytes.length() + external.map_or(0, ByteSource::length)
    }

    pub fn tensor(&self, array: StoredArray, shape: &[usize]) -> Result<Tensor> {
        self.cached(array, shape, None, &Ok)?.reshape(shape)
    }

    /// Decodes a matrix of floats transposed. Transposing here avoids holding a second copy of all the weights.
    pub fn transposed(&self, array: StoredArray, [rows, columns]: [usize; 2]) -> Result<Tensor> {
        self.cached(array, &[rows, columns], Some(rows), &|matrix| match matrix.encoding() {
            Some(encoding) => transpose::<f16>(&matrix.stored(), [rows, columns])?.encoded_as(encoding),
            None => transpose::<f32>(&matrix, [rows, columns]),
        })
    }

    /// Returns what `unpack` makes of an array of bytes.
    pub fn unpacked(&self, array: StoredArray, unpack: &dyn Fn(&[u8]) -> Result<Tensor>) -> Result<Tensor> {
        self.cached(array, &[array.count()], Some(0), &|bytes| unpack(bytes.as_bytes()))
    }

    fn cached(
        &self,
        array: StoredArray,
        shape: &[usize],
        rows: Option<usize>,
        arrange: &dyn Fn(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let StoredArray { span, encoding, .. } = array;
        let source = self.source(array)?;
        source.check(span)?;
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
        let tensor = arrange(decode(source, array)?)?;
        self.decoded.borrow_mut().insert((array, rows), tensor.clone());
        Ok(tensor)
    }

    fn source(&self, array: StoredArray) -> Result<&ByteSource> {
        if !array.is_external {
            return Ok(self.model_bytes);
        }
        let open = || {
            let Some((model, path)) = &self.files else {
                bail!(InvalidModel, "its weights are in a .weight file, so load the model by its path");
            };
            Ok(ByteSource::in_file(model.open_companion(path)?, path))
        };
        let source = self.external.get_or_init(open).as_ref().map_err(Clone::clone)?;
        // Weights may start with any bytes, so the file is sniffed for a wrong download only if the array does not fit.
        if let (Err(error), Some((_, path))) = (source.check(array.span), &self.files) {
            let start = source.bytes(ByteRange { start: 0, bytes: source.length().min(256) })?;
            return Err(file::refuse_non_model(&start).map_or_else(|why| why.context(path.display()), |()| error));
        }
        Ok(source)
    }
}

fn transpose<T: Element>(matrix: &Tensor, [rows, columns]: [usize; 2]) -> Result<Tensor> {
    const TILE: usize = 16;
    let values = matrix.as_slice::<T>()?;
    let mut transposed = vec![T::default(); values.len()];
    for first in (0..rows).step_by(TILE) {
        for column in 0..columns {
            for row in first..rows.min(first + TILE) {
                transposed[column * rows + row] = values[row * columns + column];
            }
        }
    }
    Tensor::new([columns, rows], transposed)
}

fn decode(source: &ByteSource, StoredArray { span, encoding, .. }: StoredArray) -> Result<Tensor> {
    let saturated = |bytes| i64::from_le_bytes(bytes).clamp(i32::MIN.into(), i32::MAX.into()) as i32;
    let halves = || source.decode(span, f16::from_le_bytes).map(Tensor::vector);
    Ok(match encoding {
        StoredType::F32 => Tensor::vector(source.decode(span, f32::from_le_bytes)?),
        StoredType::F16 => halves()?.encoded_as(tensor::Encoding::F16)?,
        StoredType::Bf16 => halves()?.encoded_as(tensor::Encoding::BF16)?,
        StoredType::I32 => Tensor::vector(source.decode(span, i32::from_le_bytes)?),
        StoredType::I64 => Tensor::vector(source.decode(span, saturated)?),
        StoredType::I8 => Tensor::vector(source.decode(span, i8::from_le_bytes)?),
        StoredType::U8 => Tensor::vector(source.decode(span, u8::from_le_bytes)?),
    })
}

/// The code of the boolean type, whose values MNN holds as the integers 0 and 1.
pub const BOOL: i64 = 10;

/// The type that MNN computes in, for a `DataType` code.
pub fn dtype(code: i64) -> Result<DType> {
    match code {
        1 | 2 | 14 | 19 => Ok(DType::F32),
        3 | 9 | BOOL => Ok(DType::I32),
        4 => Ok(DType::U8),
        6 => Ok(DType::I8),
        _ => Err(error!(Unsupported, "element type {code} is not supported")),
    }
}
