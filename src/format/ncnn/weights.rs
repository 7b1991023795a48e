//! Reads a `.bin` from start to end. It has no index: each layer takes as many numbers as its parameters say.

use std::io::{BufReader, Cursor, Read};
use std::path::PathBuf;

use half::f16;
use prost::bytes::Bytes;

use crate::error::{Error, ErrorKind, Result, bail, ensure, error};
use crate::format::file::{self, ModelFile};
use crate::format::limits;
use crate::options::sibling;
use crate::tensor::{DType, Encoding, Tensor};

// A tagged array starts with one of these. After any other tag come 256 floats, and then a byte to pick one for each
// element.
const F32_TAGS: [u32; 2] = [0, 0x0002_C056];
const F16_TAG: u32 = 0x0130_6B47;
const BF16_TAG: u32 = 0x0134_8B83;
const INT8_TAG: u32 = 0x000D_4B38;

pub enum Tagged {
    Floats(Tensor),
    /// As floats they would take four times the room, so that is left to the optimiser, which knows if there is any.
    Picks {
        palette: Tensor,
        picks: Tensor,
    },
}

pub struct Weights {
    source: Box<dyn Read>,
    /// What messages call the file.
    name: PathBuf,
    length: u64,
    left: u64,
    /// Why these cannot be a model's weights. It counts only once they prove not to fit, as a model may need none, and
    /// real ones may start with any bytes.
    suspicion: Option<Error>,
}

impl Weights {
    /// The `.bin` that belongs to the `.param`.
    pub fn beside(param: Option<ModelFile>) -> Result<Self> {
        let absent = |why| Self { suspicion: Some(why), ..Self::in_memory(Bytes::new()) };
        let Some(param) = param else {
            return Ok(absent(error!(InvalidModel, "an ncnn model has a .bin too; give both to ModelSpec::ncnn")));
        };
        let name = sibling(param.path, "bin");
        let (opened, length) = match param.open_companion(&name) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(absent(error.context("its weights"))),
            opened => opened?,
        };
        let start = file::read_part(&opened, length.min(256)).map_err(|error| file::failure(&name, &error))?;
        Ok(Self::new(start, BufReader::new(opened), length, name))
    }

    pub fn in_memory(bytes: Bytes) -> Self {
        let length = bytes.len() as u64;
        Self::new(bytes, std::io::empty(), length, "the .bin".into())
    }

    fn new(start: Bytes, rest: impl Read + 'static, length: u64, name: PathBuf) -> Self {
        let suspicion = file::refuse_non_model(&start).err().map(|error| error.context(name.display()));
        Self { source: Box::new(Cursor::new(start).chain(rest)), name, length, left: length, suspicion }
    }

    pub fn stored_bytes(&self) -> usize {
        usize::try_from(self.length).unwrap_or(usize::MAX)
    }

    /// An array that starts with a tag for its encoding.
    pub fn tagged(&mut self, shape: &[usize]) -> Result<Tagged> {
        let count = element_count(shape)?;
        let floats = match self.take(1, u32::from_le_bytes)?[0] {
            tag if F32_TAGS.contains(&tag) => self.plain(shape),
            F16_TAG => Tensor::new(shape, self.take(count, f16::from_le_bytes)?)?.encoded_as(Encoding::F16),
            BF16_TAG => Tensor::new(shape, self.take(count, f16::from_le_bytes)?)?.encoded_as(Encoding::BF16),
            INT8_TAG => bail!(Unsupported, "int8 weights are not supported; give the model as it was before ncnn2int8"),
            _ => {
                let palette = self.plain(&[256])?;
                return Ok(Tagged::Picks { palette, picks: Tensor::new(shape, self.take(count, |[pick]| pick)?)? });
            }
        };
        floats.map(Tagged::Floats)
    }

    /// An array of `F32` with no tag.
    pub fn plain(&mut self, shape: &[usize]) -> Result<Tensor> {
        Tensor::new(shape, self.take(element_count(shape)?, f32::from_le_bytes)?)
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

    /// The likelier cause of `error`, if that is a complaint about these weights.
    pub fn explain(&self, error: Error) -> Error {
        let is_ours = error.to_string().contains(&format!("{} has ", self.name.display()));
        self.suspicion.clone().filter(|_| is_ours).unwrap_or(error)
    }

    /// Decodes `count` elements, and steps on to a multiple of 4 bytes.
    fn take<T, const N: usize>(&mut self, count: usize, decode: impl Fn([u8; N]) -> T) -> Result<Vec<T>> {
        let name = self.name.display();
        let length = self.length;
        let wanted = (count * N).next_multiple_of(4);
        let Some(left) = self.left.checked_sub(wanted as u64) else {
            let needed = length - self.left + wanted as u64;
            bail!(
                InvalidModel,
                "{name} has {length} bytes, but {needed} are needed by now: it is truncated, or for another .param"
            );
        };
        self.left = left;
        let fill = |block: &mut [u8]| self.source.read_exact(block).map_err(|cause| file::failure(&self.name, &cause));
        let mut values = file::read_elements(wanted / N, fill, decode)?;
        values.truncate(count);
        Ok(values)
    }
}

fn element_count(shape: &[usize]) -> Result<usize> {
    let bytes = limits::check_tensor(DType::F32, shape)?;
    Ok(usize::try_from(bytes).map_err(|_| error!(OutOfMemory, "a weight of {bytes} bytes does not fit in memory"))? / 4)
}
