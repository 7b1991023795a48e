//! Describes how a constant is laid out on the device. `crate::weights` does the packing.

use super::mma_layout::MmaLayout;
use super::quantized_rows::QuantizedRows;
use super::view::Storage;
use crate::graph::ValueId;
use crate::tensor::{DType, Layout};

/// One constant of the graph, in the layout that a kernel reads. Equal descriptions share device memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Weight {
    pub source: ValueId,
    /// The constant's type in the graph.
    pub dtype: DType,
    pub storage: Storage,
    /// The number of elements, including padding. The padding holds zeros.
    pub len: usize,
    /// The strided copies that make the weight. Empty if the constant keeps its layout, as all but `F32` ones do.
    pub pieces: Vec<Piece>,
    /// If set, the copied elements are then rearranged into tensor-core fragment order.
    pub mma_layout: Option<MmaLayout>,
    /// Set if the constant stays quantised. The weight's elements are then the words of these rows.
    pub quantized: Option<QuantizedRows>,
}

/// A strided copy between two layouts of the same shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    pub from: Layout,
    pub to: Layout,
}

impl Weight {
    /// Describes a weight made from an `F32` constant.
    pub fn new(source: ValueId, storage: Storage, len: usize, pieces: Vec<Piece>) -> Self {
        Self { source, dtype: DType::F32, storage, len, pieces, mma_layout: None, quantized: None }
    }

    pub fn quantized(source: ValueId, rows: QuantizedRows) -> Self {
        Self { quantized: Some(rows), ..Self::new(source, Storage::I32, rows.words(), Vec::new()) }
    }

    pub fn bytes(&self) -> usize {
        self.mma_layout.map_or(self.len, |layout| layout.elements()) * self.storage.size()
    }
}
