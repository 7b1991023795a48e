//! Model importers for ONNX, ncnn, MNN, Paddle and transformers' checkpoints. Each parses its format and lowers it to a
//! [`Graph`].
//!
//! This file finds the model's file and picks the importer. The importers share the graph `builder`, the `lowerings` of
//! common layers, `file` access, the size [`limits`] and the operator `table`. `model` is the whole import: there `adapt`
//! adds the pre- and post-processing that the caller asked for, and `text` and `preprocessor` read the files beside the model.

mod adapt;
mod builder;
#[cfg(feature = "text")]
pub mod checkpoint;
mod file;
#[cfg(any(feature = "pictures", feature = "text"))]
mod folder;
pub mod limits;
mod lowerings;
#[cfg_attr(not(feature = "mnn"), path = "mnn/disabled.rs")]
pub mod mnn;
mod model;
pub mod ncnn;
pub mod onnx;
mod outputs;
#[cfg_attr(not(feature = "paddle"), path = "paddle/disabled.rs")]
pub mod paddle;
#[cfg(feature = "pictures")]
mod preprocessor;
mod protobuf;
mod table;
#[cfg(feature = "text")]
pub mod text;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub use model::TaskSupport;
pub(crate) use model::{ImportedModel, import_model};
use prost::bytes::Bytes;

use self::file::{ModelFile, is_flatbuffer};
use crate::error::{Result, bail, ensure};
use crate::graph::{Evaluator, Graph};
use crate::options::{FileLog, SpecSource, sibling};

struct ModelFormat {
    extensions: &'static [&'static str],
    /// Recognises the format by a file's first bytes, if the extension does not tell.
    matches_header: fn(&[u8]) -> bool,
    read: Importer,
}

/// An importer takes the contents of the model's main file, that file (unless the model is in memory), and the names of
/// the outputs that the caller selected.
type Importer = fn(Bytes, Option<ModelFile>, &[String], Evaluator) -> Result<Graph>;

/// ONNX has no magic number, so it is the default for a file that no other format recognises.
const ONNX: ModelFormat = ModelFormat { extensions: &["onnx"], matches_header: |_| false, read: onnx::read };
const NCNN: ModelFormat = ModelFormat { extensions: &["param"], matches_header: ncnn::is_param, read: ncnn::read };
const PADDLE: ModelFormat =
    ModelFormat { extensions: &["pdmodel", "json"], matches_header: paddle::matches_header, read: paddle::read };
const MNN: ModelFormat = ModelFormat { extensions: &["mnn"], matches_header: is_flatbuffer, read: mnn::read };
const FORMATS: &[ModelFormat] = &[ONNX, NCNN, MNN, PADDLE];

/// Imports a model, and prunes it to `outputs` unless that list is empty. `log` records the files that are read.
fn read(source: SpecSource, outputs: &[String], log: &FileLog, evaluate: Evaluator) -> Result<Graph> {
    let mut graph = match source {
        SpecSource::File(path) => {
            let path = if path.is_dir() { only_model_in(&path)? } else { path };
            refuse_weights(&path).map_err(|error| error.context(path.display()))?;
            log.record(&path);
            let file = ModelFile { path: &path, log };
            import(file::read(&path)?, Some(file), outputs, evaluate).map_err(|error| error.context(path.display()))?
        }
        SpecSource::Chain(_) => bail!(InvalidInput, "a chain has no graph of its own"),
        SpecSource::Bytes(bytes) => import(bytes, None, outputs, evaluate)?,
        SpecSource::Ncnn { param, bin } => ncnn::read_bytes(&param, bin, outputs, evaluate)?,
        SpecSource::Paddle { program, params } => paddle::read_bytes(program, &params, outputs, evaluate)?,
        #[cfg(feature = "testing")]
        SpecSource::Graph(graph) => *graph,
    };
    if !outputs.is_empty() {
        graph.keep_outputs(outputs)?;
    }
    Ok(graph)
}

