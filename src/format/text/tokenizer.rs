//! A model's tokenizer, with the length and the side at which its own library cuts a text.

use std::collections::HashSet;

use serde_json::{Map, Value, json};
use tokenizers::{EncodeOptions, Inputs, TruncationDirection, TruncationParams};

use crate::error::{Result, ensure, error};
use crate::format::folder::{ModelFolder, Settings};

/// sentence-transformers' settings for the tokenizer and the network.
pub(super) const MODULE_SETTINGS: &str = "sentence_bert_config.json";
const FAST: &str = "tokenizer.json";
const WORD_PIECES: &str = "vocab.txt";
const MAX_FILE_BYTES: u64 = 128 << 20;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    special_ids: HashSet<u32>,
    /// The most tokens of a text, with the special ones.
    pub max_length: usize,
    cuts_start: bool,
    /// If this is false, the second text of a pair has the type of the first.
    has_types: bool,
}

/// The tokens of one text, or of one pair.
pub struct Tokens {
    pub ids: Vec<u32>,
    /// Empty if every token has the type 0.
    pub types: Vec<u8>,
}

impl Tokenizer {
    pub fn is_in(folder: ModelFolder) -> bool {
        folder.has(FAST) || folder.has(WORD_PIECES)
    }

    pub fn read(folder: ModelFolder) -> Result<Self> {
        let module = folder.settings(MODULE_SETTINGS)?;
        let config = folder.settings("tokenizer_config.json")?;
        let mut definition = match folder.has(FAST) {
            true => serde_json::from_str(&folder.read_text(FAST, MAX_FILE_BYTES)?)
                .map_err(|error| error!(InvalidModel, "{FAST}: {error}"))?,
            false => word_piece_definition(&folder.read_text(WORD_PIECES, MAX_FILE_BYTES)?, &config)?,
        };
        set_normalizer(&mut definition, &config, module.get_or("do_lower_case", false)?)?;
        let text = Value::Object(definition).to_string();
        let inner = tokenizers::from_str(&text).map_err(|error| error!(InvalidModel, "its tokenizer: {error}"))?;
        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        let special_ids = added.filter(|(_, token)| token.special).map(|(id, _)| id).collect();

        // A tokenizer without a limit has 1e30 here.
        let own_limit = config.get::<f64>("model_max_length")?.map(|limit| limit as usize);
        let max_length = module.get("max_seq_length")?.or(own_limit).unwrap_or(usize::MAX);
        let input_names = config.get::<Vec<String>>("model_input_names")?;
        Ok(Self {
            inner,
            special_ids,
            max_length,
            cuts_start: config.get::<String>("truncation_side")?.is_some_and(|side| side == "left"),
            has_types: input_names.is_none_or(|names| names.iter().any(|name| name == "token_type_ids")),
        })
    }

    /// Tokenises a text, or a pair of them. With `truncate`, the longer of the two is cut until both fit.
    pub fn encode(&self, first: String, second: Option<&str>, add_special: bool, truncate: bool) -> Result<Tokens> {
        let side = if self.cuts_start { TruncationDirection::Left } else { TruncationDirection::Right };
        let options = EncodeOptions::default().with_add_special_tokens(add_special).without_padding();
        let options = match truncate {
            true => options.with_truncation(TruncationParams::new(self.max_length).with_direction(side)),
            false => options.without_truncation(),
        };
        let inputs: Inputs = match second {
            Some(second) => (first, second.to_owned()).into(),
            None => first.into(),
        };
        let encodings = self.inner.encode(inputs, &options).wait();
        let encoding = encodings.map_err(|error| error!(InvalidInput, "it cannot be tokenised: {error}"))?.pop();
        let encoding = encoding.ok_or_else(|| error!(Internal, "the tokenizer gave nothing"))?;
        let types = encoding.type_ids().filter(|_| self.has_types).unwrap_or_default();
        Ok(Tokens { ids: encoding.ids().to_vec(), types: types.to_vec() })
    }

    /// Cuts ids that a caller has made. As in a text, a special token stays at the end that is cut.
    pub fn truncate(&self, ids: &[u32]) -> Vec<u32> {
        let Some(excess @ 1..) = ids.len().checked_sub(self.max_length) else { return ids.to_vec() };
        let start = match self.cuts_start {
            true => usize::from(self.is_special(ids[0])),
            false => self.max_length - usize::from(self.is_special(ids[ids.len() - 1])),
        };
        [&ids[..start], &ids[start + excess..]].concat()
    }

    pub fn token(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.special_ids.contains(&id)
    }
}

/// transformers lets `tokenizer_config.json` override BERT's normaliser, and sentence-transformers may add lower case.
fn set_normalizer(definition: &mut Map<String, Value>, config: &Settings, adds_lower_case: bool) -> Result<()> {
    let normalizer = definition.entry("normalizer").or_insert(Value::Null);
    let is_generic = config.get::<String>("tokenizer_class")?.is_some_and(|class| class.starts_with("PreTrained"));
    if normalizer.get("type").is_some_and(|kind| kind == "BertNormalizer") && !is_generic {
        let keys = [
            ("do_lower_case", "lowercase"),
            ("strip_accents", "strip_accents"),
            ("tokenize_chinese_chars", "handle_chinese_chars"),
        ];
        for (setting, field) in keys {
            if let Some(value) = config.get::<bool>(setting)? {
                normalizer[field] = value.into();
            }
        }
    }
    if adds_lower_case {
        let mut steps = vec![json!({"type": "Lowercase"})];
        steps.extend(Some(normalizer.take()).filter(|own| !own.is_null()));
        *normalizer = json!({"type": "Sequence", "normalizers": steps});
    }
    Ok(())
}

/// The `tokenizer.json` that BERT's `vocab.txt` stands for.
fn word_piece_definition(vocabulary: &str, config: &Settings) -> Result<Map<String, Value>> {
    let class = config.get_or("tokenizer_class", String::from("BertTokenizer"))?;
    let is_bert = ["BertTokenizer", "DistilBertTokenizer"].contains(&class.trim_end_matches("Fast"));
    ensure!(is_bert, Unsupported, "a {class} needs its {FAST}, which transformers' save_pretrained writes");
    config.allow_only("do_basic_tokenize", true)?;
    let ids: Map<String, Value> = vocabulary.lines().zip(0..).map(|(token, id)| (token.into(), id.into())).collect();
    let mut added = Vec::new();
    for token in ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"] {
        let id = ids.get(token).ok_or_else(|| error!(InvalidModel, "{WORD_PIECES} has no {token}"))?;
        added.push(json!({
            "id": id, "content": token, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }));
    }
    let normalizer = json!({
        "type": "BertNormalizer",
        "clean_text": true, "handle_chinese_chars": true, "strip_accents": null, "lowercase": true,
    });
    let template = json!({"type": "BertProcessing", "cls": ["[CLS]", ids["[CLS]"]], "sep": ["[SEP]", ids["[SEP]"]]});
    let model = json!({
        "type": "WordPiece",
        "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100, "vocab": ids,
    });
    let parts = [
        ("version", json!("1.0")),
        ("added_tokens", added.into()),
        ("normalizer", normalizer),
        ("pre_tokenizer", json!({"type": "BertPreTokenizer"})),
        ("post_processor", template),
        ("model", model),
    ];
    Ok(parts.into_iter().map(|(key, value)| (key.into(), value)).collect())
}
