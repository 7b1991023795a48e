//! Reads transformers' `preprocessor_config.json`, and makes the graph that prepares a picture for the model.
//!
//! That graph runs on the host, so the model keeps its input of floats, and pictures of all sizes share a batch.

use super::adapt::add_picture_input;
use super::builder::Builder;
use super::folder::{ModelFolder, Settings};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};
use crate::graph::{Evaluator, Graph, ResizeFilter};
use crate::optimize::optimize;
use crate::options::Picture;
use crate::signature::TensorInfo;

const FILE: &str = "preprocessor_config.json";
/// Pillow's numbers for its filters.
const BILINEAR: u8 = 2;
const BICUBIC: u8 = 3;

/// Each class of processor that is known, with its default filter, and whether it takes a plain number as `size` to mean
/// the shorter side. Other classes may do more than their settings show.
const CLASSES: &[(&str, u8, bool)] = &[
    ("Beit", BICUBIC, false),
    ("Bit", BICUBIC, true),
    ("CLIP", BICUBIC, true),
    ("ChineseCLIP", BICUBIC, true),
    ("ConvNext", BICUBIC, true),
    ("DeiT", BICUBIC, false),
    ("MobileNetV1", BILINEAR, true),
    ("MobileNetV2", BILINEAR, true),
    ("Segformer", BILINEAR, false),
    ("Siglip", BICUBIC, false),
    ("ViT", BILINEAR, false),
];

/// The graph that turns a `u8` picture into the model's `input`. The error says why there is none.
pub fn preprocessing_graph(folder: ModelFolder, input: &TensorInfo, evaluate: Evaluator) -> Result<Graph> {
    ensure!(folder.has(FILE), Unsupported, "it has no `picture` option, and no {FILE} beside it");
    let picture = read_picture(&folder.settings(FILE)?)?;
    let b = Builder::new(evaluate);
    b.add_output(input.name(), add_picture_input(&b, input, &picture).map_err(|error| error.context(FILE))?);
    optimize(b.finish(), evaluate)
}

fn read_picture(settings: &Settings) -> Result<Picture> {
    let class = settings.get_or("image_processor_type", settings.get_or("feature_extractor_type", String::new())?)?;
    let family = class.split("ImageProcessor").next().unwrap_or_default().trim_end_matches("FeatureExtractor");
    let Some(&(_, usual_filter, size_is_shorter_side)) = CLASSES.iter().find(|(known, ..)| *known == family) else {
        bail!(Unsupported, "{FILE}: the processor {class:?} is not supported; give the model a `picture` option");
    };
    settings.allow_only("do_pad", false)?;
    let filter = match settings.get_or("resample", usual_filter)? {
        BILINEAR => ResizeFilter::PillowBilinear,
        BICUBIC => ResizeFilter::PillowBicubic,
        _ => return Err(settings.unsupported("resample")),
    };
    let picture = resize(Picture::new().filter(filter), settings, family, size_is_shorter_side)?;

    let factor =
        if settings.get_or("do_rescale", true)? { settings.get_or("rescale_factor", 1.0 / 255.0)? } else { 1.0 };
    if !settings.get_or("do_normalize", true)? {
        return Ok(picture.scale([factor as f32]));
    }
    let per_channel = |key: &str, convert: &dyn Fn(f64) -> f64| -> Result<Vec<f32>> {
        let values = settings.require::<Vec<f64>>(key).or_else(|_| settings.require(key).map(|value| vec![value]))?;
        Ok(values.into_iter().map(|value| convert(value) as f32).collect_small())
    };
    let mean = per_channel("image_mean", &|mean| mean / factor)?;
    Ok(picture.mean(mean).scale(per_channel("image_std", &|deviation| factor / deviation)?))
}

fn resize(picture: Picture, settings: &Settings, family: &str, size_is_shorter_side: bool) -> Result<Picture> {
    settings.allow_only("do_resize", true)?;
    settings.allow_only("size/longest_edge", serde_json::Value::Null)?;
    let width_and_height = |key: &str| match settings.get::<usize>(key) {
        Ok(Some(side)) => Ok((side, side)),
        _ => Ok((settings.require(&format!("{key}/width"))?, settings.require(&format!("{key}/height"))?)),
    };
    let plain_size = settings.get::<usize>("size").ok().flatten().filter(|_| size_is_shorter_side);
    let shorter_side = settings.get("size/shortest_edge")?.or(plain_size);
    let crops = settings.get_or("do_center_crop", size_is_shorter_side)?;
    match shorter_side {
        Some(side @ 384..) if family == "ConvNext" => Ok(picture.size(side, side)),
        Some(side) if family == "ConvNext" => {
            Ok(picture.size(side, side).center_crop((side as f64 / settings.get_or("crop_pct", 0.875)?) as usize))
        }
        Some(side) if crops => width_and_height("crop_size").map(|(w, h)| picture.size(w, h).center_crop(side)),
        Some(_) => Err(settings.unsupported("do_center_crop")),
        None => {
            let size = width_and_height("size")?;
            if crops && width_and_height("crop_size")? != size {
                return Err(settings.unsupported("crop_size"));
            }
            Ok(picture.size(size.0, size.1))
        }
    }
}
