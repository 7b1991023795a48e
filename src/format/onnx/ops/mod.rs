//! The lowerings of ONNX operators. Each family's file opens with a table from operator name to function.

mod attention;
mod codes;
mod constant;
mod control;
mod conv_pool;
mod decoder;
mod elementwise;
mod fourier;
mod fused;
mod grid_sample;
mod index;
mod loops;
mod loss;
mod lowering;
mod matmul;
mod movement;
mod norm;
mod qlinear;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod sequence;

use std::sync::LazyLock;

pub use lowering::Lowering;

use crate::format::table::{OperatorFamily, OperatorIndex};

const STANDARD: &[OperatorFamily<(&str, Lowering)>] = &[
    OperatorFamily::new("Constants and types", constant::OPERATORS),
    OperatorFamily::new("Elementwise", elementwise::OPERATORS),
    OperatorFamily::new("Shapes and movement", movement::OPERATORS),
    OperatorFamily::new("Indexing", index::OPERATORS),
    OperatorFamily::new("Reductions", reduce::OPERATORS),
    OperatorFamily::new("Normalisation", norm::OPERATORS),
    OperatorFamily::new("Matrix multiplication", matmul::OPERATORS),
    OperatorFamily::new("Convolution and pooling", conv_pool::OPERATORS),
    OperatorFamily::new("Resizing", resize::OPERATORS),
    OperatorFamily::new("Grid sampling", grid_sample::OPERATORS),
    OperatorFamily::new("Language models", attention::OPERATORS),
    OperatorFamily::new("Recurrent", recurrent::OPERATORS),
    OperatorFamily::new("Fourier transforms", fourier::OPERATORS),
    OperatorFamily::new("Random numbers", random::OPERATORS),
    OperatorFamily::new("Losses", loss::OPERATORS),
    OperatorFamily::new("Control flow", control::OPERATORS),
    OperatorFamily::new("Loops", loops::OPERATORS),
    OperatorFamily::new("Sequences", sequence::OPERATORS),
    OperatorFamily::new("Quantisation", quantize::OPERATORS),
    OperatorFamily::new("Quantised", qlinear::OPERATORS),
];

const MICROSOFT: &[OperatorFamily<(&str, Lowering)>] = &[
    OperatorFamily::new("Quantisation", quantize::MICROSOFT_OPERATORS),
    OperatorFamily::new("Quantised", qlinear::MICROSOFT_OPERATORS),
    OperatorFamily::new("Recurrent", recurrent::MICROSOFT_OPERATORS),
    OperatorFamily::new("Fused", fused::OPERATORS),
    OperatorFamily::new("Language models", decoder::OPERATORS),
];

pub fn find(domain: &str, name: &str) -> Option<Lowering> {
    static STANDARD_INDEX: LazyLock<OperatorIndex<Lowering>> = LazyLock::new(|| OperatorIndex::new(STANDARD));
    static MICROSOFT_INDEX: LazyLock<OperatorIndex<Lowering>> = LazyLock::new(|| OperatorIndex::new(MICROSOFT));
    match domain {
        "" => STANDARD_INDEX.find(name),
        "com.microsoft" => MICROSOFT_INDEX.find(name),
        _ => None,
    }
}

/// Every operator, as a Markdown table.
#[cfg(feature = "testing")]
pub fn operator_table() -> String {
    let mut table = String::from("| Family | Domain | Operators |\n|---|---|---|\n");
    for (domain, families) in [("ai.onnx", STANDARD), ("com.microsoft", MICROSOFT)] {
        for family in families {
            let mut names: Vec<_> = family.rows.iter().map(|&(name, _)| name).collect();
            names.sort_unstable();
            table += &format!("| {} | `{domain}` | {} |\n", family.title(), names.join(", "));
        }
    }
    table
}
