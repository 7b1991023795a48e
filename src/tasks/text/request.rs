//! The text calls, and their options.

use std::sync::Arc;

use super::input::Input;
use super::pipeline;
use super::results::{Answer, Class, Ranked, Task, TextInfo, Token, Vector};
use super::tokenize::{TokenOptions, Tokenization};
use crate::collections::CollectSmall;
use crate::engine::{Model, Pending, Request};
use crate::error::{Result, bail, ensure, error};
use crate::format::text::{RowLayout, TextModel, TextTask};
use crate::registry::ModelInfo;

impl Model {
    /// Starts embedding `texts`, as the model's repository says. A text that is too long is cut.
    pub fn embed(&self, texts: impl IntoIterator<Item = impl Into<Input>>) -> Pending<Answer<Vector>> {
        self.request().text().embed(texts)
    }

    /// Starts scoring each of the `documents` against `query`, with a cross-encoder. The best comes first.
    pub fn rerank(
        &self,
        query: &str,
        documents: impl IntoIterator<Item = impl Into<String>>,
    ) -> Pending<Answer<Ranked>> {
        self.request().text().rerank(query, documents)
    }

    /// Starts classifying `texts`, or pairs of texts. Each gets all the model's labels, with the best first.
    pub fn classify(&self, texts: impl IntoIterator<Item = impl Into<Input>>) -> Pending<Answer<Vec<Class>>> {
        self.request().text().classify(texts)
    }

    /// Describes what the model does with text. The error says why it takes none. Like [`inputs`](Self::inputs), this is
    /// about the version that the handle reached when it was made.
    pub fn text_info(&self) -> Result<TextInfo> {
        let model = text_model(self.info(), self.name())?;
        let labels = if let TextTask::Classify { labels, .. } = &model.task { labels.clone() } else { Vec::new() };
        Ok(TextInfo {
            task: task_of(model),
            max_length: model.tokenizer.max_length,
            labels,
            prompt_names: model.prompts.keys().cloned().collect_small(),
            hub_id: model.hub_id.clone(),
            is_packed: model.rows == RowLayout::Packed,
        })
    }
}

impl Request {
    /// Options for text calls, which then have this priority and this deadline.
    pub fn text(self) -> TextRequest {
        let tokens = TokenOptions { prompt_name: None, truncate: None, special_tokens: true };
        TextRequest { request: self, tokens, dimensions: None, normalize: false }
    }
}

/// Options for text calls to one model, from [`Request::text`]. It can start any number of them.
///
/// ```no_run
/// # use vkserve::{Engine, Priority};
/// # let embedder = Engine::builder().start()?.model("embedder")?;
/// let queries = embedder.request().priority(Priority::High).text().prompt_name("query").dimensions(256);
/// let embeddings = queries.embed(["Who sleeps?"]).wait()?;
/// # Ok::<(), vkserve::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct TextRequest {
    request: Request,
    tokens: TokenOptions,
    dimensions: Option<usize>,
    normalize: bool,
}

impl TextRequest {
    /// Puts the repository's prompt of this name in front of each text, in place of its default prompt.
    pub fn prompt_name(mut self, name: impl Into<String>) -> Self {
        self.tokens.prompt_name = Some(name.into());
        self
    }

    /// Whether a text with more tokens than the model takes is cut. Otherwise the call fails with `InvalidInput`, and
    /// names the limit. The default is [the model's](crate::ModelSpec::truncate).
    pub fn truncate(mut self, truncate: bool) -> Self {
        self.tokens.truncate = Some(truncate);
        self
    }

    /// Whether the tokenizer adds its markers, such as `[CLS]`, which is the default.
    pub fn special_tokens(mut self, add: bool) -> Self {
        self.tokens.special_tokens = add;
        self
    }

    /// Keeps only the first numbers of each embedding. If the model's embeddings have the length 1, so do these.
    pub fn dimensions(mut self, dimensions: usize) -> Self {
        self.dimensions = Some(dimensions);
        self
    }

    /// Scales each embedding to the length 1, even if the model's repository does not.
    pub fn normalize(mut self, normalize: bool) -> Self {
        self.normalize = normalize;
        self
    }

    /// As [`Model::embed`], with these options.
    pub fn embed(&self, texts: impl IntoIterator<Item = impl Into<Input>>) -> Pending<Answer<Vector>> {
        let Self { dimensions, normalize, .. } = *self;
        let finish = move |model: &TextModel, mut answer: Answer<Vector>| {
            let size = answer[0].len();
            let kept = dimensions.unwrap_or(size);
            ensure!((1..=size).contains(&kept), InvalidInput, "{kept} dimensions were asked for; the model has {size}");
            let is_normalized = matches!(model.task, TextTask::Embed { is_normalized: true });
            for vector in &mut answer.results {
                vector.truncate(kept);
                if if is_normalized { kept < size } else { normalize } {
                    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
                    vector.iter_mut().for_each(|value| *value /= length);
                }
            }
            Ok(answer)
        };
        self.run(Task::Embed, None, collect(texts), finish)
    }

