//! Text for a model that was exported, to ONNX for example, and has its repository's tokenizer beside it.
//!
//! The model keeps its inputs and outputs. If it gives a vector for each token, those are pooled on the host.

use super::modules::{EMBEDDING, Modules};
use super::pooling::{PoolingMode, Spans};
use super::text_model::{RowLayout, TextModel, TextTask};
use super::tokenizer::Tokenizer;
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::format::folder::{ModelFolder, Settings};
use crate::graph::{Evaluator, Graph, TokenPacking};
use crate::optimize::optimize;
use crate::signature::{Axis, TensorInfo};
use crate::tensor::DType;

/// The limit of a model whose files state none.
const USUAL_MAX_LENGTH: usize = 512;

/// The error says why the model takes no text.
pub fn describe_export(folder: ModelFolder, graph: &Graph, evaluate: Evaluator) -> Result<TextModel> {
    let input = |name: &str| graph.inputs().iter().map(|port| &port.info).find(|info| info.name() == name);
    let Some([batch, length]) = input(TokenPacking::IDS).and_then(TensorInfo::shape) else {
        bail!(Unsupported, "it has no input \"{}\" of the shape [N,tokens]", TokenPacking::IDS);
    };
    for port in graph.inputs() {
        let names = [TokenPacking::IDS, TokenPacking::MASK, TokenPacking::TYPES, "position_ids"];
        let is_known = names.contains(&port.info.name()) && matches!(port.info.dtype(), DType::I64 | DType::I32);
        ensure!(is_known, Unsupported, "a tokenizer does not give its input {}", port.info);
    }
    let has_mask = input(TokenPacking::MASK).is_some();
    ensure!(has_mask || length.size().is_none(), Unsupported, "it has a fixed length, and no mask for the padding");
    ensure!(batch.size().is_none_or(|size| size == 1), Unsupported, "it takes exactly {batch} texts at a time");
    ensure!(Tokenizer::is_in(folder), Unsupported, "there is no tokenizer.json beside it");

    let config = folder.settings("config.json")?;
    let modules = Modules::read(folder)?;
    let output = choose_output(graph)?;
    let axes = output.shape().unwrap_or_default();
    let task = match (output.name(), axes) {
        ("logits", [_, labels]) => TextTask::classify(&config, labels.size().unwrap_or(0))?,
        _ => TextTask::Embed { is_normalized: modules.normalizes() },
    };
    let limit = position_limit(&config)?.min(length.size().unwrap_or(usize::MAX));
    let mut model = TextModel::read(folder, &modules, Tokenizer::read(folder)?, task, output.name(), limit)?;
    let can_share = has_mask && batch.size().is_none() && !graph.quantizes_dynamically();
    model.rows = if can_share { RowLayout::Padded } else { RowLayout::Alone };
    if let [_, _, features] = axes {
        let b = Builder::new(evaluate);
        let axes = vec![Axis::Dynamic(None), features.clone()];
        let tokens = b.add_input(TensorInfo::new("tokens", output.dtype(), Some(axes)))?;
        let spans = Spans::add_input(&b, model.tokenizer.max_length)?;
        b.add_output(EMBEDDING, modules.embed(&b, spans, b.cast(tokens, DType::F32)?, PoolingMode::Mean)?);
        model.head = Some(optimize(b.finish(), evaluate)?);
    }
    Ok(model)
}

/// Prefers finished embeddings, and then a classifier's scores. A pooler's output is no embedding.
fn choose_output(graph: &Graph) -> Result<&TensorInfo> {
    let floats = || graph.outputs().iter().map(|port| &port.info).filter(|info| info.dtype().is_float());
    let rank = |info: &TensorInfo| info.shape().map_or(0, <[Axis]>::len);
    let named = |name: &str| floats().find(|info| info.name() == name && rank(info) == 2);
    let first = || floats().next().filter(|info| (2..=3).contains(&rank(info)) && !info.name().ends_with("logits"));
    let output = named(EMBEDDING).or_else(|| named("logits")).or_else(first);
    output.ok_or_else(|| error!(Unsupported, "it gives neither embeddings nor one row of \"logits\" for each text"))
}

fn position_limit(config: &Settings) -> Result<usize> {
    let kind = config.get_or("model_type", String::new())?;
    let starts_after_padding = ["roberta", "xlm-roberta", "camembert", "mpnet"].contains(&&*kind);
    let positions = config.get::<u32>("max_position_embeddings")?.map_or(USUAL_MAX_LENGTH, |count| count as usize);
    Ok(positions.saturating_sub(if starts_after_padding { 2 } else { 0 }))
}
