//! Finds faces with UltraFace, and draws a box around each:
//! `cargo run --release --example detect -- version-RFB-320.onnx photo.jpg faces.png`.
//!
//! The model is from <https://github.com/Linzaer/Ultra-Light-Fast-Generic-Face-Detector-1MB>.

use std::error::Error;

use image::{Rgb, RgbImage};
use vkserve::{Engine, Letterbox, ModelSpec, Picture, Tensor};

/// The size of the model's input.
const FRAME_WIDTH: usize = 320;
const FRAME_HEIGHT: usize = 240;
const MIN_SCORE: f32 = 0.7;
/// Two boxes that share more of their area than this show one face.
const MAX_OVERLAP: f32 = 0.3;

/// A box's left, top, right and bottom.
type Corners = [f32; 4];

fn main() -> Result<(), Box<dyn Error>> {
    let [_, model, source, destination] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: detect MODEL.onnx IMAGE OUTPUT".into());
    };
    let mut photo = image::open(source)?.into_rgb8();
    let width = photo.width() as usize;
    let height = photo.height() as usize;

    // The model takes bytes of any size; its device letterboxes and normalises them.
    let engine = Engine::builder().start()?;
    let picture = Picture::new().size(FRAME_WIDTH, FRAME_HEIGHT).letterbox(127).mean([127.0]).scale([1.0 / 128.0]);
    let detector = engine.load("faces", ModelSpec::file(model).picture("input", picture)).wait()?;
    let outputs = detector.infer([("input", Tensor::new([1, height, width, 3], photo.to_vec())?)]).wait()?;

    // Each candidate has a score for the background and one for a face, and corners as fractions of the frame.
    let scores = outputs["scores"].as_slice::<f32>()?.as_chunks().0.iter().map(|&[_, face]| face);
    let letterbox = Letterbox::new((width, height), (FRAME_WIDTH, FRAME_HEIGHT));
    let in_photo = |x: f32, y: f32| letterbox.to_picture(x * FRAME_WIDTH as f32, y * FRAME_HEIGHT as f32);
    let boxes = outputs["boxes"].as_slice::<f32>()?.as_chunks().0.iter().map(|&[left, top, right, bottom]| {
        let (left, top) = in_photo(left, top);
        let (right, bottom) = in_photo(right, bottom);
        [left, top, right, bottom]
    });

    let candidates = scores.zip(boxes).filter(|&(score, _)| score >= MIN_SCORE).collect();
    for (score, corners) in non_maximum_suppression(candidates) {
        println!("a face at {corners:.0?}, with a score of {score:.3}");
        draw(&mut photo, corners);
    }
    Ok(photo.save(destination)?)
}

/// Of the boxes that overlap, keeps the one with the highest score.
fn non_maximum_suppression(mut candidates: Vec<(f32, Corners)>) -> Vec<(f32, Corners)> {
    candidates.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut kept = Vec::new();
    for (score, corners) in candidates {
        if kept.iter().all(|&(_, better)| intersection_over_union(corners, better) <= MAX_OVERLAP) {
            kept.push((score, corners));
        }
    }
    kept
}

fn intersection_over_union(a: Corners, b: Corners) -> f32 {
    let area = |[left, top, right, bottom]: Corners| (right - left).max(0.0) * (bottom - top).max(0.0);
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    shared / (area(a) + area(b) - shared)
}

fn draw(photo: &mut RgbImage, corners: Corners) {
    let [left, top, right, bottom] = corners.map(|at| at.round() as u32);
    let stroke = photo.width().max(photo.height()).div_ceil(256);
    for y in top..bottom.min(photo.height()) {
        for x in left..right.min(photo.width()) {
            if (x - left).min(y - top).min(right - 1 - x).min(bottom - 1 - y) < stroke {
                photo.put_pixel(x, y, Rgb([0, 255, 0]));
            }
        }
    }
}
