//! An HTTP request's body: its `Content-Length` and its `Content-Encoding`.

use actix_web::HttpRequest;
use actix_web::dev::Payload;
use actix_web::http::header::{self, AsHeaderName};

use crate::server::api_error::{Result, api_error, require};
use crate::server::body_reader::BodyReader;
use crate::server::compression::ContentEncoding;

pub type RequestBody = BodyReader<Payload>;

/// Checks the size that the request announces, and decompresses the body if it is compressed.
pub async fn prepare(request: &HttpRequest, body: &mut RequestBody) -> Result<()> {
    let size = size_header(request, header::CONTENT_LENGTH, "Content-Length")?.unwrap_or(0);
    let limit = body.limit;
    require!(size <= limit, TooLarge, "the body has {size} bytes, and the limit is {limit}");
    match ContentEncoding::from_header(request.headers().get(header::CONTENT_ENCODING).map(|name| name.as_bytes()))? {
        Some(encoding) => body.decompress(encoding).await,
        None => Ok(()),
    }
}

/// Parses a header whose value is a number of bytes. `name` is how an error spells the header.
pub fn size_header(request: &HttpRequest, header: impl AsHeaderName, name: &str) -> Result<Option<usize>> {
    let Some(value) = request.headers().get(header) else { return Ok(None) };
    let size = value.to_str().ok().and_then(|text| text.parse().ok());
    size.map(Some).ok_or_else(|| api_error!(Invalid, "{name} must be a number of bytes, not {value:?}"))
}
