//! Detection post-processing: YOLO box decoding and multiclass non-maximum suppression (NMS).

use super::lowering::Lowering::Many;
use super::lowering::{OperatorTable, single_tensors};
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::paddle::node::PaddleNode;
use crate::format::paddle::scope::TensorLists;
use crate::graph::{Binary, Op, Reduction, Unary, ValueId};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: OperatorTable = &[
    (
        "multiclass_nms3/multiclass_nms|multiclass_nms2|multiclass_nms3",
        "BBoxes Scores > Out Index NmsRoisNum",
        Many(multiclass_nms),
    ),
    ("yolo_box", "X ImgSize > Boxes Scores", Many(yolo_box)),
];

/// Takes boxes `[N,M,4]` and scores `[N,C,M]`, and has three results. The first has a row of class, score and corners
/// for each kept box, sorted by image and class. The second has each kept box's index among all boxes. The third has
/// the number of kept boxes in each image.
fn multiclass_nms(n: &PaddleNode) -> Result<TensorLists> {
    let [boxes, scores] = n.inputs()?;
    ensure!(n.rank(scores)? == 3, Unsupported, "boxes for each class are not supported");
    let adapts = n.float_or("nms_eta", 1.0)? < 1.0;
    ensure!(!adapts, Unsupported, "a threshold that adapts is not supported");
    let is_background = n.equal(n.iota_along(scores, 1)?, n.int_or("background_label", 0)?)?;
    let mut candidates = n.select(is_background, f32::NEG_INFINITY, scores)?;
    if let most @ 0.. = n.int_or("nms_top_k", -1)? {
        let k = n.min(n.dim(scores, 2)?, most)?;
        let best = n.add_node(Op::TopK { axis: 2, largest: true }, &[Some(candidates), Some(k)])?;
        let none = n.expand(f32::NEG_INFINITY, n.shape(scores)?)?;
        candidates = n.apply(Op::ScatterElements { axis: 2, combine: None }, &[none, best[1], best[0]])?;
    }
    // In pixel coordinates a box includes its far corner, so it is one pixel larger.
    let extra = if n.flag("normalized", true)? { 0.0 } else { 1.0 };
    let areas = n.add(boxes, n.constant(Tensor::vector(vec![0_f32, 0.0, extra, extra])))?;
    let iou_threshold = n.literal(n.float_or("nms_threshold", 0.3)?);
    let score_threshold = n.literal(n.float_or("score_threshold", 0.0)?);
    let inputs = [areas, candidates, n.dim(scores, 2)?, iou_threshold, score_threshold];
    // Each row of `kept` holds an image, a class and a box index.
    let mut kept = n.apply(Op::NonMaxSuppression { centered_boxes: false }, &inputs)?;
    if let most @ 0.. = n.int_or("keep_top_k", -1)? {
        kept = top_k_per_image(n, scores, kept, most)?;
    }

    let classes = n.cast(n.gather(kept, 1, [1])?, DType::F32)?;
    let kept_scores = n.unsqueeze(scores_of(n, scores, kept)?, [1])?;
    let corners = n.apply(Op::GatherNd { batch_axes: 0 }, &[boxes, n.gather(kept, 1, [0, 2])?])?;
    let rows = n.concat(1, &[classes, kept_scores, corners])?;
    let image_starts = n.mul(n.gather(kept, 1, [0])?, n.dim(boxes, 1)?)?;
    let indices = n.add(image_starts, n.gather(kept, 1, [2])?)?;
    let counts = n.reduce(Reduction::Sum, one_hot_images(n, scores, kept)?, [0], false)?;
    single_tensors(&[rows, n.cast(indices, DType::I32)?, counts])
}

fn scores_of(n: &PaddleNode, scores: ValueId, kept: ValueId) -> Result<ValueId> {
    n.apply(Op::GatherNd { batch_axes: 0 }, &[scores, kept])
}

/// A matrix with a 1 for each row of `kept`, in the column of its image.
fn one_hot_images(n: &PaddleNode, scores: ValueId, kept: ValueId) -> Result<ValueId> {
    let images = n.iota(n.dim(scores, 0)?)?;
    n.cast(n.equal(n.gather(kept, 1, [0])?, images)?, DType::I32)
}

