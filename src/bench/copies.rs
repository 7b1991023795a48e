//! Copies of an ONNX model that each have weights of their own, made in memory.

use std::ops::Range;
use std::path::Path;

use fastrand::Rng;
use prost::Message;
use prost::bytes::Bytes;

use crate::error::{ensure, error};
use crate::{Error, ErrorKind, Result, f16};

/// Each weight changes by up to this share: far more than rounding, and too little to make anything overflow.
const SPREAD: f32 = 0.15;
/// The factors repeat after so many weights. A prime, so that they line up with no axis.
const FACTORS: usize = 4093;

// ONNX's codes for the two types.
const F32: i32 = 1;
const F16: i32 = 10;

/// The fields of an ONNX file that lead to its weights.
#[derive(Message)]
struct File {
    #[prost(message, optional, tag = "7")]
    graph: Option<Graph>,
}

#[derive(Message)]
struct Graph {
    #[prost(message, repeated, tag = "5")]
    initializer: Vec<Initializer>,
}

#[derive(Message)]
struct Initializer {
    #[prost(int64, repeated, tag = "1")]
    dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    data_type: i32,
    /// A view of the file's bytes.
    #[prost(bytes = "bytes", tag = "9")]
    raw_data: Bytes,
}

pub struct Original {
    file: Bytes,
    /// The type and the place of each matrix and filter. Vectors stay as they are, since some hold sizes.
    weights: Vec<(i32, Range<usize>)>,
}

impl Original {
    pub fn read(path: &Path) -> Result<Self> {
        let file = std::fs::read(path).map_err(|failure| {
            let kind = if failure.kind() == std::io::ErrorKind::NotFound { ErrorKind::NotFound } else { ErrorKind::Io };
            Error::new(kind, failure.to_string())
        });
        let original = file.and_then(|file| Self::new(file.into()));
        original.map_err(|error| error.context(format_args!("cannot make copies of {}", path.display())))
    }

    fn new(file: Bytes) -> Result<Self> {
        let parsed = File::decode(file.clone()).map_err(|_| error!(InvalidModel, "it is not an ONNX file"))?;
        let place = |data: &Bytes| {
            let start = data.as_ptr().addr() - file.as_ptr().addr();
            start..start + data.len()
        };
        let weights: Vec<_> = (parsed.graph.iter().flat_map(|graph| &graph.initializer))
            .filter(|tensor| {
                matches!(tensor.data_type, F32 | F16) && tensor.dims.len() > 1 && !tensor.raw_data.is_empty()
            })
            .map(|tensor| (tensor.data_type, place(&tensor.raw_data)))
            .collect();
        ensure!(!weights.is_empty(), Unsupported, "it has no float matrix or filter as raw data in the file itself");
        Ok(Self { file, weights })
    }

    /// The file, with each weight multiplied by a factor near 1 that depends on `seed`.
    pub fn copy(&self, seed: u64) -> Vec<u8> {
        let mut random = Rng::with_seed(seed);
        let factors: Vec<_> = (0..FACTORS).map(|_| 1.0 + SPREAD * (2.0 * random.f32() - 1.0)).collect();
        let mut file = self.file.to_vec();
        for (dtype, place) in &self.weights {
            let bytes = &mut file[place.clone()];
            if *dtype == F32 {
                scale(bytes, &factors, |weight, by| (f32::from_le_bytes(weight) * by).to_le_bytes());
            } else {
                scale(bytes, &factors, |weight, by| {
                    f16::from_f32(f16::from_le_bytes(weight).to_f32() * by).to_le_bytes()
                });
            }
        }
        file
    }
}

fn scale<const N: usize>(bytes: &mut [u8], factors: &[f32], times: impl Fn([u8; N], f32) -> [u8; N]) {
    for weights in bytes.as_chunks_mut().0.chunks_mut(factors.len()) {
        weights.iter_mut().zip(factors).for_each(|(weight, &factor)| *weight = times(*weight, factor));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(tensors: &[(&[i64], i32, Vec<u8>)]) -> Bytes {
        let initializer = tensors.iter().cloned();
        let initializer = initializer.map(|(dims, data_type, data)| Initializer {
            dims: dims.into(),
            data_type,
            raw_data: data.into(),
        });
        File { graph: Some(Graph { initializer: initializer.collect() }) }.encode_to_vec().into()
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
        let original = Original::new(file(&tensors)).unwrap();
        let copy = File::decode(&original.copy(1)[..]).unwrap().graph.unwrap().initializer;

        let floats_now = copy[0].raw_data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
        let halves_now = copy[1].raw_data.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32());
        assert!(floats_now.chain(halves_now).all(|weight| weight != 2.0 && (1.69..2.31).contains(&weight)));
        assert!(copy[2].raw_data == floats && copy[3].raw_data == floats);
        assert!(original.copy(1) == original.copy(1) && original.copy(1) != original.copy(2));
    }

    #[test]
    fn a_file_with_nothing_to_change_is_refused() {
        let kind = |file| Original::new(file).err().map(|error| error.kind());
        assert_eq!(kind(file(&[(&[2, 2], F32, Vec::new())])), Some(ErrorKind::Unsupported));
        assert_eq!(kind(Bytes::from_static(b"7767517\n3 3\n")), Some(ErrorKind::InvalidModel));
    }
}
