//! Responses: their headers, and their compression.

use std::convert::Infallible;

use actix_web::body::{BoxBody, SizedStream};
use actix_web::http::StatusCode;
use actix_web::http::header::{self, HeaderValue};
use actix_web::{HttpRequest, HttpResponse};
use prost::bytes::Bytes;
use serde_json::{Value, json};

use super::route::Route;
use crate::server::compute::compute;
use crate::server::encoding::Encoding;
use crate::server::failure::{Failure, Fault, Result, failure};
use crate::server::observe;

pub const JSON: &str = "application/json";
/// Up to so many bytes, joining a body's parts costs less than sending them one by one.
const JOINED: usize = 16 << 10;
/// Below this, compression saves no packet.
const WORTH_COMPRESSING: usize = 1400;

pub fn json(status: StatusCode, json: &Value) -> HttpResponse {
    let headers = [(header::CONTENT_TYPE, JSON), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    headers
        .into_iter()
        .fold(&mut HttpResponse::build(status), |it, header| it.insert_header(header))
        .body(json.to_string())
}

pub fn refusal(failure: &Failure, route: Option<&Route>) -> HttpResponse {
    let status = StatusCode::from_u16(failure.fault.status().0).unwrap_or(StatusCode::BAD_REQUEST);
    let mut response = json(status, &json!({"error": failure.message}));
    let (name, value) = match (failure.fault, route) {
        (Fault::Unauthorized, Some(route)) if route.is_for_browsers() => {
            (header::WWW_AUTHENTICATE, "Basic realm=\"vkserve\"")
        }
        (Fault::Unauthorized, _) => (header::WWW_AUTHENTICATE, "Bearer"),
        (Fault::WrongMethod, Some(route)) => {
            (header::ALLOW, if route.method().is_safe() { "GET, HEAD" } else { "POST" })
        }
        _ => return response,
    };
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}

pub fn page(request: &HttpRequest) -> HttpResponse {
    // The page finds its data by a relative address.
    if let Some((_, last)) = request.path().rsplit_once('/').filter(|(_, last)| !last.is_empty()) {
        return HttpResponse::TemporaryRedirect().insert_header((header::LOCATION, format!("./{last}/"))).finish();
    }
    let (page, policy) = observe::page();
    let mut response = HttpResponse::Ok();
    response
        .insert_header((header::CONTENT_SECURITY_POLICY, policy))
        .insert_header((header::CACHE_CONTROL, "no-store"));
    response.content_type("text/html; charset=utf-8").body(page)
}

pub async fn metrics(request: &HttpRequest, text: String) -> Result<HttpResponse> {
    content(request, "text/plain; version=0.0.4; charset=utf-8", vec![text.into()]).await
}

/// A body of `parts`, compressed if the request asks for that.
pub async fn content(request: &HttpRequest, kind: &'static str, mut parts: Vec<Bytes>) -> Result<HttpResponse> {
    let size = parts.iter().map(Bytes::len).sum();
    let encoding = encoding(request, size);
    let body = match encoding {
        Some(encoding) => {
            let packed = compute(4 * size, move || encoding.pack(&parts)).await?;
            BoxBody::new(packed.map_err(|failure| failure!(Internal, "cannot compress: {failure}"))?)
        }
        None if parts.len() == 1 => BoxBody::new(parts.swap_remove(0)),
        None if size <= JOINED => BoxBody::new(parts.concat()),
        None => {
            let chunks = parts.into_iter().filter(|part| !part.is_empty()).map(Ok::<_, Infallible>);
            BoxBody::new(SizedStream::new(size as u64, futures_util::stream::iter(chunks)))
        }
    };
    let mut response = HttpResponse::with_body(StatusCode::OK, body);
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    if let Some(encoding) = encoding {
        headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static(encoding.name()));
    }
    Ok(response)
}

/// Most clients list several encodings whatever they need. One that names a single one means it.
fn encoding(request: &HttpRequest, size: usize) -> Option<Encoding> {
    let list = request.headers().get(header::ACCEPT_ENCODING)?.to_str().ok()?;
    let is_meant = size >= WORTH_COMPRESSING || !list.contains(',');
    [Encoding::Gzip, Encoding::Deflate].into_iter().find(|encoding| is_meant && encoding.is_in(list))
}
