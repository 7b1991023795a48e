//! The importer for transformers' checkpoints: a folder with `config.json` and safetensors files.
//!
//! A checkpoint holds no graph, so each architecture has a file here that builds one from the shared `blocks`. The
//! graph takes packed texts, and gives an embedding or a classifier's logits for each.

mod bert;
mod blocks;
mod distilbert;
mod modernbert;
mod mpnet;
mod post_norm;
mod qwen3;

use std::cell::RefCell;
use std::path::Path;

use serde_json::{Map, Value};

use self::blocks::{Architecture, Blocks};
use super::builder::Builder;
use super::folder::{ModelFolder, Settings};
use super::text::layers::Layers;
use super::text::modules::{EMBEDDING, Modules};
use super::text::pooling::PoolingMode;
use super::text::safetensors::Weights;
use super::text::{TextModel, TextTask, Tokenizer};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Evaluator, Graph, TokenPacking};
use crate::options::files::folder_of;

const CONFIG: &str = "config.json";
const LOGITS: &str = "logits";
const HOW_TO_EXPORT: &str = "export it with `optimum-cli export onnx --model MODEL FOLDER`, and load that folder";
/// The most tokens of a text, in any model.
const MAX_POSITIONS: usize = 1 << 18;

/// Each `model_type`, with its architecture.
const ARCHITECTURES: &[(&str, Architecture)] = &[
    ("bert", bert::BERT),
    ("camembert", bert::ROBERTA),
    ("distilbert", distilbert::DISTILBERT),
    ("modernbert", modernbert::MODERNBERT),
    ("mpnet", mpnet::MPNET),
    ("qwen3", qwen3::QWEN3),
    ("roberta", bert::ROBERTA),
    ("xlm-roberta", bert::ROBERTA),
];

pub struct Checkpoint {
    pub graph: Graph,
    pub packing: TokenPacking,
    /// The error says why the model takes only token ids.
    pub text: Result<TextModel>,
}

/// Returns the checkpoint's folder, if `path` is that folder, its `config.json`, or one of its files of weights.
pub fn folder_at(path: &Path) -> Option<&Path> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if path.is_dir() {
        // Pickled weights count here, so that the error can name them.
        let is_weights = |name: &str| name.contains(".safetensors") || name.starts_with("pytorch_model");
        let has_weights = path.read_dir().ok()?.flatten().any(|entry| is_weights(&entry.file_name().to_string_lossy()));
        return (has_weights && path.join(CONFIG).is_file()).then_some(path);
    }
    let is_part = name == CONFIG || name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
    let is_paddle = path.with_extension("pdiparams").exists();
    (is_part && path.exists() && !is_paddle).then(|| folder_of(path))
}

pub(super) fn read(folder: ModelFolder, evaluate: Evaluator) -> Result<Checkpoint> {
    ensure!(folder.has(CONFIG), NotFound, "there is no {CONFIG}, which says what network the weights belong to");
    let config = folder.settings(CONFIG)?;
    let architecture = find_architecture(&config)?;
    let modules = Modules::read(folder)?;
    let class = config.get_or("architectures", Vec::<String>::new())?.into_iter().next().unwrap_or_default();
    let head = class.split_once("For").map(|(_, head)| head).filter(|_| !modules.has_pooling());
    let is_classifier = head == Some("SequenceClassification");
    let is_embedder = matches!(head, None | Some("MaskedLM" | "CausalLM" | "PreTraining"));
    ensure!(is_classifier || is_embedder, Unsupported, "the head of {class} is not supported; {HOW_TO_EXPORT}");

    // Parsing a large vocabulary takes much memory for a moment, so it comes before the weights.
    let tokenizer = Tokenizer::is_in(folder).then(|| Tokenizer::read(folder)).transpose()?;
    let weights = Weights::open(folder, "")?;
    let b = Builder::new(evaluate);
    let max_length = config.require::<usize>("max_position_embeddings")?.clamp(1, MAX_POSITIONS);
    let packing = TokenPacking { max_length, takes_prompt_length: !modules.pools_prompt, ..TokenPacking::default() };
    let packing = RefCell::new(packing);
    let blocks = Blocks::new(Layers { b: &b, weights: &weights, prefix: architecture.prefix }, &config, &packing)?;
    let tokens = (architecture.encode)(&blocks)?;
    let (output, task) = if is_classifier {
        let logits = (architecture.classify)(&blocks, tokens)?;
        b.add_output(LOGITS, logits);
        (LOGITS, TextTask::classify(&config, b.known_size(logits, 1).unwrap_or(0))?)
    } else {
        let is_causal = head == Some("CausalLM") && config.get_or("is_causal", true)?;
        let usual = if is_causal { PoolingMode::LastToken } else { PoolingMode::Mean };
        b.add_output(EMBEDDING, modules.embed(&b, blocks.spans, tokens, usual)?);
        (EMBEDDING, TextTask::Embed { is_normalized: modules.normalizes() })
    };
    let packing = packing.into_inner();
    let text = match tokenizer {
        Some(tokenizer) => Ok(TextModel::read(folder, &modules, tokenizer, task, output, packing.max_length)?),
        None => Err(error!(Unsupported, "its folder has no tokenizer.json")),
    };
    let mut graph = b.finish();
    graph.stored_bytes = Some(weights.read_bytes());
    Ok(Checkpoint { graph, packing, text })
}

/// Reads the graph of the checkpoint in the folder `path`.
#[cfg(feature = "testing")]
pub fn read_path(path: &Path, evaluate: Evaluator) -> Result<Graph> {
    Ok(read(ModelFolder { path, log: &Default::default() }, evaluate)?.graph)
}

/// Fails if the `config.json` in `path` shows that [`read`] would, so that the weights need not be downloaded.
#[cfg(feature = "hub")]
pub fn check_architecture(path: &Path) -> Result<()> {
    find_architecture(&ModelFolder { path, log: &Default::default() }.settings(CONFIG)?).map(drop)
}

/// Also refuses the settings that change any architecture's numbers.
fn find_architecture(config: &Settings) -> Result<&'static Architecture> {
    let kind: String = config.require("model_type")?;
    let Some((_, architecture)) = ARCHITECTURES.iter().find(|(known, _)| *known == kind) else {
        let known = ARCHITECTURES.iter().map(|&(known, _)| known).collect_small::<Vec<_>>().join(", ");
        bail!(
            Unsupported,
            "the architecture {kind:?} is not among those read from checkpoints ({known}); {HOW_TO_EXPORT}"
        );
    };
    let refuse = || {
        for key in ["auto_map/AutoModel", "auto_map/AutoModelForSequenceClassification", "quantization_config"] {
            config.allow_only(key, Value::Null)?;
        }
        config.allow_only("position_embedding_type", "absolute").or_else(|error| {
            // ModernBERT's files have this setting, with several values, and nothing reads it.
            if kind == "modernbert" { Ok(()) } else { Err(error) }
        })?;
        config.allow_only("is_decoder", false)?;
        config.allow_only("add_cross_attention", false)?;
        config.allow_only("pruned_heads", Map::new())
    };
    refuse().map_err(|error: crate::Error| crate::Error::new(error.kind(), format!("{error}; {HOW_TO_EXPORT}")))?;
    Ok(architecture)
}
