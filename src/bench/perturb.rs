//! Makes copies of an ONNX file in memory, each with slightly perturbed weights, so that no two copies share weights
//! or give the same outputs.

use std::ops::Range;
use std::path::Path;

use fastrand::Rng;
use prost::Message;
use prost::bytes::Bytes;

use crate::error::{ensure, error};
use crate::{Error, ErrorKind, Result, f16};

/// Each weight changes by up to this fraction: far more than rounding, and too little to make anything overflow.
const MAX_CHANGE: f32 = 0.15;
/// The factors repeat after this many weights. The number is prime, so that the period lines up with no axis.
const FACTOR_COUNT: usize = 4093;

// ONNX's codes for the two types.
const F32: i32 = 1;
const F16: i32 = 10;

/// The fields of an ONNX file that lead to its weights.
#[derive(Message)]
#[prost(skip_debug)]
struct OnnxFile {
    #[prost(message, optional, tag = "7")]
    graph: Option<OnnxGraph>,
}

#[derive(Message)]
#[prost(skip_debug)]
struct OnnxGraph {
    #[prost(message, repeated, tag = "5")]
    initializer: Vec<OnnxInitializer>,
}

#[derive(Message)]
#[prost(skip_debug)]
struct OnnxInitializer {
    #[prost(int64, repeated, tag = "1")]
    dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    data_type: i32,
    /// A view of the file's bytes.
    #[prost(bytes = "bytes", tag = "9")]
    raw_data: Bytes,
}

pub struct PerturbableModel {
    file: Bytes,
    /// The matrices and filters. Vectors are left unchanged, since some of them hold sizes.
    weights: Vec<InitializerSpan>,
}

struct InitializerSpan {
    data_type: i32,
    /// The weight's bytes within the file.
    range: Range<usize>,
}

impl PerturbableModel {
    pub fn read(path: &Path) -> Result<Self> {
        let file = std::fs::read(path).map_err(|failure| {
            let kind = if failure.kind() == std::io::ErrorKind::NotFound { ErrorKind::NotFound } else { ErrorKind::Io };
            Error::new(kind, failure.to_string())
        });
        let model = file.and_then(|file| Self::new(file.into()));
        model.map_err(|error| error.context(format_args!("cannot make copies of {}", path.display())))
    }

    fn new(file: Bytes) -> Result<Self> {
        let parsed = OnnxFile::decode(file.clone()).map_err(|_| error!(InvalidModel, "it is not an ONNX file"))?;
        let mut weights = Vec::new();
        for tensor in &parsed.graph.unwrap_or_default().initializer {
            if matches!(tensor.data_type, F32 | F16) && tensor.dims.len() > 1 && !tensor.raw_data.is_empty() {
                let start = tensor.raw_data.as_ptr().addr() - file.as_ptr().addr();
                let range = start..start + tensor.raw_data.len();
                weights.push(InitializerSpan { data_type: tensor.data_type, range });
            }
        }
        ensure!(!weights.is_empty(), Unsupported, "it has no float matrix or filter as raw data in the file itself");
        Ok(Self { file, weights })
    }

    /// Returns the file with each weight multiplied by a random factor near 1, which depends on `seed`.
    pub fn perturbed(&self, seed: u64) -> Vec<u8> {
        let mut random = Rng::with_seed(seed);
        let mut factors = [0.0; FACTOR_COUNT];
        factors.fill_with(|| 1.0 + MAX_CHANGE * (2.0 * random.f32() - 1.0));
        let mut file = self.file.to_vec();
        for weight in &self.weights {
            let bytes = &mut file[weight.range.clone()];
            if weight.data_type == F32 {
                scale(bytes, &factors, |element, factor| (f32::from_le_bytes(element) * factor).to_le_bytes());
            } else {
                scale(bytes, &factors, |element, factor| {
                    f16::from_f32(f16::from_le_bytes(element).to_f32() * factor).to_le_bytes()
                });
            }
        }
        file
    }
}

/// Multiplies elements of `N` bytes each by `factors`, which repeat.
fn scale<const N: usize>(bytes: &mut [u8], factors: &[f32], multiply: impl Fn([u8; N], f32) -> [u8; N]) {
    let (elements, _) = bytes.as_chunks_mut();
    for period in elements.chunks_mut(factors.len()) {
        for (element, &factor) in period.iter_mut().zip(factors) {
            *element = multiply(*element, factor);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(tensors: &[(&[i64], i32, Vec<u8>)]) -> Bytes {
        let initializer = tensors.iter().cloned();
        let initializer = initializer.map(|(dims, data_type, data)| OnnxInitializer {
            dims: dims.into(),
            data_type,
            raw_data: data.into(),
        });
        OnnxFile { graph: Some(OnnxGraph { initializer: initializer.collect() }) }.encode_to_vec().into()
    }

    #[test]
    fn a_copy_changes_its_matrices_a_little_and_nothing_else() {
        let floats = 2_f32.to_le_bytes().repeat(4);
        let halves = f16::from_f32(2.0).to_le_bytes().repeat(4);
        let tensors = [
            (&[2, 2][..], F32, floats.clone()),
            (&[2, 2], F16, halves),
            (&[4], F32, floats.clone()),
            (&[2, 1], 7, floats.clone()),
        ];
        let model = PerturbableModel::new(file(&tensors)).unwrap();
        let copy = OnnxFile::decode(&model.perturbed(1)[..]).unwrap().graph.unwrap().initializer;

        let floats_now = copy[0].raw_data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        let halves_now = copy[1].raw_data.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32());
        assert!(floats_now.chain(halves_now).all(|weight| weight != 2.0 && (1.69..2.31).contains(&weight)));
        assert!(copy[2].raw_data == floats && copy[3].raw_data == floats);
        assert!(model.perturbed(1) == model.perturbed(1) && model.perturbed(1) != model.perturbed(2));
    }

    #[test]
    fn a_file_with_nothing_to_change_is_refused() {
        let kind = |file| PerturbableModel::new(file).err().map(|error| error.kind());
        assert_eq!(kind(file(&[(&[2, 2], F32, Vec::new())])), Some(ErrorKind::Unsupported));
        assert_eq!(kind(Bytes::from_static(b"7767517\n3 3\n")), Some(ErrorKind::InvalidModel));
    }
}
