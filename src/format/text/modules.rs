//! sentence-transformers' modules after the transformer: pooling, dense layers and normalisation.

use serde::Deserialize;
use serde_json::Value;

use super::layers::Layers;
use super::pooling::{PoolingMode, Spans};
use super::safetensors::Weights;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};
use crate::format::adapt::l2_normalize;
use crate::format::builder::Builder;
use crate::format::folder::{ModelFolder, Settings, check_inside};
use crate::graph::{Unary, ValueId};

pub const EMBEDDING: &str = "sentence_embedding";
const LIST: &str = "modules.json";
const MAX_MODULES: usize = 16;

/// The settings that turned each mode on before there was `pooling_mode`, in the order of their results.
const MODE_SWITCHES: [(&str, PoolingMode); 6] = [
    ("pooling_mode_cls_token", PoolingMode::Cls),
    ("pooling_mode_max_tokens", PoolingMode::Max),
    ("pooling_mode_mean_tokens", PoolingMode::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", PoolingMode::MeanSqrtLenTokens),
    ("pooling_mode_weightedmean_tokens", PoolingMode::WeightedMean),
    ("pooling_mode_lasttoken", PoolingMode::LastToken),
];

#[derive(Deserialize)]
struct Module {
    /// A Python class, such as `sentence_transformers.models.Pooling`.
    #[serde(rename = "type")]
    class: String,
    path: String,
}

pub struct Modules<'a> {
    folder: ModelFolder<'a>,
    /// Empty if the repository lists no pooling.
    modes: Vec<PoolingMode>,
    pub pools_prompt: bool,
    after_pooling: Vec<Module>,
}

impl Module {
    fn kind(&self) -> &str {
        let is_built_in = self.class.starts_with("sentence_transformers.");
        self.class.rsplit('.').next().filter(|_| is_built_in).unwrap_or(&self.class)
    }

    fn settings(&self, folder: ModelFolder) -> Result<Settings> {
        let settings = folder.settings(&format!("{}/config.json", self.path))?;
        settings.allow_only("module_input_name", EMBEDDING)?;
        settings.allow_only("module_output_name", EMBEDDING)?;
        Ok(settings)
    }
}

impl<'a> Modules<'a> {
    pub fn read(folder: ModelFolder<'a>) -> Result<Self> {
        let mut modules = Self { folder, modes: Vec::new(), pools_prompt: true, after_pooling: Vec::new() };
        let list: Vec<Module> = if folder.has(LIST) { folder.read_json(LIST)? } else { Vec::new() };
        ensure!(list.len() <= MAX_MODULES, Unsupported, "{LIST} has more than {MAX_MODULES} modules");
        for (index, module) in list.into_iter().enumerate() {
            check_inside(&module.path)?;
            match (index, module.kind()) {
                (0, "Transformer") if ["", "."].contains(&&*module.path) => {}
                (1, "Pooling") => modules.read_pooling(&module)?,
                (2.., "Dense" | "LayerNorm" | "Normalize" | "Dropout") => modules.after_pooling.push(module),
                _ => bail!(Unsupported, "{LIST}: the module {:?} in {:?} is not supported", module.class, module.path),
            }
        }
        Ok(modules)
    }

    pub fn has_pooling(&self) -> bool {
        !self.modes.is_empty()
    }

    pub fn normalizes(&self) -> bool {
        self.after_pooling.last().is_some_and(|module| module.kind() == "Normalize")
    }

    /// Turns `x`, `[tokens,features]`, into the texts' embeddings. `usual` applies if the repository lists no pooling.
    pub fn embed<'b>(&self, b: &'b Builder<'b>, spans: Spans, x: ValueId, usual: PoolingMode) -> Result<ValueId> {
        let modes = if self.has_pooling() { &self.modes[..] } else { &[usual] };
        let pooled = modes.iter().map(|&mode| spans.pool(x, mode)).collect_small::<Result<Vec<_>>>()?;
        let mut x = b.concat(1, &pooled)?;
        for module in &self.after_pooling {
            let settings = module.settings(self.folder)?;
            x = match module.kind() {
                "Normalize" => l2_normalize(b, x)?,
                "Dropout" => x,
                kind => {
                    let weights = Weights::open(self.folder, &format!("{}/", module.path))?;
                    let layers = Layers { b, weights: &weights, prefix: "" };
                    let y =
                        if kind == "Dense" { dense(layers, &settings, x) } else { layers.layer_norm(x, "norm", 1e-5) };
                    y.map_err(|error| error.context(&module.path))?
                }
            };
        }
        Ok(x)
    }

    fn read_pooling(&mut self, module: &Module) -> Result<()> {
        // Without its file, a repository that pools by [CLS] would silently get the mean.
        self.folder.open(&format!("{}/config.json", module.path))?;
        let settings = module.settings(self.folder)?;
        self.pools_prompt = settings.get_or("include_prompt", true)?;
        match settings.value("pooling_mode") {
            Some(Value::Array(modes)) if modes.len() > MODE_SWITCHES.len() => {
                return Err(settings.unsupported("pooling_mode"));
            }
            Some(Value::Array(_)) => self.modes = settings.require("pooling_mode")?,
            Some(_) => self.modes.push(settings.require("pooling_mode")?),
            None => {
                for (key, mode) in MODE_SWITCHES {
                    self.modes.extend(settings.get_or(key, false)?.then_some(mode));
                }
            }
        }
        if self.modes.is_empty() {
            self.modes.push(PoolingMode::Mean);
        }
        Ok(())
    }
}

fn dense<'a>(layers: Layers<'a>, settings: &Settings, x: ValueId) -> Result<ValueId> {
    let b = layers.b;
    let y = layers.linear(x, "linear")?;
    let class = settings.get_or("activation_function", String::from("torch.nn.Tanh"))?;
    let y = match class.strip_prefix("torch.").and_then(|path| path.rsplit('.').next()) {
        Some("Identity") => y,
        Some("Tanh") => b.unary(Unary::Tanh, y)?,
        Some("ReLU") => b.unary(Unary::Relu, y)?,
        Some("GELU") => b.unary(Unary::Gelu, y)?,
        Some("SiLU") => b.unary(Unary::Silu, y)?,
        Some("Sigmoid") => b.unary(Unary::Sigmoid, y)?,
        _ => return Err(settings.unsupported("activation_function")),
    };
    if !settings.get_or("use_residual", false)? {
        return Ok(y);
    }
    let keeps_size = b.known_size(x, 1) == b.known_size(y, 1);
    b.add(y, if keeps_size { x } else { layers.linear(x, "residual")? })
}
