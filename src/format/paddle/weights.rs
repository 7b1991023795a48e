//! Reads Paddle's `.pdiparams` sequentially, straight into each tensor.
//!
//! The file holds no names. Each weight consists of a version, LoD tables (sequence lengths), a second version, a
//! protobuf message with the type and shape, and the elements. Numbers are little-endian.

use std::io::{BufReader, Read};

use half::f16;
use prost::Message;

use super::proto;
use super::types::{PaddleTensorType, PaddleType};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::file::{self, ModelFile};
use crate::format::limits;
use crate::options::sibling;
use crate::tensor::{self, DType, Dims, Encoding, Tensor};

/// The longest message with a tensor's type and shape. Real ones are far shorter.
const MAX_HEADER_BYTES: u32 = 1024;

pub struct ParamsReader<'a> {
    source: Box<dyn Read + 'a>,
    length: u64,
    left: u64,
}

impl<'a> ParamsReader<'a> {
    pub fn in_memory(bytes: &'a [u8]) -> Self {
        Self { source: Box::new(bytes), length: bytes.len() as u64, left: bytes.len() as u64 }
    }

    /// Opens the weights beside the program's path, or if that is a symlink, beside its target.
    pub fn beside(model: Option<ModelFile>) -> Result<Self> {
        let Some(model) = model else {
            bail!(InvalidInput, "a Paddle program needs its weights: load it by its path, or with ModelSpec::paddle");
        };
        let program = model.path;
        let usual = sibling(program, "pdiparams");
        let mut candidates = vec![usual.clone()];
        if let Ok(target) = program.canonicalize() {
            candidates.push(sibling(&target, "pdiparams"));
        }
        // Paddle 1 gave its files no extensions.
        if program.extension().is_none() {
            candidates.push(program.with_file_name("__params__"));
            candidates.push(program.with_file_name("params"));
        }
        let path = candidates.into_iter().find(|path| path.exists()).unwrap_or(usual);
        let (file, length) = model.open_companion(&path)?;
        Ok(Self { source: Box::new(BufReader::new(file)), length, left: length })
    }

    pub fn stored_bytes(&self) -> usize {
        usize::try_from(self.length).unwrap_or(usize::MAX)
    }

    /// Reads the next weight, and checks it against the type and shape that the program declares.
    pub fn next(&mut self, name: &str, declared: Option<&PaddleTensorType>) -> Result<Tensor> {
        self.tensor(declared).map_err(|error| error.context(format_args!("the .pdiparams, at weight \"{name}\"")))
    }

    pub fn check_all_read(&self) -> Result<()> {
        let Self { left, length, .. } = *self;
        ensure!(
            left == 0,
            InvalidModel,
            "the .pdiparams has {left} of its {length} bytes left over: it is another model's"
        );
        Ok(())
    }

    fn tensor(&mut self, declared: Option<&PaddleTensorType>) -> Result<Tensor> {
        let proto::TensorDesc { element, sizes } = self.header()?;
        let element = PaddleType(element);
        let Some(declared) = declared else { bail!(Unsupported, "it is not a dense tensor") };
        // A program may leave the size of a buffer open.
        let fits = |(&stored, &stated): (&i64, &i64)| stored >= 0 && (stored == stated || stated < 0);
        let same_shape = sizes.len() == declared.sizes.len() && sizes.iter().zip(&declared.sizes).all(fits);
        ensure!(
            same_shape && element.compute_dtype()? == declared.element.compute_dtype()?,
            InvalidModel,
            "it is {element}{} where the program has {}{}: the file is damaged, or is another model's",
            Dims(&sizes),
            declared.element,
            Dims(&declared.sizes)
        );
        let shape: Vec<_> = sizes.iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect_small();
        limits::check_tensor(element.compute_dtype()?, &shape)?;
        match (element, element.compute_dtype()?) {
            (PaddleType::F16, _) => self.elements(shape, f16::from_le_bytes)?.encoded_as(Encoding::F16),
            (PaddleType::BF16, _) => self.elements(shape, f16::from_le_bytes)?.encoded_as(Encoding::BF16),
            (_, DType::F64) => self.elements(shape, f64::from_le_bytes),
            (_, DType::F32 | DType::F16) => self.elements(shape, f32::from_le_bytes),
            (_, DType::I64) => self.elements(shape, i64::from_le_bytes),
            (_, DType::I32) => self.elements(shape, i32::from_le_bytes),
            (_, DType::I8) => self.elements(shape, i8::from_le_bytes),
            (_, DType::U8) => self.elements(shape, u8::from_le_bytes),
            (_, DType::Bool) => self.elements(shape, |[byte]| byte != 0),
        }
    }

    fn header(&mut self) -> Result<proto::TensorDesc> {
        let damaged = || error!(InvalidModel, "no tensor starts here: the file is damaged, or is not a .pdiparams");
        let is_first = self.left == self.length;
        let version = self.array::<4>()?;
        if version != [0; 4] {
            let mut start = version.to_vec();
            if is_first && self.source.by_ref().take(60).read_to_end(&mut start).is_ok() {
                file::refuse_non_model(&start)?;
            }
            return Err(damaged());
        }
        let levels = u64::from_le_bytes(self.array()?);
        ensure!(levels == 0, InvalidModel, "it has {levels} tables of sequence lengths, where a weight has none");
        let version = self.array::<4>()?;
        let length = u32::from_le_bytes(self.array()?);
        if version != [0; 4] || length > MAX_HEADER_BYTES {
            return Err(damaged());
        }
        let mut header = vec![0; length as usize];
        self.fill(&mut header)?;
        proto::TensorDesc::decode(&header[..]).map_err(|_| damaged())
    }

    fn elements<T: tensor::Element, const N: usize>(
        &mut self,
        shape: Vec<usize>,
        convert: impl Fn([u8; N]) -> T,
    ) -> Result<Tensor> {
        let count: usize = shape.iter().product();
        self.expect(count as u64 * N as u64)?;
        Tensor::new(shape, file::read_elements(count, &mut |block| self.fill(block), convert)?)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.expect(bytes.len() as u64)?;
        self.left -= bytes.len() as u64;
        self.source.read_exact(bytes).map_err(|cause| error!(Io, "{cause}"))
    }

    fn expect(&self, bytes: u64) -> Result<()> {
        ensure!(bytes <= self.left, InvalidModel, "the file is truncated: it ends after {} bytes", self.length);
        Ok(())
    }
}
