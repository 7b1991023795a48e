//! Image preprocessing in the graph: resize, letterbox or centre crop, and normalisation of `u8` images of any size.
//!
//! Sizes are computed by integer operators on the input's shape, which the planner folds once for each shape.

use crate::error::{Result, bail, ensure};
use crate::format::builder::Builder;
use crate::format::limits;
use crate::graph::{Binary, Op, PadMode, ResizeFilter, ValueId};
use crate::options::{CropRounding, Picture};
use crate::signature::{Axis, TensorInfo};
use crate::tensor::{DType, Tensor};

/// The largest `shorter_side`. The limit keeps the size arithmetic from overflowing.
const MAX_SHORTER_SIDE: usize = 1 << 16;

/// Adds a `u8` image input, and returns the preprocessed value that replaces the model's own input `info`.
pub fn add_input(b: &Builder, info: &TensorInfo, picture: &Picture) -> Result<ValueId> {
    ensure!(info.dtype().is_float(), InvalidInput, "it does not hold floats");
    let unknown = [const { Axis::Dynamic(None) }; 4];
    let (batch, channel, height, width) = match info.shape().unwrap_or(&unknown) {
        [batch, height, width, channel] if picture.channels_last => (batch, channel, height, width),
        [batch, channel, height, width] => (batch, channel, height, width),
        axes => bail!(InvalidInput, "it has {} axes, not 4", axes.len()),
    };
    let channels = count_channels(channel, picture)?;
    let size = target_size([height.size(), width.size()], picture)?;
    let [height, width] = size.map(|side| side.unwrap_or(1));
    limits::check_tensor(DType::F32, &[height, width, channels])?;

    let dynamic = |name: &str| Axis::Dynamic(Some(name.into()));
    let axes = vec![batch.clone(), dynamic("height"), dynamic("width"), Axis::Fixed(channels)];
    b.name_nodes(&format!("picture for {}", info.name()));
    let pixels = b.add_input(TensorInfo::new(info.name(), DType::U8, Some(axes)))?;
    let mut x = fit_to_size(b, pixels, size, picture)?;
    if picture.swap_red_and_blue {
        x = b.gather(x, 3, [2, 1, 0, 3][..channels].to_vec())?;
    }
    // The optimiser drops a mean of 0 and a scale of 1.
    let mean = b.constant(Tensor::vector(picture.mean.clone()));
    let scale = b.constant(Tensor::vector(picture.scale.clone()));
    x = b.mul(b.sub(x, mean)?, scale)?;
    if !picture.channels_last {
        x = b.move_axis(x, 3, 1)?;
    }
    b.cast(x, info.dtype())
}

/// The number of channels: the model's if it fixes one, else the length of `mean` or `scale`, else 3.
fn count_channels(axis: &Axis, picture: &Picture) -> Result<usize> {
    let listed = picture.mean.len().max(picture.scale.len());
    let channels = axis.size().unwrap_or(if listed > 1 { listed } else { 3 });
    ensure!(
        (1..=4).contains(&channels),
        InvalidInput,
        "it would have {channels} channels, and a picture has 1 to 4; `Picture::channels_last` says which axis they are"
    );
    for (name, numbers) in [("mean", &picture.mean), ("scale", &picture.scale)] {
        let count = numbers.len();
        ensure!(
            count == 1 || count == channels,
            InvalidInput,
            "the {name} has {count} numbers for {channels} channels"
        );
        ensure!(numbers.iter().all(|number| number.is_finite()), InvalidInput, "the {name} {numbers:?} is not finite");
    }
    let can_swap = channels >= 3 || !picture.swap_red_and_blue;
    ensure!(can_swap, InvalidInput, "swapping red and blue takes 3 or 4 channels, not {channels}");
    Ok(channels)
}

/// The height and width to resize to, given those that the model fixes. `None` leaves that side unchanged.
fn target_size(fixed: [Option<usize>; 2], picture: &Picture) -> Result<[Option<usize>; 2]> {
    let Some((width, height)) = picture.size else { return Ok(fixed) };
    for (name, asked, fixed) in [("height", height, fixed[0]), ("width", width, fixed[1])] {
        let fixed = fixed.unwrap_or(asked);
        ensure!(asked > 0, InvalidInput, "the {name} must be at least 1");
        ensure!(asked == fixed, InvalidInput, "its {name} is fixed at {fixed}, not {asked}");
    }
    Ok([Some(height), Some(width)])
}

