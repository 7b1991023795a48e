//! Inputs (`Input`) and constants (`MemoryData`).

use super::lowering::LayerTable;
use super::lowering::Lowering::One;
use crate::error::{Result, bail, error};
use crate::format::ncnn::layer::{InputSpec, NamedAxis, NcnnLayer};
use crate::graph::ValueId;
use crate::signature::{Axis, TensorInfo};
use crate::tensor::{DType, Tensor};

pub const LAYERS: LayerTable = &[("Input", One(input)), ("MemoryData", One(memory_data))];

/// The parameters that hold the sizes of C, D, H and W, here and in `Reshape`.
pub const SIZE_IDS: [u8; 4] = [2, 11, 1, 0];

fn input(l: &NcnnLayer) -> Result<ValueId> {
    // The stated sizes are only a hint, but must be well formed.
    for id in SIZE_IDS {
        l.params.int(id, 0)?;
    }
    let &InputSpec { dims, channels, is_indices } = l.top_spec;
    let named = |name: &str| Axis::Dynamic(Some(name.to_owned()));
    let axes = dims.map(|dims| {
        let mut axes = vec![named("N")];
        for &name in NamedAxis::all(dims) {
            axes.push(named(["C", "D", "H", "W"][name as usize]));
        }
        if let Some(channels) = channels {
            axes[1] = Axis::Fixed(channels);
        }
        axes
    });
    l.add_input(TensorInfo::new(l.top_name, if is_indices { DType::I32 } else { DType::F32 }, axes))
}

fn memory_data(l: &NcnnLayer) -> Result<ValueId> {
    l.params.ignore(&SIZE_IDS);
    let dims = l.params.stated_dims(0).ok_or_else(|| error!(InvalidModel, "it states no size"))?;
    let mut shape = vec![1];
    for &name in NamedAxis::all(dims as usize) {
        shape.push(l.params.positive(SIZE_IDS[name as usize])?);
    }
    let data = match l.params.int(21, 1)? {
        0 => l.tagged_weights(&shape)?,
        1 => l.raw_weights(&shape)?,
        encoding => bail!(Unsupported, "21={encoding} is not supported"),
    };
    match l.known(data).filter(|_| l.top_spec.is_indices) {
        // The file does not say that these bits are integers.
        Some(bits) => Ok(l.constant(Tensor::from_bytes(DType::I32, shape, bits.as_bytes())?)),
        None => Ok(data),
    }
}