/// Keeps the `k` rows with the highest scores in each image, in their original order.
fn top_k_per_image(n: &PaddleNode, scores: ValueId, kept: ValueId, k: i64) -> Result<ValueId> {
    let inputs = [Some(scores_of(n, scores, kept)?), Some(n.dim(kept, 0)?)];
    let order = n.add_node(Op::TopK { axis: 0, largest: true }, &inputs)?[1];
    let images = one_hot_images(n, scores, n.gather(kept, 0, order)?)?;
    let counts = n.apply(Op::CumSum { exclusive: true, reverse: false }, &[images, n.literal(0)])?;
    let ranks = n.reduce(Reduction::Sum, n.mul(counts, images)?, [1], false)?;
    let ranks = n.cast(ranks, DType::I64)?;
    let ranks = n.apply(Op::ScatterElements { axis: 0, combine: None }, &[ranks, order, ranks])?;
    let best = n.apply(Op::NonZero, &[n.less(ranks, k)?])?;
    n.gather(kept, 0, n.squeeze(best, [0])?)
}

/// Takes a head `[N, anchors * (5 + classes), H, W]`, and the height and width of each image. Returns box corners in
/// pixels, and class scores. Both are 0 for a box below the confidence threshold.
fn yolo_box(n: &PaddleNode) -> Result<TensorLists> {
    let [mut x, image_sizes] = n.inputs()?;
    let anchors = n.floats("anchors")?;
    let as_float = |x| n.cast(x, DType::F32);
    let count = anchors.len() as i64 / 2;
    let classes = n.positive("class_num", 1)?;
    let batch = n.dim(x, 0)?;
    let cells = n.count_elements(x, 2, END)?;
    let by_anchor = |x, width: i64| n.move_axis(n.reshape_to(x, &[batch, n.literal([count, width]), cells])?, 2, 3);
    let iou_factor = n.float_or("iou_aware_factor", 0.5)?;
    let mut iou = None;
    let height = n.dim(x, 2)?;
    let width = n.dim(x, 3)?;
    if n.flag("iou_aware", false)? {
        iou = Some(n.unary(Unary::Sigmoid, by_anchor(n.slice(x, 1, [0], [count])?, 1)?)?);
        x = n.slice(x, 1, [count], [END])?;
    }
    let x = by_anchor(x, 5 + classes)?;
    let part = |function, start: i64, end: i64| n.unary(function, n.slice(x, 3, [start], [end])?);
    let mut confidence = part(Unary::Sigmoid, 4, 5)?;
    if let Some(iou) = iou {
        confidence =
            n.mul(n.binary(Binary::Pow, confidence, 1.0 - iou_factor)?, n.binary(Binary::Pow, iou, iou_factor)?)?;
    }

    // From here on the last axis holds (x, y) pairs, as fractions of the image.
    let cell = n.iota(cells)?;
    let grid = as_float(n.concat(0, &[width, height])?)?;
    let column = n.binary(Binary::Mod, cell, width)?;
    let row = n.div(cell, width)?;
    let cell_corners = as_float(n.stack(1, &[column, row])?)?;
    let scale = n.float_or("scale_x_y", 1.0)?;
    let offsets = n.add(n.mul(part(Unary::Sigmoid, 0, 2)?, scale)?, (1.0 - scale) / 2.0)?;
    let centres = n.div(n.add(cell_corners, offsets)?, grid)?;
    let anchors = n.reshape(n.constant(Tensor::vector(anchors)), [count, 1, 2])?;
    let twice_the_input = n.mul(grid, 2.0 * n.positive("downsample_ratio", 32)? as f32)?;
    let half_sizes = n.div(n.mul(part(Unary::Exp, 2, 4)?, anchors)?, twice_the_input)?;
    let pixels = n.unsqueeze(as_float(n.gather(image_sizes, 1, [1, 0])?)?, [1, 2])?;
    let mut low = n.mul(n.sub(centres, half_sizes)?, pixels)?;
    let mut high = n.mul(n.add(centres, half_sizes)?, pixels)?;
    if n.flag("clip_bbox", true)? {
        low = n.max(low, 0.0)?;
        high = n.min(high, n.sub(pixels, 1.0)?)?;
    }
    let is_unlikely = n.less(confidence, n.float_or("conf_thresh", 0.01)?)?;
    let listed = |x, width: i64| n.reshape(n.select(is_unlikely, 0.0, x)?, [0, -1, width]);
    let boxes = listed(n.concat(3, &[low, high])?, 4)?;
    let scores = listed(n.mul(confidence, part(Unary::Sigmoid, 5, END)?)?, classes)?;
    single_tensors(&[boxes, scores])
}
