//! Doubles an image's size with waifu2x, tile by tile, so that memory does not grow with the image:
//! `cargo run --release --example upscale -- scale2.0x_model.param small.jpg large.png`.
//!
//! The example takes the cunet and upconv7 models of <https://github.com/nihui/waifu2x-ncnn-vulkan>, with the `.bin`
//! beside the `.param`.

use std::collections::VecDeque;
use std::error::Error;

use image::{Rgb, RgbImage};
use vkserve::{Engine, ModelSpec, Picture, Tensor};

const SCALE: u32 = 2;
/// The side of a tile as the model gets it. Every tile has this size, so one plan serves them all.
const TILE: u32 = 156;
/// With this many requests in flight, the device works while the CPU cuts and pastes tiles.
const IN_FLIGHT: usize = 3;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, model, source, destination] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: upscale MODEL.param IMAGE OUTPUT".into());
    };
    let small = image::open(source)?.into_rgb8();
    let mut large = RgbImage::new(small.width() * SCALE, small.height() * SCALE);

    let engine = Engine::builder().start()?;
    let picture = Picture::new().size(TILE as usize, TILE as usize).scale([1.0 / 255.0]);
    let upscaler = engine.load("waifu2x", ModelSpec::file(model).picture("Input1", picture)).wait()?;

    // The model does not pad: it uses up a margin around each tile, so tiles overlap by that much.
    let output = &upscaler.outputs()[0];
    let side = output.shape().and_then(|axes| axes.last()?.size()).ok_or("the output's size is not known")? as u32;
    if !(SCALE..=TILE * SCALE).contains(&side) {
        return Err(format!("the model turns {TILE} pixels into {side}, so it does not double them").into());
    }
    let step = side / SCALE;
    let margin = (TILE - side / SCALE) / 2;

    let starts = |size| (0..size).step_by(step as usize);
    let mut corners = starts(small.height()).flat_map(|top| starts(small.width()).map(move |left| (left, top)));
    let mut pending = VecDeque::new();
    loop {
        for corner in corners.by_ref().take(IN_FLIGHT - pending.len()) {
            pending.push_back((corner, upscaler.infer([("Input1", cut(&small, corner, margin)?)])));
        }
        let Some(((left, top), call)) = pending.pop_front() else { break };
        paste(&mut large, (left * SCALE, top * SCALE), side, call.wait()?[output.name()].as_slice()?);
    }
    let stats = upscaler.stats();
    println!("{}x{} from {} tiles on {}", large.width(), large.height(), stats.requests.succeeded, stats.device_name);
    Ok(large.save(destination)?)
}

/// Cuts out the tile that starts `margin` before a corner. Beyond the image, its edge repeats.
fn cut(image: &RgbImage, (left, top): (u32, u32), margin: u32) -> vkserve::Result<Tensor> {
    let inside = |at: u32, size: u32| at.saturating_sub(margin).min(size - 1);
    let pixel = |x, y| image[(inside(left + x, image.width()), inside(top + y, image.height()))];
    Tensor::new([1, TILE as usize, TILE as usize, 3], RgbImage::from_fn(TILE, TILE, pixel).into_raw())
}

/// Writes as much of `planes`, `[3,side,side]` from 0 to 1, as lies inside the image.
fn paste(image: &mut RgbImage, (left, top): (u32, u32), side: u32, planes: &[f32]) {
    for y in 0..side.min(image.height() - top) {
        for x in 0..side.min(image.width() - left) {
            let byte = |channel: u32| (planes[((channel * side + y) * side + x) as usize] * 255.0).round() as u8;
            image.put_pixel(left + x, top + y, Rgb([0, 1, 2].map(byte)));
        }
    }
}
