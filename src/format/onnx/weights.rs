//! Decodes ONNX tensors from typed fields, from `raw_data`, or from external data files.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::io::{Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use half::f16;
use prost::bytes::Bytes;

use super::proto::TensorProto;
use super::types::OnnxType;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::file::{self, ModelFile};
use crate::format::limits;
use crate::tensor::{DType, Dims, Encoding, Tensor};

pub struct WeightDecoder<'a> {
    /// The model's file, if it has one.
    model: Option<ModelFile<'a>>,
    /// The bytes that may still be decoded. Each file adds to the allowance once, so a small model cannot fill memory
    /// by referring to one range many times.
    allowance: Cell<u64>,
    opened_files: RefCell<HashSet<PathBuf>>,
    /// The total size of the model's file and of the external data files that have been opened.
    stored: Cell<u64>,
}

/// The most that decoding can expand a file: a one-byte varint may become an `i64`.
const MAX_EXPANSION: u64 = 8;

impl<'a> WeightDecoder<'a> {
    pub fn new(model: Option<ModelFile<'a>>, file_bytes: usize) -> Self {
        let allowance = Cell::new((128 << 20) + MAX_EXPANSION * file_bytes as u64);
        Self { model, allowance, opened_files: RefCell::default(), stored: Cell::new(file_bytes as u64) }
    }

    pub fn stored_bytes(&self) -> usize {
        usize::try_from(self.stored.get()).unwrap_or(usize::MAX)
    }

    /// Returns the tensor, and its type in the file.
    pub fn decode(&self, proto: &TensorProto) -> Result<(Tensor, OnnxType)> {
        self.convert(proto).map_err(|error| error.context(format_args!("tensor \"{}\"", proto.name)))
    }

    fn convert(&self, proto: &TensorProto) -> Result<(Tensor, OnnxType)> {
        let stored = OnnxType::from_code(proto.data_type.into())?;
        limits::check_rank(proto.dims.len())?;
        let Ok(shape) = proto.dims.iter().map(|&size| usize::try_from(size)).collect_small::<Result<Vec<_>, _>>()
        else {
            bail!(InvalidModel, "its shape {} has a negative size", Dims(&proto.dims));
        };
        let bytes = limits::check_tensor(stored.compute_dtype(), &shape)?;
        let needed = (bytes / stored.compute_dtype().size() as u64 * element_bits(stored)).div_ceil(8);
        let raw = if proto.data_location == 1 { self.read_external(proto, needed)? } else { proto.raw_data.clone() };
        let tensor = if raw.is_empty() {
            from_fields(proto, stored, shape)?
        } else {
            let given = raw.len() as u64;
            ensure!(given == needed, InvalidModel, "its shape {} takes {needed} bytes, not {given}", Dims(&shape));
            from_raw(raw, stored, shape)?
        };
        let left = self.allowance.get().checked_sub(bytes);
        self.allowance.set(left.ok_or_else(|| error!(Unsupported, "the model repeats its weights over the limit"))?);
        Ok((tensor, stored))
    }

    fn read_external(&self, proto: &TensorProto, needed: u64) -> Result<Bytes> {
        let entry = |key| proto.external_data.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
        let number = |key, default| match entry(key) {
            Some(text) => text.parse().map_err(|_| error!(InvalidModel, "its external {key} \"{text}\" is no count")),
            None => Ok::<u64, _>(default),
        };
        let (model, path) = self.locate(entry("location").unwrap_or_default())?;
        let offset = number("offset", 0)?;
        let length = number("length", needed)?;
        ensure!(length == needed, InvalidModel, "its shape {} takes {needed} bytes, not {length}", Dims(&proto.dims));

        let (mut file, size) = model.open_companion(&path)?;
        let failure = |error| file::read_error(&path, &error);
        if self.opened_files.borrow_mut().insert(path.canonicalize().map_err(failure)?) {
            self.allowance.set(self.allowance.get().saturating_add(size.saturating_mul(MAX_EXPANSION)));
            self.stored.set(self.stored.get().saturating_add(size));
            // Weights may begin with any bytes, so only plain text is taken for a wrong download.
            let start = file::read_part(&file, 64).map_err(failure)?;
            if !start.is_empty() && start.is_ascii() {
                file::refuse_non_model(&start).map_err(|error| error.context(path.display()))?;
            }
        }
        ensure!(
            offset.checked_add(length).is_some_and(|end| end <= size),
            InvalidModel,
            "{length} bytes at offset {offset} lie past the end of {}, which has {size}; it may be truncated",
            path.display()
        );
        file.seek(SeekFrom::Start(offset)).map_err(failure)?;
        file::read_part(&file, length).map_err(failure)
    }

