//! The ends of detectors: decoding boxes, and suppressing those that overlap.

use super::Lowering::Many;
use super::{Table, each};
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::paddle::node::Node;
use crate::format::paddle::signature::Results;
use crate::graph::{Binary, Op, Reduction, Unary};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: Table = &[
    (
        "multiclass_nms3/multiclass_nms|multiclass_nms2|multiclass_nms3",
        "BBoxes Scores > Out Index NmsRoisNum",
        Many(suppress),
    ),
    ("yolo_box", "X ImgSize > Boxes Scores", Many(yolo_box)),
];

/// Takes boxes `[N,M,4]` and scores `[N,C,M]`. Gives a row of class, score and corners for each box that is kept, by
/// image and class. Then come the index of each among all the boxes, and the number that each image has.
fn suppress(n: &Node) -> Result<Results> {
    let [boxes, scores] = n.inputs()?;
    ensure!(n.rank(scores)? == 3, Unsupported, "boxes for each class are not supported");
    let adapts = n.float_or("nms_eta", 1.0)? < 1.0;
    ensure!(!adapts, Unsupported, "a threshold that adapts is not supported");
    let is_background = n.equal(n.positions(scores, 1)?, n.int_or("background_label", 0)?)?;
    let mut candidates = n.select(is_background, f32::NEG_INFINITY, scores)?;
    if let most @ 0.. = n.int_or("nms_top_k", -1)? {
        let best =
            n.node(Op::TopK { axis: 2, largest: true }, &[Some(candidates), Some(n.min(n.dim(scores, 2)?, most)?)])?;
        let none = n.expand(f32::NEG_INFINITY, n.shape(scores)?)?;
        candidates = n.apply(Op::ScatterElements { axis: 2, combine: None }, &[none, best[1], best[0]])?;
    }
    // In pixels, both corners belong to a box.
    let extra = if n.flag("normalized", true)? { 0.0 } else { 1.0 };
    let areas = n.add(boxes, n.constant(Tensor::vector(vec![0_f32, 0.0, extra, extra])))?;
    let overlap = n.value(n.float_or("nms_threshold", 0.3)?);
    let least = n.value(n.float_or("score_threshold", 0.0)?);
    let inputs = [areas, candidates, n.dim(scores, 2)?, overlap, least];
    let mut kept = n.apply(Op::NonMaxSuppression { centered_boxes: false }, &inputs)?;

    let score_of = |rows| n.apply(Op::GatherNd { batch_axes: 0 }, &[scores, rows]);
    // For each row, a 1 in the column of its image.
    let images_of = |rows| n.cast(n.equal(n.gather(rows, 1, [0])?, n.iota(n.dim(scores, 0)?)?)?, DType::I32);
    if let most @ 0.. = n.int_or("keep_top_k", -1)? {
        let order = n.node(Op::TopK { axis: 0, largest: true }, &[Some(score_of(kept)?), Some(n.dim(kept, 0)?)])?[1];
        let images = images_of(n.gather(kept, 0, order)?)?;
        let counts = n.apply(Op::CumSum { exclusive: true, reverse: false }, &[images, n.value(0)])?;
        let ranks = n.cast(n.reduce(Reduction::Sum, n.mul(counts, images)?, [1], false)?, DType::I64)?;
        let ranks = n.apply(Op::ScatterElements { axis: 0, combine: None }, &[ranks, order, ranks])?;
        kept = n.gather(kept, 0, n.squeeze(n.apply(Op::NonZero, &[n.less(ranks, most)?])?, [0])?)?;
    }
    let corners = n.apply(Op::GatherNd { batch_axes: 0 }, &[boxes, n.gather(kept, 1, [0, 2])?])?;
    let rows =
        n.concat(1, &[n.cast(n.gather(kept, 1, [1])?, DType::F32)?, n.unsqueeze(score_of(kept)?, [1])?, corners])?;
    let indices = n.add(n.mul(n.gather(kept, 1, [0])?, n.dim(boxes, 1)?)?, n.gather(kept, 1, [2])?)?;
    each([rows, n.cast(indices, DType::I32)?, n.reduce(Reduction::Sum, images_of(kept)?, [0], false)?])
}

/// Takes a head `[N, anchors * (5 + classes), H, W]`, and the height and width of each picture. Gives corners in its
/// pixels, and scores. Both are 0 for a box that is too unlikely.
fn yolo_box(n: &Node) -> Result<Results> {
    let [mut x, pictures] = n.inputs()?;
    let anchors = n.floats("anchors")?;
    let real = |x| n.cast(x, DType::F32);
    let count = anchors.len() as i64 / 2;
    let classes = n.positive("class_num", 1)?;
    let batch = n.dim(x, 0)?;
    let cells = n.count(x, 2, END)?;
    let by_anchor = |x, width: i64| n.move_axis(n.reshape_to(x, &[batch, n.value([count, width]), cells])?, 2, 3);
    let share = n.float_or("iou_aware_factor", 0.5)?;
    let mut quality = None;
    let height = n.dim(x, 2)?;
    let width = n.dim(x, 3)?;
    if n.flag("iou_aware", false)? {
        quality = Some(n.unary(Unary::Sigmoid, by_anchor(n.slice(x, 1, [0], [count])?, 1)?)?);
        x = n.slice(x, 1, [count], [END])?;
    }
    let x = by_anchor(x, 5 + classes)?;
    let part = |function, start: i64, end: i64| n.unary(function, n.slice(x, 3, [start], [end])?);
    let mut confidence = part(Unary::Sigmoid, 4, 5)?;
    if let Some(quality) = quality {
        confidence = n.mul(n.binary(Binary::Pow, confidence, 1.0 - share)?, n.binary(Binary::Pow, quality, share)?)?;
    }

    // Pairs along the last axis are across and down, as fractions of the picture.
    let cell = n.iota(cells)?;
    let grid = real(n.concat(0, &[width, height])?)?;
    let places = real(n.stack(1, &[n.binary(Binary::Mod, cell, width)?, n.div(cell, width)?])?)?;
    let spread = n.float_or("scale_x_y", 1.0)?;
    let offsets = n.add(n.mul(part(Unary::Sigmoid, 0, 2)?, spread)?, (1.0 - spread) / 2.0)?;
    let centres = n.div(n.add(places, offsets)?, grid)?;
    let anchors = n.reshape(n.constant(Tensor::vector(anchors)), [count, 1, 2])?;
    let twice_the_input = n.mul(grid, 2.0 * n.positive("downsample_ratio", 32)? as f32)?;
    let reaches = n.div(n.mul(part(Unary::Exp, 2, 4)?, anchors)?, twice_the_input)?;
    let pixels = n.unsqueeze(real(n.gather(pictures, 1, [1, 0])?)?, [1, 2])?;
    let mut low = n.mul(n.sub(centres, reaches)?, pixels)?;
    let mut high = n.mul(n.add(centres, reaches)?, pixels)?;
    if n.flag("clip_bbox", true)? {
        low = n.max(low, 0.0)?;
        high = n.min(high, n.sub(pixels, 1.0)?)?;
    }
    let is_unlikely = n.less(confidence, n.float_or("conf_thresh", 0.01)?)?;
    let listed = |x, width: i64| n.reshape(n.select(is_unlikely, 0.0, x)?, [0, -1, width]);
    each([listed(n.concat(3, &[low, high])?, 4)?, listed(n.mul(confidence, part(Unary::Sigmoid, 5, END)?)?, classes)?])
}
