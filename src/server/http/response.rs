//! Builds HTTP responses: their headers, their compression, and how their bodies are handed to the transport.

use std::convert::Infallible;

use actix_web::body::{BoxBody, SizedStream};
use actix_web::http::StatusCode;
use actix_web::http::header::{self, HeaderValue};
use actix_web::{HttpRequest, HttpResponse};
use prost::bytes::Bytes;
use serde::Serialize;
use serde_json::Value;

use super::route::HttpRoute;
use crate::protocol::{MAX_JOINED_BYTES, total_len};
use crate::server::api_error::{ApiError, ApiErrorKind, Result};
use crate::server::compression::ContentEncoding;
use crate::server::entry_point::EntryPoint;
use crate::server::memory_limit::MemoryPermit;
use crate::server::monitoring::{StatusPage, status_page};
use crate::server::outgoing::{BufferedResponse, CHUNK_BYTES};

pub const JSON: &str = "application/json";
/// Below this size, compression saves no packet.
const MIN_COMPRESSED_BYTES: usize = 1400;

pub fn json(status: StatusCode, value: &impl Serialize) -> HttpResponse {
    // Our messages have only string keys, so serialising them cannot fail.
    json_bytes(status, serde_json::to_vec(value).unwrap_or_default())
}

fn json_bytes(status: StatusCode, body: Vec<u8>) -> HttpResponse {
    let mut response = HttpResponse::with_body(status, BoxBody::new(Bytes::from(body)));
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(JSON));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn error(error: &ApiError, body: &Value, route: Option<&HttpRoute>) -> HttpResponse {
    let status = StatusCode::from_u16(error.kind.http_status()).unwrap_or(StatusCode::BAD_REQUEST);
    let mut response = json(status, body);
    let (name, value) = match (error.kind, route) {
        (ApiErrorKind::Unauthorized, Some(route)) if route.is_for_browsers() => {
            (header::WWW_AUTHENTICATE, "Basic realm=\"vkserve\"")
        }
        (ApiErrorKind::Unauthorized, _) => (header::WWW_AUTHENTICATE, "Bearer"),
        (ApiErrorKind::MethodNotAllowed, Some(route)) => {
            (header::ALLOW, if route.method().is_safe() { "GET, HEAD" } else { "POST" })
        }
        _ => return response,
    };
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}

pub fn page(request: &HttpRequest) -> HttpResponse {
    // The page fetches its data by a relative address, so its own path must end in a slash.
    if let Some((_, last)) = request.path().rsplit_once('/').filter(|(_, last)| !last.is_empty()) {
        return HttpResponse::TemporaryRedirect().insert_header((header::LOCATION, format!("./{last}/"))).finish();
    }
    let StatusPage { html, content_security_policy } = status_page();
    HttpResponse::Ok()
        .insert_header((header::CONTENT_SECURITY_POLICY, content_security_policy))
        .insert_header((header::CACHE_CONTROL, "no-store"))
        .content_type("text/html; charset=utf-8")
        .body(html)
}

pub async fn metrics(server: &EntryPoint, request: &HttpRequest, text: String) -> Result<HttpResponse> {
    content(server, request, "text/plain; version=0.0.4; charset=utf-8", vec![text.into()], None).await
}

/// A response of embeddings or scores. Those shrink little, and take longer to compress than a GPU takes to compute them.
/// So they are compressed only for a client that asks deliberately.
pub async fn numbers(
    server: &EntryPoint,
    request: &HttpRequest,
    json: Bytes,
    permit: MemoryPermit,
) -> Result<HttpResponse> {
    encoded(server, choose_encoding(request, 0), JSON, vec![json], Some(permit)).await
}

/// A response whose body is `parts`, compressed if the request asks for that. With a `permit`, the body counts against the
/// limit on unread responses.
pub async fn content(
    server: &EntryPoint,
    request: &HttpRequest,
    content_type: &'static str,
    parts: Vec<Bytes>,
    permit: Option<MemoryPermit>,
) -> Result<HttpResponse> {
    encoded(server, choose_encoding(request, total_len(&parts)), content_type, parts, permit).await
}

async fn encoded(
    server: &EntryPoint,
    encoding: Option<ContentEncoding>,
    content_type: &'static str,
    mut parts: Vec<Bytes>,
    permit: Option<MemoryPermit>,
) -> Result<HttpResponse> {
    let is_counted = permit.is_some();
    let mut permit = permit.unwrap_or_default();
    if let Some(encoding) = encoding {
        let compressed;
        (compressed, permit) = encoding.compress(parts, permit).await?;
        parts = vec![compressed];
    }
    let buffered = if is_counted { server.outgoing.admit(parts, permit)? } else { BufferedResponse::uncounted(parts) };
    let mut response = HttpResponse::with_body(StatusCode::OK, body(server, buffered));
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    if let Some(encoding) = encoding {
        headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static(encoding.name()));
    }
    Ok(response)
}

fn body(server: &EntryPoint, buffered: BufferedResponse) -> BoxBody {
    let size = buffered.size();
    if size <= MAX_JOINED_BYTES {
        BoxBody::new(buffered.into_bytes())
    } else if server.is_mounted && size > CHUNK_BYTES {
        BoxBody::new(SizedStream::new(size as u64, buffered.into_chunks(server.options.client_timeout, ())))
    } else {
        // The server's own listener closes the connection of a client that stalls, which frees the parts.
        let parts = futures_util::stream::iter(buffered.into_parts().map(Ok::<_, Infallible>));
        BoxBody::new(SizedStream::new(size as u64, parts))
    }
}

/// Most clients list several encodings by default, and get a small body uncompressed. A client that lists exactly one
/// encoding has asked for it deliberately, and always gets it.
fn choose_encoding(request: &HttpRequest, size: usize) -> Option<ContentEncoding> {
    let accepted = request.headers().get(header::ACCEPT_ENCODING)?.to_str().ok()?;
    if size < MIN_COMPRESSED_BYTES && accepted.contains(',') {
        return None;
    }
    [ContentEncoding::Gzip, ContentEncoding::Deflate].into_iter().find(|encoding| encoding.is_accepted_by(accepted))
}
