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
use crate::server::front::Front;
use crate::server::observe;
use crate::server::room::Room;
use crate::server::unread::{CHUNK, Unread};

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

pub async fn metrics(front: &Front, request: &HttpRequest, text: String) -> Result<HttpResponse> {
    content(front, request, "text/plain; version=0.0.4; charset=utf-8", vec![text.into()], None).await
}

/// A body of `parts`, compressed if the request asks for that. With a `room` it counts as an unread answer.
pub async fn content(
    front: &Front,
    request: &HttpRequest,
    kind: &'static str,
    mut parts: Vec<Bytes>,
    mut room: Option<Room>,
) -> Result<HttpResponse> {
    let size = parts.iter().map(Bytes::len).sum();
    let encoding = encoding(request, size);
    if let Some(encoding) = encoding {
        let packed;
        (packed, room) = compute(4 * size, move || (encoding.pack(&parts), room)).await?;
        parts = vec![packed.map_err(|failure| failure!(Internal, "cannot compress: {failure}"))?.into()];
    }
    let answer = match room {
        Some(room) => front.outgoing.count(parts, room)?,
        None => Unread::uncounted(parts),
    };
    let body = body(front, answer);
    let mut response = HttpResponse::with_body(StatusCode::OK, body);
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    if let Some(encoding) = encoding {
        headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static(encoding.name()));
    }
    Ok(response)
}

fn body(front: &Front, answer: Unread) -> BoxBody {
    let size = answer.size();
    if size <= JOINED {
        BoxBody::new(answer.into_bytes())
    } else if front.is_mounted && size > CHUNK {
        BoxBody::new(SizedStream::new(size as u64, answer.deliver(front.settings.client_timeout, ())))
    } else {
        // The server's own listener closes the connection of a client that stalls, which frees the parts.
        let parts = futures_util::stream::iter(answer.into_parts().map(Ok::<_, Infallible>));
        BoxBody::new(SizedStream::new(size as u64, parts))
    }
}

/// Most clients list several encodings whatever they need. One that names a single one means it.
fn encoding(request: &HttpRequest, size: usize) -> Option<Encoding> {
    let list = request.headers().get(header::ACCEPT_ENCODING)?.to_str().ok()?;
    let is_meant = size >= WORTH_COMPRESSING || !list.contains(',');
    [Encoding::Gzip, Encoding::Deflate].into_iter().find(|encoding| is_meant && encoding.is_in(list))
}
