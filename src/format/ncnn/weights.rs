//! Reads ncnn's `.bin` sequentially. The file has no index: each layer takes as many numbers as its parameters say.

use std::io::{BufReader, Cursor, Read};
use std::path::PathBuf;

use half::f16;
use prost::bytes::Bytes;

use crate::error::{Error, ErrorKind, Result, bail, ensure, error};
use crate::format::file::{self, ModelFile};
use crate::format::limits;
use crate::options::sibling;
use crate::tensor::{DType, Encoding, Tensor};

// A tagged array starts with one of these tags. Any other tag is followed by a palette of 256 floats, and then by one
// index byte for each element.
const F32_TAGS: [u32; 2] = [0, 0x0002_C056];
const F16_TAG: u32 = 0x0130_6B47;
const BF16_TAG: u32 = 0x0134_8B83;
const INT8_TAG: u32 = 0x000D_4B38;

pub enum TaggedWeights {
    Floats(Tensor),
    /// `I8` codes, whose scales come later in the file.
    Codes(Tensor),
    /// 8-bit indices into a palette. Expanding them quadruples their size, so the optimiser decides whether to.
    Palettized {
        palette: Tensor,
        indices: Tensor,
    },
}

pub struct BinReader {
    source: Box<dyn Read>,
    /// The file's name in error messages.
    name: PathBuf,
    length: u64,
    left: u64,
    /// A reason to think that this is the wrong file. It is reported only if the weights turn out not to fit, because a
    /// model may need no weights, and real weights may start with any bytes.
    likely_cause: Option<Error>,
}

impl BinReader {
    /// The `.bin` that belongs to the `.param`.
    pub fn beside(param: Option<ModelFile>) -> Result<Self> {
        let absent = |cause| Self { likely_cause: Some(cause), ..Self::in_memory(Bytes::new()) };
        let Some(param) = param else {
            return Ok(absent(error!(InvalidModel, "an ncnn model has a .bin too; give both to ModelSpec::ncnn")));
        };
        let name = sibling(param.path, "bin");
        let (opened, length) = match param.open_companion(&name) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(absent(error.context("its weights"))),
            opened => opened?,
        };
        let start = file::read_part(&opened, length.min(256)).map_err(|error| file::read_error(&name, &error))?;
        Ok(Self::new(start, Box::new(BufReader::new(opened)), length, name))
    }

    pub fn in_memory(bytes: Bytes) -> Self {
        let length = bytes.len() as u64;
        Self::new(bytes, Box::new(std::io::empty()), length, "the .bin".into())
    }

    fn new(start: Bytes, rest: Box<dyn Read>, length: u64, name: PathBuf) -> Self {
        let likely_cause = file::refuse_non_model(&start).err().map(|error| error.context(name.display()));
        Self { source: Box::new(Cursor::new(start).chain(rest)), name, length, left: length, likely_cause }
    }

    pub fn stored_bytes(&self) -> usize {
        usize::try_from(self.length).unwrap_or(usize::MAX)
    }

    /// An array that starts with a tag for its encoding.
    pub fn tagged(&mut self, shape: &[usize]) -> Result<TaggedWeights> {
        let count = element_count(shape)?;
        let floats = match self.take(1, u32::from_le_bytes)?[0] {
            tag if F32_TAGS.contains(&tag) => self.raw(shape),
            F16_TAG => Tensor::new(shape, self.take(count, f16::from_le_bytes)?)?.encoded_as(Encoding::F16),
            BF16_TAG => Tensor::new(shape, self.take(count, f16::from_le_bytes)?)?.encoded_as(Encoding::BF16),
            INT8_TAG => return Tensor::new(shape, self.take(count, i8::from_le_bytes)?).map(TaggedWeights::Codes),
            _ => {
                let palette = self.raw(&[256])?;
                let indices = Tensor::new(shape, self.take(count, u8::from_le_bytes)?)?;
                return Ok(TaggedWeights::Palettized { palette, indices });
            }
        };
        floats.map(TaggedWeights::Floats)
    }

    /// An array of `F32` with no tag.
    pub fn raw(&mut self, shape: &[usize]) -> Result<Tensor> {
        Tensor::new(shape, self.take(element_count(shape)?, f32::from_le_bytes)?)
    }

    /// An array of bytes with no tag.
    pub fn raw_bytes(&mut self, shape: &[usize]) -> Result<Vec<u8>> {
        self.take(element_count(shape)?, u8::from_le_bytes)
    }

    pub fn check_all_read(&self) -> Result<()> {
        let name = self.name.display();
        let Self { left, length, .. } = self;
        ensure!(
            *left == 0,
            InvalidModel,
            "{name} has {left} of its {length} bytes left over: it is for another .param"
        );
        Ok(())
    }

    /// Replaces `error` by its likely cause, if the error is about the length of this file.
    pub fn explain(&self, error: Error) -> Error {
        let is_about_length = error.to_string().contains(&format!("{} has ", self.name.display()));
        self.likely_cause.clone().filter(|_| is_about_length).unwrap_or(error)
    }

    /// Decodes `count` elements, and skips the padding to the next multiple of 4 bytes.
    fn take<T, const N: usize>(&mut self, count: usize, decode: impl Fn([u8; N]) -> T) -> Result<Vec<T>> {
        let padded_bytes = (count * N).next_multiple_of(4);
        self.consume(padded_bytes)?;
        let mut values = file::read_elements(padded_bytes / N, &mut |block| self.fill(block), decode)?;
        values.truncate(count);
        Ok(values)
    }

    fn fill(&mut self, block: &mut [u8]) -> Result<()> {
        self.source.read_exact(block).map_err(|cause| file::read_error(&self.name, &cause))
    }

    /// Counts `wanted` bytes as read, or fails if the file is too short.
    fn consume(&mut self, wanted: usize) -> Result<()> {
        let name = self.name.display();
        let length = self.length;
        let Some(left) = self.left.checked_sub(wanted as u64) else {
            let needed = length - self.left + wanted as u64;
            bail!(
                InvalidModel,
                "{name} has {length} bytes, but {needed} are needed by now: it is truncated, or for another .param"
            );
        };
        self.left = left;
        Ok(())
    }
}

fn element_count(shape: &[usize]) -> Result<usize> {
    let bytes = limits::check_tensor(DType::F32, shape)?;
    Ok(usize::try_from(bytes).map_err(|_| error!(OutOfMemory, "a weight of {bytes} bytes does not fit in memory"))? / 4)
}
