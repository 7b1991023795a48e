//! Reads the tensors of one safetensors file, or of its shards. A tensor is read only when a layer asks for it.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use half::f16;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, Value};

use crate::error::{Result, bail, ensure, error};
use crate::format::folder::ModelFolder;
use crate::format::{file, limits};
use crate::tensor::{Encoding, Tensor};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The size of all the shards' headers together.
const MAX_HEADER_BYTES: u64 = 16 << 20;
const MAX_SHARDS: usize = 256;

pub struct Weights {
    shards: Vec<Shard>,
    read_bytes: Cell<usize>,
}

struct Shard {
    name: String,
    file: File,
    tensors: Metadata,
    header_end: u64,
}

impl Weights {
    /// Opens the weights in a subfolder, whose `prefix` is empty or ends in a slash.
    pub fn open(folder: ModelFolder, prefix: &str) -> Result<Self> {
        let mut names = BTreeSet::new();
        if folder.has(&format!("{prefix}{SINGLE}")) {
            names.insert(SINGLE.to_owned());
        } else if folder.has(&format!("{prefix}{INDEX}")) {
            let index = folder.settings(&format!("{prefix}{INDEX}"))?;
            let shard_of_each_tensor: Map<String, Value> = index.require("weight_map")?;
            names.extend(shard_of_each_tensor.values().filter_map(Value::as_str).map(String::from));
            ensure!(names.len() <= MAX_SHARDS, Unsupported, "{INDEX} names over {MAX_SHARDS} shards");
        } else {
            bail!(
                NotFound,
                "there is no {prefix}{SINGLE}. Pickled weights such as pytorch_model.bin are never read; \
                 transformers' save_pretrained converts them"
            );
        }
        let mut shards = Vec::new();
        let mut header_room = MAX_HEADER_BYTES;
        for name in names {
            let shard = Shard::open(folder, &format!("{prefix}{name}"), header_room)?;
            header_room = header_room.saturating_sub(shard.header_end);
            shards.push(shard);
        }
        Ok(Self { shards, read_bytes: Cell::new(0) })
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// 16-bit floats stay encoded.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let (shard, info) =
            self.find(name).ok_or_else(|| error!(InvalidModel, "the weights have no tensor {name:?}"))?;
        self.read_bytes.update(|bytes| bytes + (info.data_offsets.1 - info.data_offsets.0));
        shard.read(info).map_err(|error| error.context(format_args!("{}: tensor {name:?}", shard.name)))
    }

    /// The size in their files of the tensors that have been read.
    pub fn read_bytes(&self) -> usize {
        self.read_bytes.get()
    }

    fn find(&self, name: &str) -> Option<(&Shard, &TensorInfo)> {
        self.shards.iter().find_map(|shard| Some((shard, shard.tensors.info(name)?)))
    }
}

impl Shard {
    fn open(folder: ModelFolder, name: &str, max_header_bytes: u64) -> Result<Self> {
        let (mut file, length) = folder.open(name)?;
        let failure = |error| file::read_error(Path::new(name), &error);
        let start = file::read_part(&file, 64).map_err(failure)?;
        let header_bytes = start.first_chunk().map_or(u64::MAX, |&bytes| u64::from_le_bytes(bytes));
        if header_bytes > length.saturating_sub(8) {
            file::refuse_non_model(&start).map_err(|error| error.context(name))?;
            bail!(InvalidModel, "{name} is truncated, or is no safetensors file");
        }
        let fits = header_bytes <= max_header_bytes;
        ensure!(fits, Unsupported, "{name}: the weights' headers are over the limit of {MAX_HEADER_BYTES} bytes");
        file.seek(SeekFrom::Start(8)).map_err(failure)?;
        let header = file::read_part(&file, header_bytes).map_err(failure)?;
        // Parsing also checks that the tensors lie end to end, and that each has the bytes that its shape takes.
        let tensors: Metadata =
            serde_json::from_slice(&header).map_err(|error| error!(InvalidModel, "{name}: its header: {error}"))?;
        let header_end = 8 + header_bytes;
        let needed = header_end.saturating_add(tensors.data_len() as u64);
        ensure!(needed <= length, InvalidModel, "{name} has {length} of its {needed} bytes; it may be truncated");
        Ok(Self { name: name.into(), file, tensors, header_end })
    }

    fn read(&self, info: &TensorInfo) -> Result<Tensor> {
        let encoding = match info.dtype {
            Dtype::F32 => None,
            Dtype::F16 => Some(Encoding::F16),
            Dtype::BF16 => Some(Encoding::BF16),
            other => bail!(Unsupported, "its type is {other}; only F32, F16 and BF16 are read"),
        };
        limits::check_tensor(crate::DType::F32, &info.shape)?;
        let count = info.shape.iter().product();
        let mut file = &self.file;
        let failure = |error| error!(Io, "{error}");
        file.seek(SeekFrom::Start(self.header_end + info.data_offsets.0 as u64)).map_err(failure)?;
        let fill = &mut |bytes: &mut [u8]| file.read_exact(bytes).map_err(failure);
        let shape = info.shape.clone();
        match encoding {
            None => Tensor::new(shape, file::read_elements(count, fill, f32::from_le_bytes)?),
            Some(encoding) => {
                Tensor::new(shape, file::read_elements(count, fill, f16::from_le_bytes)?)?.encoded_as(encoding)
            }
        }
    }
}
