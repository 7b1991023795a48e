//! Cohere's API for reranking, which Jina's follows: `/v1/rerank` and `/v2/rerank`.

use std::num::NonZeroUsize;

use actix_web::HttpResponse;
use serde_json::{Value, json};

use super::call::TextCall;
use crate::server::api_error::{ApiError, Result, require};
use crate::text::{Ranked, Task};

pub async fn rerank(mut call: TextCall<'_>) -> Result<HttpResponse> {
    for key in ["max_chunks_per_doc", "rank_fields"] {
        require!(!call.body.has(key), Invalid, "{key:?} is not supported");
    }
    let top_n = call.body.option("top_n")?.map_or(usize::MAX, NonZeroUsize::get);
    let model = call.model(Some(Task::Rerank)).await?;
    let limit = model.info.max_length;
    let cuts_earlier = call.body.option::<usize>("max_tokens_per_doc")?.is_some_and(|tokens| tokens < limit);
    require!(!cuts_earlier, Invalid, "\"max_tokens_per_doc\" is not supported below the model's own {limit} tokens");
    let (ranking, documents) = call.rerank(&model, "return_documents").await?;

    let name = model.name.clone();
    let bytes = 64 * ranking.len() + documents.iter().map(String::len).sum::<usize>() + 256;
    let spell = move || {
        let entry = |ranked: &Ranked| {
            let mut entry = json!({"index": ranked.index, "relevance_score": ranked.score});
            if let Some(text) = documents.get(ranked.index) {
                entry["document"] = json!({"text": text});
            }
            entry
        };
        json!({
            "model": name,
            "results": ranking.iter().take(top_n).map(entry).collect::<Value>(),
            "meta": {"tokens": {"input_tokens": ranking.tokens}},
            "usage": {"total_tokens": ranking.tokens},
        })
    };
    call.respond(&model, bytes, spell).await
}

/// Cohere's clients read `message`, and Jina's read `detail`.
pub fn error_json(error: &ApiError) -> Value {
    json!({"message": error.message, "detail": error.message})
}