/// Resizes, letterboxes or crops the `u8` image `x` to the height and width in `size`, and returns floats.
fn fit_to_size(b: &Builder, x: ValueId, size: [Option<usize>; 2], picture: &Picture) -> Result<ValueId> {
    let has_stray_rounding = picture.crop_rounding.is_some() && picture.shorter_side.is_none();
    ensure!(!has_stray_rounding, InvalidInput, "`crop_rounding` needs a `center_crop`");
    match (picture.letterbox_grey, picture.shorter_side, size) {
        (Some(_), Some(_), _) => bail!(InvalidInput, "give a letterbox or a centre crop, not both"),
        (Some(grey), None, [Some(height), Some(width)]) => {
            letterbox(b, x, picture.filter, height as i64, width as i64, grey)
        }
        (Some(_), None, _) => {
            bail!(InvalidInput, "a letterbox needs a size, and the model fixes none; give `Picture::size`")
        }
        (None, Some(shorter_side), [Some(height), Some(width)]) => {
            center_crop(b, x, picture, shorter_side, height, width)
        }
        (None, Some(_), _) => {
            bail!(InvalidInput, "a centre crop needs a size, and the model fixes none; give `Picture::size`")
        }
        (None, None, [None, None]) => b.cast(x, DType::F32),
        (None, None, [height, width]) => {
            let side = |size: Option<usize>, axis| match size {
                Some(size) => Ok(b.literal([size as i64])),
                None => b.dim(x, axis),
            };
            let sizes = b.concat(0, &[side(height, 1)?, side(width, 2)?])?;
            resize(b, x, picture.filter, sizes)
        }
    }
}

/// `sizes` holds a height and a width.
fn resize(b: &Builder, x: ValueId, filter: ResizeFilter, sizes: ValueId) -> Result<ValueId> {
    resize_and_crop(b, x, filter, sizes, b.literal([0, 0]), sizes)
}

fn resize_and_crop(
    b: &Builder,
    x: ValueId,
    filter: ResizeFilter,
    sizes: ValueId,
    starts: ValueId,
    counts: ValueId,
) -> Result<ValueId> {
    let pixels = b.cast(x, filter.dtype())?;
    let resized = b.apply(Op::ResizePicture(filter), &[pixels, sizes, starts, counts])?;
    b.cast(resized, DType::F32)
}

fn center_crop(
    b: &Builder,
    x: ValueId,
    picture: &Picture,
    shorter_side: usize,
    height: usize,
    width: usize,
) -> Result<ValueId> {
    ensure!(
        shorter_side >= height.max(width),
        InvalidInput,
        "a centre crop of {width}x{height} needs a shorter side of at least {}, not {shorter_side}",
        height.max(width)
    );
    ensure!(
        shorter_side <= MAX_SHORTER_SIDE,
        InvalidInput,
        "a shorter side of {shorter_side} is over the limit of {MAX_SHORTER_SIDE}"
    );
    let shorter_side = shorter_side as i64;
    let crop = b.literal([height as i64, width as i64]);
    let shape = b.shape(x)?;
    let sides = b.gather(shape, 0, [1, 2])?;
    let swapped_sides = b.gather(shape, 0, [2, 1])?;
    // The two calls of `max` let an empty image reach the resize operator, which rejects its shape.
    let shorter = b.max(b.min(sides, swapped_sides)?, 1)?;
    let scaled = b.div(b.mul(sides, shorter_side)?, shorter)?;
    let sizes = b.max(scaled, shorter_side)?;
    let excess = b.sub(sizes, crop)?;
    let rounded_down = b.div(excess, 2)?;
    let starts = match picture.crop_rounding.unwrap_or_default() {
        CropRounding::Transformers => rounded_down,
        CropRounding::Torchvision => {
            // Rounds half to even.
            let is_odd = b.binary(Binary::Rem, rounded_down, 2)?;
            b.div(b.add(excess, is_odd)?, 2)?
        }
    };
    resize_and_crop(b, x, picture.filter, sizes, starts, crop)
}

/// Letterboxes `x`. The size arithmetic mirrors [`Letterbox::new`](crate::Letterbox::new), for both sides at once.
fn letterbox(b: &Builder, x: ValueId, filter: ResizeFilter, height: i64, width: i64, grey: u8) -> Result<ValueId> {
    let shape = b.shape(x)?;
    let sides = b.gather(shape, 0, [1, 2])?;
    let swapped_sides = b.max(b.gather(shape, 0, [2, 1])?, 1)?;
    let rounding = b.div(swapped_sides, 2)?;
    let numerator = b.add(b.mul(sides, [width, height])?, rounding)?;
    let scaled = b.div(numerator, swapped_sides)?;
    let fitted = b.min(b.max(scaled, 1)?, [height, width])?;
    let bars = b.sub([height, width], fitted)?;
    let before = b.div(bars, 2)?;
    let pads = b.concat(0, &[before, b.sub(bars, before)?])?;
    let inputs = [resize(b, x, filter, fitted)?, pads, b.literal(f32::from(grey)), b.literal([1, 2])];
    let padded = b.apply(Op::Pad(PadMode::Constant), &inputs)?;
    // Shape inference cannot see that the image and its bars add up to the target size, so a reshape states it.
    b.reshape(padded, [0, height, width, 0])
}
