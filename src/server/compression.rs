//! gzip and deflate for HTTP and gRPC bodies, with a guard against decompression bombs.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use flate2::write::{GzEncoder, ZlibEncoder};
use prost::bytes::Bytes;

use super::api_error::{Result, api_error, require};
use super::memory_limit::MemoryPermit;
use super::offload::run_cpu_work;
use crate::protocol::total_len;

/// The limits are checked each time that this many bytes have been decompressed.
const CHECK_INTERVAL_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub enum ContentEncoding {
    Gzip,
    /// Deflate inside zlib's header and checksum.
    Deflate,
}

impl ContentEncoding {
    /// Parses `Content-Encoding` or `grpc-encoding`. Returns `None` for a body that is not compressed.
    pub fn from_header(header: Option<&[u8]>) -> Result<Option<Self>> {
        match &*header.unwrap_or_default().to_ascii_lowercase() {
            b"identity" | b"" => Ok(None),
            b"gzip" | b"x-gzip" => Ok(Some(Self::Gzip)),
            b"deflate" => Ok(Some(Self::Deflate)),
            other => {
                let other = other.escape_ascii();
                Err(api_error!(UnsupportedEncoding, "the encoding \"{other}\" is neither gzip nor deflate"))
            }
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
        }
    }

    /// Tells whether an `Accept-Encoding` header, such as `gzip;q=0.5, deflate`, allows this encoding.
    pub fn is_accepted_by(self, header: &str) -> bool {
        header.split(',').any(|item| {
            let (name, weight) = item.split_once(';').unwrap_or((item, "q=1"));
            let is_refused = weight.trim().trim_start_matches("q=").parse() == Ok(0.0);
            name.trim().eq_ignore_ascii_case(self.name()) && !is_refused
        })
    }

    /// Decompresses to at most `limit` bytes, and grows `permit` by their number.
    pub async fn decompress(
        self,
        compressed: Bytes,
        limit: usize,
        mut permit: MemoryPermit,
    ) -> Result<(Bytes, MemoryPermit)> {
        // One byte may decompress to a thousand, so even a small body can be much work.
        let cost = compressed.len().saturating_mul(256);
        run_cpu_work(cost, move || self.inflate(&compressed, limit, &mut permit).map(|bytes| (bytes, permit))).await?
    }

    /// Compresses the concatenation of `parts`. The `permit` that counts them is held until they have been freed.
    pub async fn compress(self, parts: Vec<Bytes>, permit: MemoryPermit) -> Result<(Bytes, MemoryPermit)> {
        let cost = 4 * total_len(&parts);
        let (compressed, permit) = run_cpu_work(cost, move || (self.deflate(&parts), permit)).await?;
        Ok((compressed.map_err(|error| api_error!(Internal, "cannot compress: {error}"))?.into(), permit))
    }

    fn deflate(self, parts: &[Bytes]) -> io::Result<Vec<u8>> {
        let write_parts = |encoder: &mut dyn Write| parts.iter().try_for_each(|part| encoder.write_all(part));
        match self {
            Self::Gzip => {
                let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
                write_parts(&mut encoder)?;
                encoder.finish()
            }
            Self::Deflate => {
                let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
                write_parts(&mut encoder)?;
                encoder.finish()
            }
        }
    }

    fn inflate(self, compressed: &[u8], limit: usize, permit: &mut MemoryPermit) -> Result<Bytes> {
        let decoder: &mut dyn Read = match self {
            Self::Gzip => &mut MultiGzDecoder::new(compressed),
            Self::Deflate => &mut ZlibDecoder::new(compressed),
        };
        let mut bytes = Vec::new();
        loop {
            let count = Read::take(&mut *decoder, CHECK_INTERVAL_BYTES as u64).read_to_end(&mut bytes);
            let count = count.map_err(|error| api_error!(Invalid, "the body cannot be decompressed: {error}"))?;
            require!(bytes.len() <= limit, TooLarge, "the decompressed body is over the limit of {limit} bytes");
            permit.grow(count)?;
            if count < CHECK_INTERVAL_BYTES {
                return Ok(bytes.into());
            }
        }
    }
}