    /// Finds an external data file. It is looked for beside the model's path, as in a hub cache where both are
    /// symlinks, and then beside the target of that path.
    fn locate(&self, location: &str) -> Result<(ModelFile<'a>, PathBuf)> {
        let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        let safe = !location.is_empty() && Path::new(location).components().all(stays_inside);
        ensure!(safe, InvalidModel, "its external location \"{location}\" is not a path inside the model's folder");
        let Some(model) = self.model else {
            bail!(Unsupported, "its elements are in the file \"{location}\"; load such a model by its path");
        };
        let beside = model.path.with_file_name(location);
        let beside_target =
            || Some(model.path.canonicalize().ok()?.with_file_name(location)).filter(|path| path.exists());
        // The path is watched even if it is missing, because a file that appears there takes precedence.
        model.log.record(&beside);
        Ok((model, if beside.exists() { beside } else { beside_target().unwrap_or(beside) }))
    }
}

fn element_bits(stored: OnnxType) -> u64 {
    match stored {
        OnnxType::Native(dtype) => 8 * dtype.size() as u64,
        OnnxType::Bf16 => 16,
        OnnxType::Code { bits, .. } => bits.into(),
    }
}

/// Each byte holds two codes, the first in its lower half.
fn from_nibbles(bytes: impl Iterator<Item = u8>, is_signed: bool, shape: Vec<usize>) -> Result<Tensor> {
    let upper_halves = bytes.flat_map(|byte| [byte << 4, byte]).take(shape.iter().product());
    match is_signed {
        true => Tensor::new(shape, upper_halves.map(|byte| byte as i8 >> 4).collect()),
        false => Tensor::new(shape, upper_halves.map(|byte| byte >> 4).collect()),
    }
}

fn from_pairs(pairs: impl Iterator<Item = u16>, is_signed: bool, shape: Vec<usize>) -> Result<Tensor> {
    Tensor::new(shape, pairs.map(|code| if is_signed { i32::from(code as i16) } else { code.into() }).collect())
}

fn from_raw(raw: Bytes, stored: OnnxType, shape: Vec<usize>) -> Result<Tensor> {
    match stored {
        OnnxType::F16 => Tensor::from_bytes(DType::F16, shape, &raw)?.encoded_as(Encoding::F16),
        OnnxType::Bf16 => Tensor::from_bytes(DType::F16, shape, &raw)?.encoded_as(Encoding::BF16),
        OnnxType::Native(dtype) => Tensor::from_bytes(dtype, shape, &raw),
        OnnxType::Code { bits: 4, is_signed } => from_nibbles(raw.iter().copied(), is_signed, shape),
        OnnxType::Code { is_signed, .. } => {
            from_pairs(raw.as_chunks().0.iter().copied().map(u16::from_le_bytes), is_signed, shape)
        }
    }
}

fn from_fields(proto: &TensorProto, stored: OnnxType, shape: Vec<usize>) -> Result<Tensor> {
    let narrow = proto.int32_data.iter().copied();
    let half = |bits: i32| f16::from_bits(bits as u16);
    match stored {
        OnnxType::Native(DType::F32) => Tensor::new(shape, proto.float_data.clone()),
        OnnxType::Native(DType::I64) => Tensor::new(shape, proto.int64_data.clone()),
        OnnxType::Native(DType::I32) => Tensor::new(shape, narrow.collect()),
        OnnxType::Native(DType::I8) => Tensor::new(shape, narrow.map(|value| value as i8).collect()),
        OnnxType::Native(DType::U8) => Tensor::new(shape, narrow.map(|value| value as u8).collect()),
        OnnxType::Native(DType::Bool) => Tensor::new(shape, narrow.map(|value| value != 0).collect()),
        OnnxType::F16 => Tensor::new(shape, narrow.map(half).collect())?.encoded_as(Encoding::F16),
        OnnxType::Bf16 => Tensor::new(shape, narrow.map(half).collect())?.encoded_as(Encoding::BF16),
        OnnxType::Native(DType::F64) => Tensor::new(shape, proto.double_data.clone()),
        OnnxType::Code { bits: 4, is_signed } => from_nibbles(narrow.map(|value| value as u8), is_signed, shape),
        OnnxType::Code { is_signed, .. } => from_pairs(narrow.map(|value| value as u16), is_signed, shape),
    }
}
