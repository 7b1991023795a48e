//! Imports a model together with what the files beside it say about its text and its pictures.

use std::fmt;
use std::path::Path;
#[cfg(feature = "text")]
use std::sync::Arc;

#[cfg(any(feature = "pictures", feature = "text"))]
use super::folder::ModelFolder;
#[cfg(feature = "text")]
use super::{checkpoint, text::TextModel};
#[cfg(feature = "pictures")]
use crate::collections::SortedMap;
use crate::error::Result;
use crate::graph::{Evaluator, Graph, TokenPacking};
use crate::options::{ModelOptions, SpecSource};

pub struct ImportedModel {
    pub graph: Graph,
    /// Set if the graph takes packed texts, and so has other inputs than a request gives.
    pub packing: Option<TokenPacking>,
    pub tasks: TaskSupport,
}

/// What a model can take beside tensors. An error says why it cannot, and is given to the call that tries.
pub struct TaskSupport {
    #[cfg(feature = "text")]
    pub text: Result<Arc<TextModel>>,
    /// For each input of four axes, the graph that prepares a picture for it. An input with a `picture` option needs none.
    #[cfg(feature = "pictures")]
    pub pictures: SortedMap<String, Result<Option<Graph>>>,
}

/// Reads the model, and adds the pre- and post-processing that its options ask for.
pub(crate) fn import_model(source: SpecSource, options: &ModelOptions, evaluate: Evaluator) -> Result<ImportedModel> {
    let path = match &source {
        SpecSource::File(path) if path.is_dir() => Some(super::only_model_in(path)),
        SpecSource::File(path) => Some(Ok(path.clone())),
        _ => None,
    };
    #[cfg(feature = "text")]
    if let SpecSource::File(given) = &source
        && let Some(folder) = checkpoint::folder_at(given)
        // A folder that holds a model in another format too means that model.
        && !(given.is_dir() && path.as_ref().is_some_and(|path| !is_missing(path)))
    {
        return import_checkpoint(folder, options, evaluate).map_err(|error| error.context(folder.display()));
    }
    let path = path.transpose()?;
    let source = path.clone().map_or(source, SpecSource::File);
    let graph = super::read(source, &options.outputs, &options.file_log, evaluate)?;
    let graph = super::adapt::adapt(graph, &options.pictures, &options.poolings, evaluate)?;
    let tasks = TaskSupport::find(path.as_deref(), &graph, options, evaluate);
    Ok(ImportedModel { graph, packing: None, tasks })
}

#[cfg(feature = "text")]
fn is_missing(model: &Result<std::path::PathBuf>) -> bool {
    model.as_ref().is_err_and(|error| error.kind() == crate::ErrorKind::NotFound)
}

#[cfg(feature = "text")]
fn import_checkpoint(path: &Path, options: &ModelOptions, evaluate: Evaluator) -> Result<ImportedModel> {
    let is_adapted = !options.pictures.is_empty() || !options.poolings.is_empty();
    crate::error::ensure!(!is_adapted, InvalidInput, "a checkpoint takes no `pool` or `picture`: its own files decide");
    let checkpoint::Checkpoint { graph, packing, text } =
        checkpoint::read(ModelFolder { path, log: &options.file_log }, evaluate)?;
    if !options.outputs.is_empty() {
        let names = graph.outputs().iter().map(|port| port.info.clone()).collect::<Vec<_>>();
        options.outputs.iter().try_for_each(|name| crate::TensorInfo::index_of(&names, "output", name).map(drop))?;
    }
    let tasks = TaskSupport {
        text: with_options(text, options),
        #[cfg(feature = "pictures")]
        pictures: SortedMap::new(),
    };
    Ok(ImportedModel { graph, packing: Some(packing), tasks })
}

#[cfg(feature = "text")]
fn with_options(text: Result<TextModel>, options: &ModelOptions) -> Result<Arc<TextModel>> {
    Ok(Arc::new(TextModel { truncates: options.truncate, ..text? }))
}

impl TaskSupport {
    pub fn of_chain() -> Self {
        Self {
            #[cfg(feature = "text")]
            text: Err(crate::error::error!(Unsupported, "it is a chain of models")),
            #[cfg(feature = "pictures")]
            pictures: SortedMap::new(),
        }
    }

    #[cfg_attr(not(any(feature = "pictures", feature = "text")), expect(unused_variables))]
    fn find(path: Option<&Path>, graph: &Graph, options: &ModelOptions, evaluate: Evaluator) -> Self {
        #[cfg(any(feature = "pictures", feature = "text"))]
        let folder = || match path {
            Some(path) => Ok(ModelFolder::around(path, &options.file_log)),
            None => Err(crate::error::error!(Unsupported, "it was loaded from memory, so no files lie beside it")),
        };
        #[cfg(feature = "pictures")]
        let mut pictures = SortedMap::new();
        #[cfg(feature = "pictures")]
        for input in graph.inputs().iter().map(|port| &port.info) {
            if options.pictures.get(input.name()).is_some() {
                pictures.insert(input.name().into(), Ok(None));
            } else if input.dtype().is_float() && input.shape().is_some_and(|axes| axes.len() == 4) {
                let prepare = |folder| super::preprocessor::preprocessing_graph(folder, input, evaluate);
                pictures.insert(input.name().into(), folder().and_then(prepare).map(Some));
            }
        }
        Self {
            #[cfg(feature = "text")]
            text: with_options(
                folder().and_then(|folder| super::text::describe_export(folder, graph, evaluate)),
                options,
            ),
            #[cfg(feature = "pictures")]
            pictures,
        }
    }
}

/// The engine ignores this when it checks that two imports gave the same network.
impl PartialEq for TaskSupport {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for TaskSupport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TaskSupport")
    }
}

// Nothing changes after the import, so `Outputs` may cross `catch_unwind`.
impl std::panic::RefUnwindSafe for TaskSupport {}
