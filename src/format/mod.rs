//! Importers: each turns one kind of model file into a [`Graph`].
//!
//! This file finds the model and picks its importer. What importers share lies beside it: reading files (`file`), the
//! stated [`limits`], the framing of `protobuf`, the `table` of an importer's operators, a `builder` of graphs, and the
//! `layers` that several formats have. `adapt` then adds what the caller wants around the model.

mod adapt;
mod builder;
mod file;
mod layers;
pub mod limits;
#[cfg_attr(not(feature = "mnn"), path = "mnn/absent.rs")]
pub mod mnn;
pub mod ncnn;
pub mod onnx;
#[cfg_attr(not(feature = "paddle"), path = "paddle/absent.rs")]
pub mod paddle;
mod protobuf;
mod table;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

pub(crate) use adapt::adapt;
use prost::bytes::Bytes;

use self::file::ModelFile;
use crate::error::{Result, bail, ensure};
use crate::graph::{Evaluator, Graph};
use crate::options::{FileLog, SpecSource, sibling};

struct Format {
    /// Mark this format's file.
    extensions: &'static [&'static str],
    /// Whether a file with no such mark begins as this format's do.
    claims: fn(&[u8]) -> bool,
    read: Importer,
}

/// Takes a file's contents, the file if there is one, to find those that belong to it, and the names of the values
/// that must be among the outputs.
type Importer = fn(Bytes, Option<ModelFile>, &[String], Evaluator) -> Result<Graph>;

/// ONNX has no magic number, so it is tried for whatever no other format claims.
const ONNX: Format = Format { extensions: &["onnx"], claims: |_| false, read: onnx::read };
const NCNN: Format = Format { extensions: &["param"], claims: ncnn::is_param, read: ncnn::read };
const PADDLE: Format = Format { extensions: &["pdmodel", "json"], claims: paddle::claims, read: paddle::read };
const MNN: Format = Format { extensions: &["mnn"], claims: is_flatbuffer, read: mnn::read };
const FORMATS: &[Format] = &[ONNX, NCNN, MNN, PADDLE];

/// Reads a model, and cuts it down to `outputs` if there are any. `log` receives the files that are read.
pub(crate) fn read(source: SpecSource, outputs: &[String], log: &FileLog, evaluate: Evaluator) -> Result<Graph> {
    let mut graph = match source {
        SpecSource::File(path) => {
            let path = if path.is_dir() { only_model_in(&path)? } else { path };
            refuse_weights(&path).map_err(|error| error.context(path.display()))?;
            log.record(&path);
            let file = ModelFile { path: &path, log };
            import(file::read(&path)?, Some(file), outputs, evaluate).map_err(|error| error.context(path.display()))?
        }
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
    let format =
        file.and_then(|file| format_of(file.path)).or_else(|| FORMATS.iter().find(|format| (format.claims)(&bytes)));
    (format.unwrap_or(&ONNX).read)(bytes, file, outputs, evaluate)
}

/// Refuses the weights of a model, given in place of its graph.
fn refuse_weights(path: &Path) -> Result<()> {
    let is_paddle = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("pdiparams"));
    ensure!(!is_paddle, InvalidInput, "these are the weights of a Paddle model; give its .pdmodel or .json");
    let is_mnn = path.to_string_lossy().to_ascii_lowercase().ends_with(".mnn.weight");
    ensure!(!is_mnn, InvalidInput, "these are the weights of an MNN model; give its .mnn");
    ncnn::refuse_weights(path)
}

/// MNN has no magic number, but starts with the short distance to its first table.
fn is_flatbuffer(bytes: &[u8]) -> bool {
    matches!(bytes, [root @ (8..), 0, 0, 0, ..] if root % 4 == 0)
}

/// Checks that each of `outputs` is one of a model's `values`, and is named once. The first values are shown as hints.
fn check_outputs<'a>(outputs: &[String], values: impl Iterator<Item = &'a str> + Clone) -> Result<()> {
    let known: HashSet<_> = values.clone().collect();
    let mut named: HashSet<_> = HashSet::new();
    for name in outputs {
        ensure!(named.insert(name), InvalidInput, "the output \"{name}\" is named twice");
        if !known.contains(name.as_str()) {
            let lower = name.to_lowercase();
            let alike = values.clone().filter(|value| value.to_lowercase().contains(&lower));
            let mut shown = HashSet::new();
            let hints: Vec<_> = alike.chain(values).filter(|&value| shown.insert(value)).take(8).collect();
            bail!(
                InvalidInput,
                "the model has no value \"{name}\" to make an output of; among its values are {hints:?}"
            );
        }
    }
    Ok(())
}

fn format_of(path: &Path) -> Option<&'static Format> {
    let extension = path.extension()?;
    FORMATS.iter().find(|format| format.extensions.iter().any(|own| extension.eq_ignore_ascii_case(own)))
}

/// Whether a file in a folder is a model. Most `.json` files are settings or vocabularies, so one counts only with its
/// weights beside it, and not if a `.pdmodel` has the same program.
fn is_model(path: &Path) -> bool {
    let has = |extension| sibling(path, extension).exists();
    let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    format_of(path).is_some() && !path.is_dir() && (!is_json || has("pdiparams") && !has("pdmodel"))
}

fn only_model_in(folder: &Path) -> Result<PathBuf> {
    let mut models = Vec::new();
    for entry in folder.read_dir().map_err(|error| file::failure(folder, &error))? {
        let path = entry.map_err(|error| file::failure(folder, &error))?.path();
        if is_model(&path) {
            models.push(path);
        }
    }
    models.sort();
    match models.as_slice() {
        [model] => Ok(model.clone()),
        [] => bail!(NotFound, "{}: the folder holds no model", folder.display()),
        several => {
            let names: Vec<_> = several.iter().filter_map(|path| Some(path.file_name()?.to_string_lossy())).collect();
            bail!(
                InvalidInput,
                "{}: the folder holds several models; name one of {}",
                folder.display(),
                names.join(", ")
            )
        }
    }
}