/// Reads the model at `path`: a file, or a folder that holds exactly one model.
#[cfg(feature = "testing")]
pub fn read_path(path: &Path, evaluate: Evaluator) -> Result<Graph> {
    read(SpecSource::File(path.to_owned()), &[], &FileLog::default(), evaluate)
}

/// Reads a model that is in memory.
#[cfg(feature = "testing")]
pub fn read_bytes(bytes: Bytes, evaluate: Evaluator) -> Result<Graph> {
    read(SpecSource::Bytes(bytes), &[], &FileLog::default(), evaluate)
}

/// Reads an ncnn model that is in memory.
#[cfg(feature = "testing")]
pub fn read_ncnn(param: &[u8], bin: Bytes, evaluate: Evaluator) -> Result<Graph> {
    ncnn::read_bytes(param, bin, &[], evaluate)
}

/// Reads a Paddle model that is in memory.
#[cfg(feature = "testing")]
pub fn read_paddle(program: Bytes, params: &[u8], evaluate: Evaluator) -> Result<Graph> {
    paddle::read_bytes(program, params, &[], evaluate)
}

fn import(bytes: Bytes, file: Option<ModelFile>, outputs: &[String], evaluate: Evaluator) -> Result<Graph> {
    limits::check_file_size(bytes.len() as u64)?;
    file::refuse_non_model(&bytes)?;
    let by_extension = file.and_then(|file| format_by_extension(file.path));
    let format = by_extension.or_else(|| FORMATS.iter().find(|format| (format.matches_header)(&bytes)));
    (format.unwrap_or(&ONNX).read)(bytes, file, outputs, evaluate)
}

/// Refuses a file of weights that was given in place of the model's main file.
fn refuse_weights(path: &Path) -> Result<()> {
    let is_paddle = has_extension(path, "pdiparams");
    ensure!(!is_paddle, InvalidInput, "these are the weights of a Paddle model; give its .pdmodel or .json");
    let is_checkpoint = has_extension(path, "safetensors") && path.exists();
    ensure!(!is_checkpoint, Unsupported, "a checkpoint needs vkserve's cargo feature `text`");
    let is_mnn = path.to_string_lossy().to_ascii_lowercase().ends_with(".mnn.weight");
    ensure!(!is_mnn, InvalidInput, "these are the weights of an MNN model; give its .mnn");
    if has_extension(path, "bin") {
        let param = sibling(path, "param");
        ensure!(!param.exists(), InvalidInput, "these are the weights of an ncnn model; give {}", param.display());
    }
    Ok(())
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

fn format_by_extension(path: &Path) -> Option<&'static ModelFormat> {
    FORMATS.iter().find(|format| format.extensions.iter().any(|extension| has_extension(path, extension)))
}

/// Decides whether a file in a folder is a model. Most `.json` files are settings or vocabularies, so a `.json` counts
/// only if its weights lie beside it and no `.pdmodel` has the same stem.
fn is_model(path: &Path) -> bool {
    if format_by_extension(path).is_none() || path.is_dir() {
        return false;
    }
    let has_sibling = |extension| sibling(path, extension).exists();
    !has_extension(path, "json") || (has_sibling("pdiparams") && !has_sibling("pdmodel"))
}

fn only_model_in(folder: &Path) -> Result<PathBuf> {
    let mut models = Vec::new();
    for entry in folder.read_dir().map_err(|error| file::read_error(folder, &error))? {
        let path = entry.map_err(|error| file::read_error(folder, &error))?.path();
        if is_model(&path) {
            models.push(path);
        }
    }
    if models.len() > 1 {
        let mut names = BTreeSet::new();
        for model in &models {
            names.insert(model.file_name().unwrap_or_default().to_string_lossy().into_owned());
        }
        let names = table::comma_separated(&names);
        bail!(InvalidInput, "{}: the folder holds several models; name one of {names}", folder.display());
    }
    let Some(model) = models.pop() else { bail!(NotFound, "{}: the folder holds no model", folder.display()) };
    Ok(model)
}