    /// As [`Model::rerank`], with these options.
    pub fn rerank(
        &self,
        query: &str,
        documents: impl IntoIterator<Item = impl Into<String>>,
    ) -> Pending<Answer<Ranked>> {
        let documents = collect(documents.into_iter().map(|document| Input::Text(document.into())));
        self.run(Task::Rerank, Some(query.into()), documents, |_, answer| {
            let mut indices = 0..;
            let mut ranking = answer.map(|logits| Ranked {
                index: indices.next().unwrap_or_default(),
                score: sigmoid(logits[0]),
                logit: logits[0],
            });
            ranking.results.sort_by(|a, b| b.logit.total_cmp(&a.logit));
            Ok(ranking)
        })
    }

    /// As [`Model::classify`], with these options.
    pub fn classify(&self, texts: impl IntoIterator<Item = impl Into<Input>>) -> Pending<Answer<Vec<Class>>> {
        self.run(Task::Classify, None, collect(texts), |model, answer| {
            let TextTask::Classify { labels, is_multi_label } = &model.task else {
                bail!(Internal, "it has no labels")
            };
            let labels: Vec<Arc<str>> = labels.iter().map(|label| label.as_str().into()).collect();
            Ok(answer.map(|logits| classes(&labels, &logits, *is_multi_label || labels.len() == 1)))
        })
    }

    /// Starts tokenising `texts`, without running the model. With [`truncate`](Self::truncate) off, a text may have any
    /// number of tokens.
    pub fn tokenize(&self, texts: impl IntoIterator<Item = impl Into<Input>>) -> Pending<Answer<Vec<Token>>> {
        let inputs = collect(texts);
        let options = self.tokens.clone();
        self.request.run_task(move |call| {
            let tokenization = Tokenization::new(text_model(call.info(), call.model_name())?.clone(), &options, None)?;
            let bytes = pipeline::plan_jobs(&tokenization, &inputs)?.iter().map(|job| job.1).sum();
            ensure!(bytes <= MAX_LISTED_BYTES, InvalidInput, "tokens are listed for at most {MAX_LISTED_BYTES} bytes");
            let inputs = inputs.clone();
            let work = call.work(bytes, move |call| {
                let tokenizer = &tokenization.model.tokenizer;
                let token = |id| Token {
                    id,
                    text: tokenizer.token(id).unwrap_or_default(),
                    is_special: tokenizer.is_special(id),
                };
                let list = |input| Ok(tokenization.tokens(input)?.ids.into_iter().map(token).collect());
                let results: Vec<Vec<_>> = inputs.iter().map(list).collect::<Result<_>>()?;
                Ok(Answer { tokens: results.iter().map(Vec::len).sum(), results, version: call.version })
            });
            Ok(work.result())
        })
    }

    /// Gives each input's embedding or logits, as the model does.
    #[cfg(feature = "server")]
    pub(crate) fn raw_rows(&self, task: Task, inputs: Vec<Input>) -> Pending<Answer<Vec<f32>>> {
        self.run(task, None, Arc::new(inputs), |_, answer| Ok(answer))
    }

    fn run<T: Send + 'static>(
        &self,
        task: Task,
        query: Option<Arc<str>>,
        inputs: Arc<Vec<Input>>,
        finish: impl Fn(&TextModel, Answer<Vec<f32>>) -> Result<T> + Copy + Send + Sync + 'static,
    ) -> Pending<T> {
        let options = self.tokens.clone();
        self.request.run_task(move |call| {
            let model = text_model(call.info(), call.model_name())?.clone();
            let own = task_of(&model);
            ensure!(
                own.can_do(task),
                InvalidInput,
                "model \"{}\" cannot {task}; its task is to {own}",
                call.model_name()
            );
            let tokenization = Tokenization::new(model.clone(), &options, query.clone())?;
            let rows = pipeline::run(call, tokenization, inputs.clone())?;
            Ok(async move { finish(&model, rows.await?) })
        })
    }
}

/// A listed token takes some tens of bytes, and may stand for a single one.
const MAX_LISTED_BYTES: usize = 2 << 20;

impl Task {
    /// Says whether a model with this task can do the `other`.
    pub fn can_do(self, other: Self) -> bool {
        self == other || (self, other) == (Self::Rerank, Self::Classify)
    }
}

fn collect(inputs: impl IntoIterator<Item = impl Into<Input>>) -> Arc<Vec<Input>> {
    Arc::new(inputs.into_iter().map(Into::into).collect())
}

fn text_model<'a>(info: &'a ModelInfo, name: &str) -> Result<&'a Arc<TextModel>> {
    info.tasks.text.as_ref().map_err(|cause| error!(InvalidInput, "model \"{name}\" takes no text: {cause}"))
}

fn task_of(model: &TextModel) -> Task {
    match &model.task {
        TextTask::Embed { .. } => Task::Embed,
        TextTask::Classify { labels, .. } if labels.len() == 1 => Task::Rerank,
        TextTask::Classify { .. } => Task::Classify,
    }
}

fn classes(labels: &[Arc<str>], logits: &[f32], are_independent: bool) -> Vec<Class> {
    let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f32 = logits.iter().map(|logit| (logit - highest).exp()).sum();
    let class = |(index, (label, &logit)): (usize, (&Arc<str>, &f32))| {
        let score = if are_independent { sigmoid(logit) } else { (logit - highest).exp() / total };
        Class { index, label: label.clone(), score, logit }
    };
    let mut classes: Vec<_> = labels.iter().zip(logits).enumerate().map(class).collect();
    classes.sort_by(|a, b| b.logit.total_cmp(&a.logit));
    classes
}

fn sigmoid(logit: f32) -> f32 {
    (1.0 + (-logit).exp()).recip()
}
