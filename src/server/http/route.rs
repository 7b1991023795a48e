//! The HTTP routes, parsed from a request's path.

use std::borrow::Cow;

use actix_web::http::Method;
use percent_encoding::percent_decode_str;

use crate::collections::CollectSmall;

pub enum HttpRoute<'a> {
    Live,
    Ready,
    Page,
    Status,
    Metrics,
    Server,
    /// KServe's list of model names.
    List,
    Index,
    Load(Cow<'a, str>),
    Unload(Cow<'a, str>),
    Text(TextRoute<'a>),
    Model {
        name: Cow<'a, str>,
        /// Empty if the path names no version.
        version: &'a str,
        action: ModelAction,
    },
}

pub enum TextRoute<'a> {
    Models,
    Model(Cow<'a, str>),
    Embeddings,
    CohereRerank,
    Embed,
    Rerank,
    Predict,
    Tokenize,
    Info,
    /// The task of the model that the path names, if it names one.
    Pipeline(Option<Cow<'a, str>>),
}

pub enum ModelAction {
    Metadata,
    Config,
    Statistics,
    Ready,
    Infer,
}

impl<'a> HttpRoute<'a> {
    /// actix has left `%2F` and `%25` as they were, so a name is decoded here exactly once.
    pub fn from_path(path: &'a str, method: &Method) -> Option<Self> {
        let name = |text| percent_decode_str(text).decode_utf8_lossy();
        let segments: Vec<_> = path.split_terminator('/').skip(1).take(7).collect_small();
        Some(match segments[..] {
            ["v2", "models", model, ref rest @ ..] if !model.is_empty() => {
                let (version, rest) =
                    if let ["versions", version, rest @ ..] = rest { (*version, rest) } else { ("", rest) };
                let action = match rest {
                    ["infer"] => ModelAction::Infer,
                    [] => ModelAction::Metadata,
                    ["config"] => ModelAction::Config,
                    ["stats"] => ModelAction::Statistics,
                    ["ready"] => ModelAction::Ready,
                    _ => return None,
                };
                Self::Model { name: name(model), version, action }
            }
            ["v2", "health", "live"] => Self::Live,
            ["v2", "health", "ready"] | ["health"] => Self::Ready,
            ["v2"] => Self::Server,
            ["v2", "models"] => Self::List,
            ["v2", "repository", "index"] => Self::Index,
            ["v2", "repository", "models", model, "load"] => Self::Load(name(model)),
            ["v2", "repository", "models", model, "unload"] => Self::Unload(name(model)),
            ["v1", "models"] => Self::Text(TextRoute::Models),
            ["v1", "models", _, ..] => Self::Text(TextRoute::Model(name(path.strip_prefix("/v1/models/")?))),
            ["v1", "embeddings"] | ["embeddings"] => Self::Text(TextRoute::Embeddings),
            ["v1" | "v2", "rerank"] => Self::Text(TextRoute::CohereRerank),
            ["embed"] => Self::Text(TextRoute::Embed),
            ["rerank"] => Self::Text(TextRoute::Rerank),
            ["predict"] => Self::Text(TextRoute::Predict),
            ["tokenize"] => Self::Text(TextRoute::Tokenize),
            ["info"] => Self::Text(TextRoute::Info),
            ["models", _, ..] => Self::Text(TextRoute::Pipeline(Some(name(path.strip_prefix("/models/")?)))),
            [] if method == Method::POST => Self::Text(TextRoute::Pipeline(None)),
            [] => Self::Page,
            ["status"] => Self::Status,
            ["metrics"] => Self::Metrics,
            _ => return None,
        })
    }

    pub fn method(&self) -> Method {
        match self {
            Self::Index | Self::Load(_) | Self::Unload(_) | Self::Model { action: ModelAction::Infer, .. } => {
                Method::POST
            }
            Self::Text(TextRoute::Models | TextRoute::Model(_) | TextRoute::Info) => Method::GET,
            Self::Text(_) => Method::POST,
            _ => Method::GET,
        }
    }

    pub fn is_for_browsers(&self) -> bool {
        matches!(self, Self::Page | Self::Status)
    }

    /// True for the routes that are polled. Their successes are not counted or logged, since they would drown out the rest.
    pub fn is_for_operators(&self) -> bool {
        self.is_for_browsers() || matches!(self, Self::Live | Self::Ready | Self::Metrics)
    }
}
