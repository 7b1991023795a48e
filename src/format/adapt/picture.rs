//! From `u8` pictures of any size to what a model's input expects.
//!
//! Sizes are integer arithmetic on the picture's shape, which the planner works out once for each shape.

use crate::error::{Result, bail, ensure};
use crate::format::builder::Builder;
use crate::format::limits;
use crate::graph::{Binary, Op, PadMode, ResizeFilter, ValueId};
use crate::options::{CropRounding, Picture};
use crate::signature::{Axis, TensorInfo};
use crate::tensor::{DType, Tensor};

/// Keeps the arithmetic on sizes from overflowing.
const MAX_SHORTER_SIDE: usize = 1 << 16;

/// Adds an input for pictures, and returns the value that stands for the model's own input `info`.
pub fn add_input(b: &Builder, info: &TensorInfo, picture: &Picture) -> Result<ValueId> {
    ensure!(info.dtype().is_float(), InvalidInput, "it does not hold floats");
    let unknown = [const { Axis::Dynamic(None) }; 4];
    let (batch, channel, height, width) = match info.shape().unwrap_or(&unknown) {
        [batch, height, width, channel] if picture.channels_last => (batch, channel, height, width),
        [batch, channel, height, width] => (batch, channel, height, width),
        axes => bail!(InvalidInput, "it has {} axes, not 4", axes.len()),
    };
    let channels = count_channels(channel, picture)?;
    let frame = choose_frame([height.size(), width.size()], picture)?;
    limits::check_tensor(DType::F32, &[frame[0].unwrap_or(1), frame[1].unwrap_or(1), channels])?;

    let free = |name: &str| Axis::Dynamic(Some(name.into()));
    let axes = vec![batch.clone(), free("height"), free("width"), Axis::Fixed(channels)];
    b.name_nodes(&format!("picture for {}", info.name()));
    let pixels = b.add_input(TensorInfo::new(info.name(), DType::U8, Some(axes)))?;
    let mut x = fit(b, pixels, frame, picture)?;
    if picture.swap_red_and_blue {
        x = b.gather(x, 3, [2, 1, 0, 3][..channels].to_vec())?;
    }
    // The optimiser drops a mean of 0 and a scale of 1.
    let [mean, scale] = [&picture.mean, &picture.scale].map(|numbers| b.constant(Tensor::vector(numbers.clone())));
    x = b.mul(b.sub(x, mean)?, scale)?;
    b.cast(if picture.channels_last { x } else { b.move_axis(x, 3, 1)? }, info.dtype())
}

/// The model's number of channels. Where it leaves that open, as many as the mean or the scale has, or else 3.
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

/// The height and width that the model sees, given those that it fixes. `None` leaves a side as the picture has it.
fn choose_frame(fixed: [Option<usize>; 2], picture: &Picture) -> Result<[Option<usize>; 2]> {
    let Some((width, height)) = picture.size else { return Ok(fixed) };
    for (name, asked, fixed) in [("height", height, fixed[0]), ("width", width, fixed[1])] {
        let fixed = fixed.unwrap_or(asked);
        ensure!(asked > 0, InvalidInput, "the {name} must be at least 1");
        ensure!(asked == fixed, InvalidInput, "its {name} is fixed at {fixed}, not {asked}");
    }
    Ok([Some(height), Some(width)])
}

/// Brings the bytes `x` to the height and width of `frame`, as floats.
fn fit(b: &Builder, x: ValueId, frame: [Option<usize>; 2], picture: &Picture) -> Result<ValueId> {
    let has_stray_rounding = picture.crop_rounding.is_some() && picture.shorter_side.is_none();
    ensure!(!has_stray_rounding, InvalidInput, "`crop_rounding` needs a `center_crop`");
    match (picture.letterbox_grey, picture.shorter_side, frame) {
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
            let side =
                |size: Option<usize>, axis| size.map_or_else(|| b.dim(x, axis), |size| Ok(b.value([size as i64])));
            resize(b, x, picture.filter, b.concat(0, &[side(height, 1)?, side(width, 2)?])?)
        }
    }
}

/// `sizes` holds a height and a width.
fn resize(b: &Builder, x: ValueId, filter: ResizeFilter, sizes: ValueId) -> Result<ValueId> {
    resize_and_crop(b, x, filter, sizes, b.value([0, 0]), sizes)
}

fn resize_and_crop(
    b: &Builder,
    x: ValueId,
    filter: ResizeFilter,
    sizes: ValueId,
    starts: ValueId,
    counts: ValueId,
) -> Result<ValueId> {
    let resized = b.apply(Op::ResizePicture(filter), &[b.cast(x, filter.dtype())?, sizes, starts, counts])?;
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
    let frame = b.value([height as i64, width as i64]);
    let shape = b.shape(x)?;
    let sides = b.gather(shape, 0, [1, 2])?;
    // The two maxima let an empty picture reach the resizing, which refuses it by its shape.
    let shorter = b.max(b.min(sides, b.gather(shape, 0, [2, 1])?)?, 1)?;
    let sizes = b.max(b.div(b.mul(sides, shorter_side)?, shorter)?, shorter_side)?;
    let excess = b.sub(sizes, frame)?;
    let rounded_down = b.div(excess, 2)?;
    let starts = match picture.crop_rounding.unwrap_or_default() {
        CropRounding::Transformers => rounded_down,
        CropRounding::Torchvision => b.div(b.add(excess, b.binary(Binary::Rem, rounded_down, 2)?)?, 2)?,
    };
    resize_and_crop(b, x, picture.filter, sizes, starts, frame)
}

/// The arithmetic of [`Letterbox::new`](crate::Letterbox::new), on both sides at once.
fn letterbox(b: &Builder, x: ValueId, filter: ResizeFilter, height: i64, width: i64, grey: u8) -> Result<ValueId> {
    let shape = b.shape(x)?;
    let sides = b.gather(shape, 0, [1, 2])?;
    let others = b.max(b.gather(shape, 0, [2, 1])?, 1)?;
    let scaled = b.div(b.add(b.mul(sides, [width, height])?, b.div(others, 2)?)?, others)?;
    let fitted = b.min(b.max(scaled, 1)?, [height, width])?;
    let bars = b.sub([height, width], fitted)?;
    let before = b.div(bars, 2)?;
    let pads = b.concat(0, &[before, b.sub(bars, before)?])?;
    let inputs = [resize(b, x, filter, fitted)?, pads, b.value(f32::from(grey)), b.value([1, 2])];
    // The shape rules cannot see that the picture and its bars add up to the frame.
    b.reshape(b.apply(Op::Pad(PadMode::Constant), &inputs)?, [0, height, width, 0])
}
