//! A request's body, and the headers that describe it.

use actix_web::HttpRequest;
use actix_web::dev::Payload;
use actix_web::http::header::{self, AsHeaderName};

use crate::server::encoding::Encoding;
use crate::server::failure::{Result, failure, require};
use crate::server::intake::Intake;

pub type Body = Intake<Payload>;

/// Checks the size that the request announces, and decompresses the body if it has to.
pub async fn open(request: &HttpRequest, body: &mut Body) -> Result<()> {
    let size = number(request, header::CONTENT_LENGTH, "Content-Length")?.unwrap_or(0);
    let limit = body.limit;
    require!(size <= limit, TooLarge, "the body has {size} bytes, and the limit is {limit}");
    match Encoding::of(request.headers().get(header::CONTENT_ENCODING).map(|name| name.as_bytes()))? {
        Some(encoding) => body.unpack(encoding).await,
        None => Ok(()),
    }
}

/// The value of a header that holds a size.
pub fn number(request: &HttpRequest, header: impl AsHeaderName, name: &str) -> Result<Option<usize>> {
    let Some(value) = request.headers().get(header) else { return Ok(None) };
    let number = value.to_str().ok().and_then(|text| text.parse().ok());
    number.map(Some).ok_or_else(|| failure!(Invalid, "{name} must be a number of bytes, not {value:?}"))
}
