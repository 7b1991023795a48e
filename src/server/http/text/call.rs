//! What every text route does: finds the model, waits for its answer, and sends that within the server's limits.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use actix_web::{HttpRequest, HttpResponse};
use serde::Serialize;

use super::body::TextBody;
use crate::Pending;
use crate::server::api_error::{Result, api_error, require};
use crate::server::entry_point::EntryPoint;
use crate::server::http::response;
use crate::server::offload::run_cpu_work;
use crate::server::text_models::{self, ServedText};
use crate::text::{Answer, Ranked, Task, TextRequest, Vector};

/// The bytes of a number in JSON, with its comma.
pub const NUMBER_BYTES: usize = 13;

pub struct TextCall<'a> {
    pub server: &'a EntryPoint,
    pub request: &'a HttpRequest,
    pub body: TextBody,
    pub started: Instant,
}

impl TextCall<'_> {
    /// The model that the body names, or the only one for the `task`.
    pub async fn model(&self, task: Option<Task>) -> Result<ServedText> {
        text_models::find(&self.server.repository, self.body.option::<String>("model")?.as_deref(), task).await
    }

    /// The options that every API takes.
    pub fn options(&self, model: &ServedText) -> Result<TextRequest> {
        let body = &self.body;
        // These two are as in Triton's protocol.
        let priority = body.option("priority")?.unwrap_or(0);
        let timeout = body.option::<NonZeroU64>("timeout")?.map(|micros| Duration::from_micros(micros.get()));
        let mut options = model.served.request(priority, timeout, None, Instant::now()).text();
        if let Some(truncate) = body.option("truncate")? {
            options = options.truncate(truncate);
        }
        if let Some(name) = body.option::<String>("prompt_name")? {
            options = options.prompt_name(name);
        }
        if let Some(dimensions) = body.option("dimensions")? {
            options = options.dimensions(dimensions);
        }
        let cuts_end =
            body.option::<String>("truncation_direction")?.is_none_or(|side| side.eq_ignore_ascii_case("right"));
        require!(cuts_end, Invalid, "\"truncation_direction\" is not supported: the model's tokenizer decides it");
        Ok(options)
    }

    pub async fn wait<T>(&self, model: &ServedText, answer: Pending<Answer<T>>) -> Result<Answer<T>> {
        Ok(model.served.wait(self.server.is_mounted, answer).await?)
    }

    pub async fn embed(&mut self, model: &ServedText, normalize: bool) -> Result<Answer<Vector>> {
        let answer = self.options(model)?.normalize(normalize).embed(std::mem::take(&mut self.body.inputs));
        self.wait(model, answer).await
    }

    /// Gives the ranking, and the documents if the option `return_key` asks for them.
    pub async fn rerank(&mut self, model: &ServedText, return_key: &str) -> Result<(Answer<Ranked>, Vec<String>)> {
        let (query, documents) = self.body.take_documents()?;
        let returned = if self.body.option(return_key)? == Some(true) { documents.clone() } else { Vec::new() };
        let answer = self.options(model)?.rerank(&query, documents);
        Ok((self.wait(model, answer).await?, returned))
    }

    /// Sends the JSON of what `spell` makes, which is about so many `bytes`.
    pub async fn respond<T: Serialize>(
        self,
        model: &ServedText,
        bytes: usize,
        spell: impl FnOnce() -> T + Send + 'static,
    ) -> Result<HttpResponse> {
        let permit = self.server.outgoing.reserve(bytes)?;
        let write = move || {
            let mut json = Vec::with_capacity(bytes);
            (serde_json::to_writer(&mut json, &spell()).map(|()| json), permit)
        };
        let (json, permit) = run_cpu_work(bytes, write).await?;
        let json = json.map_err(|error| api_error!(Internal, "the answer cannot be written: {error}"))?;
        model.served.model.metrics().record_success(self.started.elapsed());
        response::numbers(self.server, self.request, json.into(), permit).await
    }
}
