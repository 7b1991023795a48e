//! Finds the model that a text request means: by its name, by its name on the hub, or as the only one for the task.

use std::time::Instant;

use super::api_error::{Result, api_error, require};
use super::repository::{Repository, ServedModel};
use crate::collections::CollectSmall;
use crate::text::{Task, TextInfo};

/// A model whose name has this suffix takes the text that is sent to the model without it. So a repository's ONNX file
/// keeps its tensors under the repository's name, while its checkpoint packs the texts.
pub const TEXT_SUFFIX: &str = ":text";

pub struct ServedText {
    /// The name that clients use.
    pub name: String,
    pub served: ServedModel,
    pub info: TextInfo,
}

impl ServedText {
    fn new(served: ServedModel) -> crate::Result<Self> {
        let name = served.model.name();
        Ok(Self {
            name: name.strip_suffix(TEXT_SUFFIX).unwrap_or(name).into(),
            info: served.model.text_info()?,
            served,
        })
    }
}

/// The loaded models that take text.
pub fn all(repository: &Repository) -> Vec<ServedText> {
    let is_replaced = |served: &ServedModel| repository.is_loaded(&format!("{}{TEXT_SUFFIX}", served.model.name()));
    let models = repository.all().into_iter().filter_map(|served| ServedText::new(served).ok());
    models.filter(|text| !is_replaced(&text.served)).collect_small()
}

/// Without a `name`, exactly one model must be able to do the `task`, or without that, to take text.
pub async fn find(repository: &Repository, name: Option<&str>, task: Option<Task>) -> Result<ServedText> {
    let Some(name) = name.filter(|name| !name.is_empty()) else { return only_one(repository, task) };
    let is_from_hub = |text: &ServedText| text.info.hub_id.as_deref() == Some(name);
    let Some((_, repository_name)) = name.split_once('/').filter(|_| !repository.is_named(name)) else {
        return by_name(repository, name, "", None).await;
    };
    match by_name(repository, repository_name, "", None).await {
        Ok(text) if is_from_hub(&text) => Ok(text),
        Err(error) if repository.is_named(repository_name) => Err(error),
        _ => all(repository)
            .into_iter()
            .find(is_from_hub)
            .ok_or_else(|| api_error!(NotFound, "no model {name:?} is loaded")),
    }
}

/// An empty `version` is the default.
pub async fn by_name(
    repository: &Repository,
    name: &str,
    version: &str,
    deadline: Option<Instant>,
) -> Result<ServedText> {
    let replacement = format!("{name}{TEXT_SUFFIX}");
    // If the replacement has failed to load, the log has said so.
    if repository.is_named(&replacement)
        && let Ok(served) = repository.model_for_inference(&replacement, version, deadline).await
    {
        return Ok(ServedText::new(served)?);
    }
    Ok(ServedText::new(repository.model_for_inference(name, version, deadline).await?)?)
}

fn only_one(repository: &Repository, task: Option<Task>) -> Result<ServedText> {
    require!(!repository.is_starting(), Unavailable, "the models are still loading");
    let mut models = all(repository);
    models.retain(|text| task.is_none_or(|task| text.info.task.can_do(task)));
    if models.iter().any(|text| Some(text.info.task) == task) {
        models.retain(|text| Some(text.info.task) == task);
    }
    let job = task.map_or("take text".into(), |task| task.to_string());
    let names: Vec<_> = models.iter().map(|text| &text.name).collect_small();
    require!(names.len() < 2, Invalid, "several models can {job}; give one of {names:?} as \"model\"");
    models.pop().ok_or_else(|| api_error!(NotFound, "no model that can {job} is loaded"))
}
