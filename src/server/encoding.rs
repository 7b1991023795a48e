//! Compression, which both protocols name alike.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use flate2::write::{GzEncoder, ZlibEncoder};
use prost::bytes::Bytes;

use super::compute::compute;
use super::failure::{Result, failure, require};
use super::room::Room;

/// The limits are checked each time that so many bytes have been decompressed.
const STEP: usize = 256 << 10;

#[derive(Clone, Copy)]
pub enum Encoding {
    Gzip,
    /// With zlib's wrapping.
    Deflate,
}

impl Encoding {
    /// From the header that names a request's encoding.
    pub fn of(header: Option<&[u8]>) -> Result<Option<Self>> {
        match &*header.unwrap_or_default().to_ascii_lowercase() {
            b"identity" | b"" => Ok(None),
            b"gzip" | b"x-gzip" => Ok(Some(Self::Gzip)),
            b"deflate" => Ok(Some(Self::Deflate)),
            other => {
                Err(failure!(WrongEncoding, "the encoding \"{}\" is neither gzip nor deflate", other.escape_ascii()))
            }
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
        }
    }

    /// Whether a client takes it, by its `list` of names with optional weights.
    pub fn is_in(self, list: &str) -> bool {
        list.split(',').map(|item| item.split_once(';').unwrap_or((item, "q=1"))).any(|(name, weight)| {
            name.trim().eq_ignore_ascii_case(self.name()) && weight.trim().trim_start_matches("q=").parse() != Ok(0.0)
        })
    }

    /// `room` grows by what comes out, of which there may be `limit` bytes.
    pub async fn unpack(self, packed: Bytes, limit: usize, mut room: Room) -> Result<(Bytes, Room)> {
        // A byte may unpack to a thousand.
        let effort = packed.len().saturating_mul(256);
        compute(effort, move || self.inflate(&packed, limit, &mut room).map(|bytes| (bytes, room))).await?
    }

    pub fn pack(self, parts: &[Bytes]) -> io::Result<Vec<u8>> {
        fn feed<W: Write>(mut encoder: W, parts: &[Bytes]) -> io::Result<W> {
            parts.iter().try_for_each(|part| encoder.write_all(part)).map(|()| encoder)
        }
        match self {
            Self::Gzip => feed(GzEncoder::new(Vec::new(), Compression::fast()), parts)?.finish(),
            Self::Deflate => feed(ZlibEncoder::new(Vec::new(), Compression::fast()), parts)?.finish(),
        }
    }

    fn inflate(self, packed: &[u8], limit: usize, room: &mut Room) -> Result<Bytes> {
        let decoder: &mut dyn Read = match self {
            Self::Gzip => &mut MultiGzDecoder::new(packed),
            Self::Deflate => &mut ZlibDecoder::new(packed),
        };
        let mut bytes = Vec::new();
        loop {
            let count = Read::take(&mut *decoder, STEP as u64).read_to_end(&mut bytes);
            let count = count.map_err(|failure| failure!(Invalid, "the body cannot be decompressed: {failure}"))?;
            require!(bytes.len() <= limit, TooLarge, "the decompressed body is over the limit of {limit} bytes");
            room.grow(count)?;
            if count < STEP {
                return Ok(bytes.into());
            }
        }
    }
}
