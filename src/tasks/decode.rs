//! Decodes a JPEG, PNG or WebP file to upright pixels.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};

use crate::error::{Error, Result, bail, ensure, error};
use crate::tensor::Tensor;

/// The most pixels of a picture. The header is checked, before any is decoded.
const MAX_PIXELS: u64 = 128_000_000;
/// This is enough for that many pixels with four channels of 16 bits.
const MAX_DECODER_BYTES: u64 = 8 * MAX_PIXELS;

/// Gives `u8` `[1,height,width,channels]`: grey, RGB or RGBA. As in Pillow's `convert`, alpha is dropped and not blended.
pub fn decode(file: &[u8], channels: usize) -> Result<Tensor> {
    let mut reader =
        ImageReader::new(Cursor::new(file)).with_guessed_format().map_err(|error| error!(Io, "{error}"))?;
    let is_known = reader.format().is_some_and(|format| format.reading_enabled());
    ensure!(is_known, InvalidInput, "it is no JPEG, PNG or WebP file; send the file's bytes, and not base64");
    let is_cut = reader.format() == Some(ImageFormat::Jpeg) && !has_jpeg_end(file);
    ensure!(!is_cut, InvalidInput, "it cannot be decoded: the JPEG file is truncated");
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODER_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(unreadable)?;
    let (width, height) = decoder.dimensions();
    let fits = (1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height)));
    ensure!(fits, InvalidInput, "it has {width}x{height} pixels; the limit is {MAX_PIXELS}");
    // A picture whose EXIF data is damaged is still shown by every viewer.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut picture = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
    picture.apply_orientation(orientation);

    let shape = [1, picture.height() as usize, picture.width() as usize, channels];
    let pixels = match channels {
        1 => picture.into_rgb8().pixels().map(|pixel| luma(pixel.0)).collect(),
        3 => picture.into_rgb8().into_raw(),
        4 => picture.into_rgba8().into_raw(),
        _ => bail!(InvalidInput, "a picture's file has no form with {channels} channels"),
    };
    Tensor::new(shape, pixels)
}

/// The decoder fills what a truncated file lacks with grey. The segments before the first scan are skipped, because a
/// thumbnail there has an end of its own.
fn has_jpeg_end(file: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];
    let mut rest = &file[2..];
    while let &[0xff, marker @ 0..=0xfe, high, low, ..] = rest
        && marker != START_OF_SCAN
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).any(|pair| pair == END_OF_IMAGE)
}

/// ITU-R BT.601, as in Pillow and OpenCV. The `image` crate uses other weights.
fn luma(pixel: [u8; 3]) -> u8 {
    let [red, green, blue] = pixel.map(u32::from);
    ((299 * red + 587 * green + 114 * blue + 500) / 1000) as u8
}

fn unreadable(error: ImageError) -> Error {
    error!(InvalidInput, "it cannot be decoded: {error}")
}
