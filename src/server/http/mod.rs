//! The protocol over HTTP, as one actix-web service.

mod body;
mod inference;
mod json;
mod reply;
mod route;

use std::borrow::Cow;

use actix_web::dev::{Payload, ServiceRequest, ServiceResponse, fn_service};
use actix_web::http::header::{HeaderName, HeaderValue};
use actix_web::http::{Method, StatusCode, header};
use actix_web::{HttpRequest, HttpResponse, Scope};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use self::body::Body;
use self::route::{Action, Route};
use super::access::Provenance;
use super::describe;
use super::failure::{Fault, Result, failure, require};
use super::front::{Front, credentials};
use super::intake::SMALL;
use super::observe::{self, Protocol};
use crate::protocol::IndexRequest;

const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

pub fn scope(prefix: &str, front: Front) -> Scope {
    actix_web::web::scope(prefix.trim_end_matches('/')).default_service(fn_service(move |request: ServiceRequest| {
        let front = front.clone();
        let (request, payload) = request.into_parts();
        async move {
            let response = handle(&front, &request, payload).await;
            Ok::<_, actix_web::Error>(ServiceResponse::new(request, response))
        }
    }))
}

async fn handle(front: &Front, request: &HttpRequest, payload: Payload) -> HttpResponse {
    let route = Route::of(request.match_info().unprocessed());
    let settings = &front.settings;
    let mut body = Body::new(payload, settings.max_body, front.incoming.room(), settings.client_timeout);
    let outcome = match admit(front, request, route.as_ref()) {
        Ok(Route::Model(name, version, Action::Infer)) => {
            inference::infer(front, request, &mut body, name, version).await
        }
        Ok(route) => Box::pin(answer(front, request, &mut body, route)).await,
        Err(failure) => Err(failure),
    };
    if outcome.is_err() || !route.as_ref().is_some_and(Route::is_for_operators) {
        front.traffic.answered(Protocol::Http, request.path(), outcome.as_ref().err());
    }
    // With its body read the connection stays open. After the others actix closes it, once the client has the answer.
    let fault = outcome.as_ref().err().map(|failure| failure.fault);
    if !matches!(fault, Some(Fault::Unauthorized | Fault::TooLarge | Fault::TooSlow)) {
        body.discard().await;
    }
    outcome.unwrap_or_else(|failure| reply::refusal(&failure, route.as_ref()))
}

fn admit<'r, 'a>(front: &Front, request: &HttpRequest, route: Option<&'r Route<'a>>) -> Result<&'r Route<'a>> {
    let header = |name| request.headers().get(name).map(HeaderValue::as_bytes);
    let provenance = Provenance {
        authority: request.uri().authority().map(|authority| authority.as_str().as_bytes()),
        host: header(header::HOST),
        origin: header(header::ORIGIN),
        // Another site may link to the status page, which it can neither frame nor read.
        fetch_site: header(FETCH_SITE).filter(|_| !matches!(route, Some(Route::Page))),
    };
    front.check_provenance(&provenance)?;
    if !matches!(route, Some(Route::Live | Route::Ready)) {
        front.check_token(token(request, route.is_some_and(Route::is_for_browsers)).as_deref())?;
    }
    let route = route.ok_or_else(|| failure!(Unknown, "there is no route {:?}", request.path()))?;
    let method = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
    require!(method == route.method(), WrongMethod, "this route takes {}, not {}", route.method(), request.method());
    if let Route::Load(_) | Route::Unload(_) = route {
        front.check_control(&provenance, request.headers().keys().map(HeaderName::as_str))?;
    }
    Ok(route)
}

/// A browser can give it only as a password. It then sends that unasked, so nothing but the page takes one.
fn token(request: &HttpRequest, takes_password: bool) -> Option<Cow<'_, [u8]>> {
    let header = request.headers().get(header::AUTHORIZATION)?.as_bytes();
    credentials(header, "Bearer").map(Cow::from).or_else(|| {
        let pair = BASE64_STANDARD.decode(credentials(header, "Basic").filter(|_| takes_password)?).ok()?;
        Some(pair.splitn(2, |&byte| byte == b':').nth(1)?.to_vec().into())
    })
}

async fn answer(front: &Front, request: &HttpRequest, body: &mut Body, route: &Route<'_>) -> Result<HttpResponse> {
    #[derive(Default, serde::Deserialize)]
    struct Load {
        parameters: Option<Map<String, Value>>,
    }
    let repository = &front.repository;
    let readiness =
        |ready, json| reply::json(if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, &json);
    let json = match route {
        Route::Live => json!({"live": true}),
        Route::Ready => {
            let ready = front.is_ready();
            return Ok(readiness(ready, json!({"ready": ready})));
        }
        Route::Page => return Ok(reply::page(request)),
        Route::Status => observe::status(front),
        Route::Metrics => return reply::metrics(front, request, observe::metrics(front)).await,
        Route::Server => json!(describe::server()),
        Route::List => json!({"models": Vec::from_iter(repository.all().iter().map(|served| served.model.name()))}),
        Route::Index => json!(repository.index(read::<IndexRequest>(request, body).await?.ready).await?),
        Route::Load(name) => {
            let parameters = read::<Load>(request, body).await?.parameters.unwrap_or_default();
            repository.load(name, parameters.iter().map(|(key, value)| (key.as_str(), value.as_str()))).await?;
            json!({"name": name, "load": true})
        }
        Route::Unload(name) => repository.unload(name).await.map(|()| json!({"name": name, "unload": true}))?,
        Route::Model(name, version, action) => match action {
            // The route for all statistics, unless a model has this name.
            Action::Metadata if name == "stats" && version.is_empty() && repository.loaded(name).is_none() => {
                json!(describe::statistics(front, "", "").await?)
            }
            Action::Config => json!(describe::config(&repository.serve(name, version, None).await?)),
            Action::Statistics => json!(describe::statistics(front, name, version).await?),
            Action::Ready => match repository.check_ready(name, version).await {
                Err(failure) if failure.fault == Fault::Unknown => return Err(failure),
                Err(failure) => {
                    return Ok(readiness(false, json!({"name": name, "ready": false, "error": failure.message})));
                }
                Ok(()) => json!({"name": name, "ready": true}),
            },
            Action::Metadata | Action::Infer => {
                json!(describe::metadata(&repository.serve(name, version, None).await?))
            }
        },
    };
    Ok(reply::json(StatusCode::OK, &json))
}

/// An empty body stands for the defaults.
async fn read<T: DeserializeOwned + Default>(request: &HttpRequest, body: &mut Body) -> Result<T> {
    body.limit = body.limit.min(SMALL);
    body::open(request, body).await?;
    match body.take(usize::MAX).await?.trim_ascii() {
        [] => Ok(T::default()),
        text => {
            serde_json::from_slice(text).map_err(|failure| failure!(Invalid, "the body's JSON is wrong: {failure}"))
        }
    }
}
