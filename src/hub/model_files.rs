//! Chooses a repository's model file, and finds the files that hold its weights.

use std::path::Path;

use super::cache::file_error;
use super::companions;
use super::names::FilePath;
use crate::collections::{CollectSmall, sort};
use crate::error::{Error, Result, error};

/// The conventional path of the full-precision ONNX model, if `exists` finds it.
pub fn conventional_onnx(exists: impl Fn(&FilePath) -> bool) -> Option<FilePath> {
    ["model.onnx", "onnx/model.onnx"].into_iter().filter_map(FilePath::new).find(exists)
}

/// The model file to use when the user names none.
pub fn default_model(files: &[FilePath]) -> Result<FilePath> {
    let checkpoint = || companions::checkpoint(&|file| files.contains(file));
    match (conventional_onnx(|file| files.contains(file)), &models(files)[..]) {
        (Some(file), _) => Ok(file),
        (None, &[only]) => Ok(only.clone()),
        (None, []) => mnn(files).or_else(|| paddle(files)).or_else(checkpoint).ok_or_else(|| no_model(files)),
        (None, _) => {
            checkpoint().ok_or_else(|| error!(InvalidInput, "name a file, as in OWNER/REPO/FILE{}", candidates(files)))
        }
    }
}

fn no_model(files: &[FilePath]) -> Error {
    let is_pickled = files.iter().any(|file| file.as_str().starts_with("pytorch_model"));
    let hint = if is_pickled { "; its weights are pickled, and those are never read" } else { "" };
    error!(NotFound, "the repository has no ONNX file, no checkpoint in safetensors, nor one MNN or Paddle model{hint}")
}

/// The repository's `.mnn` file, if there is exactly one.
fn mnn(files: &[FilePath]) -> Option<FilePath> {
    let [only] = files.iter().filter(|file| file.as_str().ends_with(".mnn")).collect_small::<Vec<_>>()[..] else {
        return None;
    };
    Some(only.clone())
}

/// The weights beside `model`, if `files` has them. Most MNN models have none, and most `.json` files are no model.
pub fn optional_weights(model: &FilePath, files: &[FilePath]) -> Option<FilePath> {
    beside(model, [(".mnn", ".mnn.weight"), (".json", ".pdiparams")]).filter(|file| files.contains(file))
}

/// Replaces the ending of `model`, by the first pair in `endings` that applies.
fn beside(model: &FilePath, endings: [(&str, &str); 2]) -> Option<FilePath> {
    endings.into_iter().find_map(|(own, other)| FilePath::new(&format!("{}{other}", model.as_str().strip_suffix(own)?)))
}

/// The Paddle program beside the `.pdiparams`, if the repository has exactly one of those.
fn paddle(files: &[FilePath]) -> Option<FilePath> {
    let [stem] = files.iter().filter_map(|file| file.as_str().strip_suffix(".pdiparams")).collect_small::<Vec<_>>()[..]
    else {
        return None;
    };
    ["pdmodel", "json"]
        .into_iter()
        .filter_map(|end| FilePath::new(&format!("{stem}.{end}")))
        .find(|file| files.contains(file))
}

/// A suffix for an error message, which lists the ONNX files among `files`.
pub fn candidates(files: &[FilePath]) -> String {
    const SHOWN: usize = 20;
    let models = models(files);
    let shown = models.iter().take(SHOWN).map(|file| file.as_str()).collect_small::<Vec<_>>().join(", ");
    match models.len() {
        0 => String::new(),
        1..=SHOWN => format!("; its ONNX files are {shown}"),
        count => format!("; its ONNX files are {shown} and {} more", count - SHOWN),
    }
}

fn models(files: &[FilePath]) -> Vec<&FilePath> {
    files.iter().filter(|file| is_onnx(file)).collect_small()
}

fn is_onnx(file: &FilePath) -> bool {
    file.as_str().ends_with(".onnx")
}

/// The files that hold the weights of `model`, which is cached at `path`. A `.param` or a `.pdmodel` has one such file
/// beside it. The names of ONNX's external data follow no rule, so they are read from the model.
///
/// An external tensor has a key-value entry with the key `location`. Searching for that entry's encoding finds it at
/// any depth of subgraphs and functions, and also in models that the importer would refuse.
pub fn external_data(model: &FilePath, path: &Path) -> Result<Vec<FilePath>> {
    const ENTRY: &[u8] = b"\x0a\x08location\x12";
    if !is_onnx(model) {
        return Ok(beside(model, [(".param", ".bin"), (".pdmodel", ".pdiparams")]).into_iter().collect_small());
    }
    let bytes = std::fs::read(path).map_err(|cause| file_error(path, cause))?;
    let locations = memchr::memmem::find_iter(&bytes, ENTRY).filter_map(|start| {
        let mut value = &bytes[start + ENTRY.len()..];
        let length = prost::decode_length_delimiter(&mut value).ok()?;
        str::from_utf8(value.get(..length)?).ok()
    });
    let folder = model.as_str().trim_end_matches(|character| character != '/');
    let beside_model = |location: &str| {
        FilePath::new(&format!("{folder}{}", location.trim_start_matches("./")))
            .ok_or_else(|| error!(InvalidModel, "{model} keeps weights in {location:?}, which is outside its folder"))
    };
    let mut files = locations.map(beside_model).collect_small::<Result<Vec<_>>>()?;
    sort(&mut files);
    files.dedup();
    Ok(files)
}
