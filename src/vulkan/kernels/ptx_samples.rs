//! For tests: PTX kernels that together have every tile, formula and option, for an assembler to check without a GPU.

use super::{wgmma_attention, wgmma_matmul};
use crate::graph::Unary;
use crate::vulkan::api::PipelineDesc;
use crate::vulkan::ptx::{Element, Formula, MaskStorage, MatmulDesc, Operands, PtxDesc};

/// Each sample comes with its description.
pub fn ptx_samples(activations: &[Unary]) -> Vec<(String, PipelineDesc)> {
    let mut samples = Vec::new();
    let kinds = [
        (Element::F16, Operands::Floats),
        (Element::F32, Operands::Floats),
        (Element::F16, Operands::Codes),
        (Element::F32, Operands::CodesWithZeroPoints),
    ];
    for (element, operands) in kinds {
        let mut formulas = activations.iter().filter_map(|&activation| Formula::of(Some(activation), element)).cycle();
        let skipped = if operands == Operands::Floats { 3 } else { 0 };
        for &tile in wgmma_matmul::tiles(element, operands) {
            for (whole_vectors, skipped_channels) in [(true, [0; 2]), (false, [skipped, 0])] {
                let activation = formulas.next().unwrap_or(Formula::Common);
                let saturates = element == Element::F16;
                let desc =
                    MatmulDesc { tile, activation, skipped_channels, whole_vectors, saturates, element, operands };
                samples.push((format!("{desc:?}"), desc.pipeline()));
            }
        }
    }
    let masks = [MaskStorage::Absent, MaskStorage::F32, MaskStorage::F16, MaskStorage::BF16];
    let dense = [(32, &masks[2..]), (64, &masks[..2]), (96, &masks[..1]), (128, &masks[1..2])];
    for (has_ranges, kinds) in [(false, &dense[..]), (true, &dense[1..2])] {
        for &(head_dim, masks) in kinds {
            let descs = masks.iter().flat_map(|&mask| wgmma_attention::variants(head_dim, mask, has_ranges, true));
            samples.extend(descs.map(|desc| (format!("{desc:?}"), desc.pipeline())));
        }
    }
    samples
}
