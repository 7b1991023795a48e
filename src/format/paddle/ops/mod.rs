//! The lowerings of Paddle operators. Each family's file opens with a table of [`OperatorRow`]s.

mod activation;
mod constant;
mod control;
mod convolution;
mod detection;
mod elementwise;
mod index;
mod lowering;
mod matmul;
mod movement;
mod norm;
mod pooling;
mod recurrent;
mod reduce;
mod resize;
mod slice_pad;

use std::collections::HashMap;
use std::sync::LazyLock;

pub use lowering::Lowering;
use lowering::OperatorRow;

use super::program::{OperatorId, ProgramFormat};
use super::signature::OperatorSignature;
use crate::collections::CollectSmall;
use crate::format::table::OperatorFamily;

const FAMILIES: &[OperatorFamily<OperatorRow>] = &[
    OperatorFamily::new("Constants and types", constant::OPERATORS),
    OperatorFamily::new("Elementwise", elementwise::OPERATORS),
    OperatorFamily::new("Activations", activation::OPERATORS),
    OperatorFamily::new("Shapes and movement", movement::OPERATORS),
    OperatorFamily::new("Slicing and padding", slice_pad::OPERATORS),
    OperatorFamily::new("Indexing", index::OPERATORS),
    OperatorFamily::new("Reductions", reduce::OPERATORS),
    OperatorFamily::new("Normalisation", norm::OPERATORS),
    OperatorFamily::new("Matrix multiplication", matmul::OPERATORS),
    OperatorFamily::new("Convolution", convolution::OPERATORS),
    OperatorFamily::new("Pooling", pooling::OPERATORS),
    OperatorFamily::new("Resampling", resize::OPERATORS),
    OperatorFamily::new("Recurrent", recurrent::OPERATORS),
    OperatorFamily::new("Detection", detection::OPERATORS),
    OperatorFamily::new("Control flow and lists", control::OPERATORS),
];

#[derive(Clone, Copy)]
pub struct PaddleOperator {
    pub signature: OperatorSignature,
    pub lowering: Lowering,
}

#[derive(Default)]
struct OperatorRegistry {
    operators: Vec<PaddleOperator>,
    /// For each [`ProgramFormat`], the index in `operators` of each name.
    by_name: [HashMap<&'static str, usize>; 2],
}

static REGISTRY: LazyLock<OperatorRegistry> = LazyLock::new(|| {
    let mut registry = OperatorRegistry::default();
    for family in FAMILIES {
        for &(all_names, signature, lowering) in family.rows {
            for format in [ProgramFormat::Json, ProgramFormat::Pdmodel] {
                for name in names(all_names, format) {
                    registry.by_name[format as usize].insert(name, registry.operators.len());
                }
            }
            registry.operators.push(PaddleOperator { signature: OperatorSignature(signature), lowering });
        }
    }
    registry
});

pub fn find(format: ProgramFormat, name: &str) -> Option<OperatorId> {
    REGISTRY.by_name[format as usize].get(name).copied().map(OperatorId)
}

pub fn get(id: OperatorId) -> PaddleOperator {
    REGISTRY.operators[id.0]
}

/// Picks the names for one format out of the first field of an [`OperatorRow`].
fn names(all_names: &str, format: ProgramFormat) -> Vec<&str> {
    let (json, pdmodel) = all_names.split_once('/').unwrap_or((all_names, all_names));
    let own = if format == ProgramFormat::Json { json } else { pdmodel };
    own.split('|').filter(|name| !name.is_empty()).collect_small()
}

/// For each lowering, its names in a `.json` and in a `.pdmodel`.
#[cfg(feature = "testing")]
pub fn operator_names() -> impl Iterator<Item = [Vec<&'static str>; 2]> {
    let rows = FAMILIES.iter().flat_map(|family| family.rows);
    rows.map(|(all_names, ..)| [names(all_names, ProgramFormat::Json), names(all_names, ProgramFormat::Pdmodel)])
}

/// Every operator, as a Markdown table.
#[cfg(feature = "testing")]
pub fn operator_table() -> String {
    let mut table = String::from("| Family | In both | In `.json` | In `.pdmodel` |\n|---|---|---|---|\n");
    for family in FAMILIES {
        let names_in = |format| -> std::collections::BTreeSet<_> {
            family.rows.iter().flat_map(|(all_names, ..)| names(all_names, format)).collect_small()
        };
        let json = names_in(ProgramFormat::Json);
        let pdmodel = names_in(ProgramFormat::Pdmodel);
        let cells =
            [&json & &pdmodel, &json - &pdmodel, &pdmodel - &json].map(|names| Vec::from_iter(names).join(", "));
        table += &format!("| {} | {} |\n", family.title(), cells.join(" | "));
    }
    table
}
