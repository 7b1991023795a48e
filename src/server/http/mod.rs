//! The inference protocol and the text routes, as one actix-web service. This file checks each request's origin, token and
//! method, and routes it to its handler.

mod body;
mod control;
mod inference;
mod json;
mod response;
mod route;
mod text;

use std::borrow::Cow;

use actix_web::dev::{Payload, ServiceRequest, ServiceResponse, fn_service};
use actix_web::http::header::{HeaderName, HeaderValue};
use actix_web::http::{Method, header};
use actix_web::{HttpRequest, HttpResponse, Scope};
use base64::prelude::{BASE64_STANDARD, Engine};

use self::body::RequestBody;
use self::route::{HttpRoute, ModelAction};
use super::access::RequestOrigin;
use super::api_error::{ApiErrorKind, Result, api_error, require};
use super::counters::Protocol;
use super::entry_point::{EntryPoint, credentials};

const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

pub fn scope(prefix: &str, server: EntryPoint) -> Scope {
    actix_web::web::scope(prefix.trim_end_matches('/')).default_service(fn_service(move |request: ServiceRequest| {
        let server = server.clone();
        let (request, payload) = request.into_parts();
        async move {
            let response = handle(&server, &request, payload).await;
            Ok::<_, actix_web::Error>(ServiceResponse::new(request, response))
        }
    }))
}

async fn handle(server: &EntryPoint, request: &HttpRequest, payload: Payload) -> HttpResponse {
    let route = HttpRoute::from_path(request.match_info().unprocessed(), request.method());
    let options = &server.options;
    let mut body = RequestBody::new(payload, options.max_body, server.incoming.empty_permit(), options.client_timeout);
    let outcome = match admit(server, request, route.as_ref()) {
        Ok(HttpRoute::Model { name, version, action: ModelAction::Infer }) => {
            inference::infer(server, request, &mut body, name, version).await
        }
        // Boxed, so that the future of an inference stays small.
        Ok(HttpRoute::Text(route)) => Box::pin(text::answer(server, request, &mut body, route)).await,
        Ok(route) => Box::pin(control::answer(server, request, &mut body, route)).await,
        Err(error) => Err(error),
    };
    if outcome.is_err() || !route.as_ref().is_some_and(HttpRoute::is_for_operators) {
        server.traffic.record_response(Protocol::Http, request.path(), outcome.as_ref().err());
    }
    // Reading the rest of the body keeps the connection usable. After these three errors the body is not worth reading,
    // and actix closes the connection once the client has the response.
    let kind = outcome.as_ref().err().map(|error| error.kind);
    if !matches!(kind, Some(ApiErrorKind::Unauthorized | ApiErrorKind::TooLarge | ApiErrorKind::ClientTimeout)) {
        body.discard().await;
    }
    outcome.unwrap_or_else(|error| {
        let json = match &route {
            Some(HttpRoute::Text(route)) => text::error_json(&error, route),
            _ => serde_json::json!({"error": error.message}),
        };
        response::error(&error, &json, route.as_ref())
    })
}

/// Checks that the route exists and that the caller may use it.
fn admit<'r, 'a>(
    server: &EntryPoint,
    request: &HttpRequest,
    route: Option<&'r HttpRoute<'a>>,
) -> Result<&'r HttpRoute<'a>> {
    let header = |name| request.headers().get(name).map(HeaderValue::as_bytes);
    let origin = RequestOrigin {
        authority: request.uri().authority().map(|authority| authority.as_str().as_bytes()),
        host: header(header::HOST),
        origin: header(header::ORIGIN),
        // Another site may link to the status page, because it can neither frame nor read the page.
        fetch_site: header(FETCH_SITE).filter(|_| !matches!(route, Some(HttpRoute::Page))),
    };
    server.check_origin(&origin)?;
    if !matches!(route, Some(HttpRoute::Live | HttpRoute::Ready)) {
        server.check_token(token(request, route.is_some_and(HttpRoute::is_for_browsers)).as_deref())?;
    }
    let route = route.ok_or_else(|| api_error!(NotFound, "there is no route {:?}", request.path()))?;
    let method = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
    require!(
        method == route.method(),
        MethodNotAllowed,
        "this route takes {}, not {}",
        route.method(),
        request.method()
    );
    if let HttpRoute::Load(_) | HttpRoute::Unload(_) = route {
        server.check_model_control(&origin, &mut request.headers().keys().map(HeaderName::as_str))?;
    }
    Ok(route)
}

/// The token that a request came with. A browser can give it only as the password of Basic authentication, and then resends
/// it with any site's requests. So only the status page accepts a password.
fn token(request: &HttpRequest, accepts_password: bool) -> Option<Cow<'_, [u8]>> {
    let header = request.headers().get(header::AUTHORIZATION)?.as_bytes();
    if let Some(token) = credentials(header, "Bearer") {
        return Some(token.into());
    }
    let encoded = credentials(header, "Basic").filter(|_| accepts_password)?;
    let user_and_password = BASE64_STANDARD.decode(encoded).ok()?;
    let password = user_and_password.splitn(2, |&byte| byte == b':').nth(1)?;
    Some(password.to_vec().into())
}
