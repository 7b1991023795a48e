//! All that a task needs to know to run texts through one model.

use std::path::Path;

use serde_json::{Map, Value};

use super::modules::Modules;
use super::tokenizer::{MODULE_SETTINGS, Tokenizer};
use crate::collections::{CollectSmall, SortedMap};
use crate::error::{Result, ensure};
use crate::format::folder::{ModelFolder, Settings};
use crate::graph::Graph;

pub struct TextModel {
    pub tokenizer: Tokenizer,
    /// The model's option `truncate`.
    pub truncates: bool,
    pub task: TextTask,
    /// The texts that can be put in front of an input, by name.
    pub prompts: SortedMap<String, String>,
    pub default_prompt: String,
    pub pools_prompt: bool,
    pub rows: RowLayout,
    /// The model's output that has the result, or that `head` makes it from.
    pub output: String,
    /// Runs on the host. Its inputs are the flattened `output`, and the `spans` of the texts in that.
    pub head: Option<Graph>,
    /// `OWNER/REPO`, if the model lies in the hub's cache.
    pub hub_id: Option<String>,
}

pub enum TextTask {
    Embed {
        /// The embeddings have the length 1.
        is_normalized: bool,
    },
    /// A classifier with a single label also reranks.
    Classify { labels: Vec<String>, is_multi_label: bool },
}

/// How texts may share the tensors of one request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowLayout {
    /// The engine drops the padding.
    Packed,
    /// The model computes the padding, and ignores it.
    Padded,
    /// Each text is a request, because padding or another text would change its result, or would not fit.
    Alone,
}

impl TextModel {
    /// Describes a packed model with no head. `model_limit` is the most tokens that the network can take.
    pub(in crate::format) fn read(
        folder: ModelFolder,
        modules: &Modules,
        mut tokenizer: Tokenizer,
        task: TextTask,
        output: &str,
        model_limit: usize,
    ) -> Result<Self> {
        tokenizer.max_length = tokenizer.max_length.min(model_limit);
        ensure!(tokenizer.max_length > 4, InvalidModel, "the model takes only {} tokens", tokenizer.max_length);
        let module = folder.settings(MODULE_SETTINGS)?;
        for key in ["query_length", "document_length", "query_expansion", "modality_config/message"] {
            module.allow_only(key, Value::Null)?;
        }
        for key in ["processing_kwargs", "config_args", "tokenizer_args"] {
            module.allow_only(key, Map::new())?;
        }
        let settings = folder.settings("config_sentence_transformers.json")?;
        let prompts: Map<String, Value> = settings.get_or("prompts", Map::new())?;
        let prompt = |(name, text): (String, Value)| (name, text.as_str().unwrap_or_default().to_owned());
        let prompts: SortedMap<_, _> = prompts.into_iter().map(prompt).collect_small();
        let default_name = settings.get::<String>("default_prompt_name")?;
        Ok(Self {
            tokenizer,
            truncates: true,
            task,
            default_prompt: default_name.and_then(|name| prompts.get(&name).cloned()).unwrap_or_default(),
            prompts,
            pools_prompt: modules.pools_prompt,
            rows: RowLayout::Packed,
            output: output.into(),
            head: None,
            hub_id: hub_id(folder.path),
        })
    }
}

impl TextTask {
    /// The task of a classifier with `count` outputs. `config` is its `config.json`.
    pub(in crate::format) fn classify(config: &Settings, count: usize) -> Result<Self> {
        const MAX_LABELS: usize = 1 << 20;
        ensure!((1..=MAX_LABELS).contains(&count), Unsupported, "the classifier has {count} labels");
        let label = |index| config.get_or(&format!("id2label/{index}"), format!("LABEL_{index}"));
        let problem = config.get::<String>("problem_type")?;
        Ok(Self::Classify {
            labels: (0..count).map(label).collect_small::<Result<_>>()?,
            is_multi_label: problem.is_some_and(|problem| problem == "multi_label_classification"),
        })
    }
}

/// The hub's cache keeps a repository in `models--OWNER--REPO/snapshots/COMMIT`.
fn hub_id(folder: &Path) -> Option<String> {
    let snapshots = folder.ancestors().find(|ancestor| ancestor.ends_with("snapshots"))?;
    let name = snapshots.parent()?.file_name()?.to_str()?.strip_prefix("models--")?;
    Some(name.replacen("--", "/", 1))
}
