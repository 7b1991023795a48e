//! Tiled execution: runs a network's first layers on a few rows of the image at a time, if the whole would not fit.
//!
//! A tile is a horizontal strip with a halo of extra rows above and below. The layers run on it unchanged, and the rows
//! that saw the padding at its cut edges are cropped away. The results are joined, and the other nodes run on them.

use std::collections::HashMap;

use super::checked::CheckedOp;
use super::context::OpContext;
use super::estimate::MemoryEstimate;
use super::ops::WeightCache;
use super::value::CpuValue;
use crate::collections::sort_by_key;
use crate::collections::{CollectSmall, SortedMap};
use crate::error::{Result, error};
use crate::graph::{Fact, Graph, Node, Op, Reduction, ValueId, reduced_axes};
use crate::tensor::Tensor;

/// The axes of an image `[N,C,H,W]`.
const HEIGHT: usize = 2;
const WIDTH: usize = 3;
/// Deep layers need a wide halo. If tiling all layers does not fit, tiling stops at one of these total strides.
const STRIDE_LIMITS: [usize; 5] = [usize::MAX, 16, 8, 4, 2];

/// Runs some nodes on the given values, and returns the wanted ones.
pub type RunNodes<'a> = &'a mut dyn FnMut(&[usize], HashMap<ValueId, CpuValue>, &[ValueId]) -> Result<Vec<CpuValue>>;

pub struct TilePlan {
    /// The working memory that the tiled run needs at least.
    pub peak_bytes: u64,
    image: ValueId,
    tiled_nodes: Vec<usize>,
    other_nodes: Vec<usize>,
    results: Vec<TiledResult>,
    /// A tile starts at a multiple of this many rows, and ends such a multiple before the image does. Every strided
    /// layer then has the same windows and padding as on the whole image.
    alignment: usize,
    halo: usize,
    /// The rows of a tile without its halo.
    rows: usize,
}

/// How row `j` of a value depends on the image: on the rows within `halo` of row `j * stride`.
#[derive(Clone, Copy)]
struct ReceptiveField {
    stride: usize,
    halo: usize,
}

/// A value of the tiled layers that the other nodes or the caller need.
struct TiledResult {
    value: ValueId,
    stride: usize,
    /// Set if only a global pooling reads the value. Each row is then pooled before the tiles are joined.
    pooling: Option<Reduction>,
}

impl TilePlan {
    /// Finds a tiling under which a run on inputs of these shapes fits in `room` bytes.
    pub fn plan(graph: &Graph, shapes: &[Vec<usize>], room: u64) -> Option<Self> {
        let whole = MemoryEstimate::of_graph(graph, shapes);
        let images = graph.inputs().iter().zip(shapes).filter(|(_, shape)| shape.len() == 4);
        let image = images.map(|(port, _)| port.value).max_by_key(|&image| whole.bytes(image))?;
        STRIDE_LIMITS
            .into_iter()
            .find_map(|limit| Self::of_layers(graph, &whole, image, limit).fit(graph, &whole, room))
    }

    /// Computes the `wanted` values from the graph's inputs.
    pub fn run(
        &self,
        cx: OpContext,
        mut given: HashMap<ValueId, CpuValue>,
        wanted: &[ValueId],
        run_nodes: RunNodes,
    ) -> Result<Vec<CpuValue>> {
        let image = given.get(&self.image).cloned().ok_or_else(|| error!(Internal, "the tiled image was not given"))?;
        let height = image.shape()[HEIGHT];
        let values: Vec<_> = self.results.iter().map(|result| result.value).collect_small();
        let mut pieces = vec![Vec::new(); values.len()];
        for first in (0..height).step_by(self.rows) {
            let start = first.saturating_sub(self.halo);
            let end = height.min(first + self.rows + self.halo + height % self.alignment);
            let mut tile = HashMap::new();
            tile.insert(self.image, image.slice(HEIGHT, start, end - start));
            let outputs = run_nodes(&self.tiled_nodes, tile, &values)?;
            for ((result, output), pieces) in self.results.iter().zip(outputs).zip(&mut pieces) {
                let skipped = (first - start) / result.stride;
                let count = if end == height { output.shape()[HEIGHT] - skipped } else { self.rows / result.stride };
                pieces.push(Some(result.pool_rows(cx, output.slice(HEIGHT, skipped, count))?));
            }
            if end == height {
                break;
            }
        }
        for (value, pieces) in values.into_iter().zip(pieces) {
            given.insert(value, compute(cx, &Op::Concat { axis: HEIGHT as isize }, pieces)?);
        }
        run_nodes(&self.other_nodes, given, wanted)
    }

    /// Finds the layers that can be tiled, up to a stride of `stride_limit`. The size of a tile is left open.
    fn of_layers(graph: &Graph, whole: &MemoryEstimate, image: ValueId, stride_limit: usize) -> Self {
        let mut fields = SortedMap::new();
        fields.insert(image, ReceptiveField { stride: 1, halo: 0 });
        let mut tiled_nodes = Vec::new();
        let mut other_nodes = Vec::new();
        for (index, node) in graph.nodes().iter().enumerate() {
            match receptive_field(graph, whole, &fields, node).filter(|field| field.stride <= stride_limit) {
                Some(field) => {
                    fields.insert(node.outputs[0], field);
                    tiled_nodes.push(index);
                }
                None => other_nodes.push(index),
            }
        }
        fields.remove(&image);

        let results = TiledResult::all(graph, &fields, &other_nodes);

        let alignment = fields.values().fold(1, |alignment, field| common_multiple(alignment, field.stride));
        let halo = fields.values().map(|field| field.halo).max().unwrap_or(0);
        let halo = halo.checked_next_multiple_of(alignment).unwrap_or(usize::MAX);
        Self { peak_bytes: 0, image, tiled_nodes, other_nodes, results, alignment, halo, rows: 0 }
    }

    /// Halves the tiles until they fit. A tile with fewer rows than its halo would repeat too much work.
    fn fit(mut self, graph: &Graph, whole: &MemoryEstimate, room: u64) -> Option<Self> {
        let mut given = HashMap::new();
        for port in graph.inputs() {
            given.insert(port.value, whole.facts.get(&port.value)?.clone());
        }
        for result in &self.results {
            given.insert(result.value, result.joined_fact(whole)?);
        }
        let wanted: Vec<_> = graph.outputs().iter().map(|port| port.value).collect_small();
        let rest = MemoryEstimate::new(graph, &self.other_nodes, given, &wanted);
        if self.results.is_empty() || rest.peak_bytes > room {
            return None;
        }
        let values: Vec<_> = self.results.iter().map(|result| result.value).collect_small();
        let joined_bytes = values.iter().fold(0_u64, |bytes, &value| bytes.saturating_add(rest.bytes(value)));

        let image = whole.facts.get(&self.image)?;
        let mut shape = image.sizes()?;
        self.rows = shape[HEIGHT];
        loop {
            self.rows = self.rows / 2 / self.alignment * self.alignment;
            if self.rows < self.halo.max(1) {
                return None;
            }
            shape[HEIGHT] = self.rows + 2 * self.halo + self.alignment;
            let mut given = HashMap::new();
            given.insert(self.image, Fact::of_shape(image.dtype, &shape));
            let tile_bytes = MemoryEstimate::new(graph, &self.tiled_nodes, given, &[]).peak_bytes;
            // A cropped piece keeps its halo, and the estimate of a tile may be as little as half the truth.
            let piece_bytes = (joined_bytes / self.rows as u64).saturating_mul(shape[HEIGHT] as u64);
            if piece_bytes.saturating_add(tile_bytes.saturating_mul(2).max(joined_bytes)) <= room {
                self.peak_bytes = rest.peak_bytes.max(tile_bytes);
                return Some(self);
            }
        }
    }
}

impl TiledResult {
    /// Lists the tiled values, which are the keys of `fields`, that `other_nodes` or the graph's outputs read.
    fn all(graph: &Graph, fields: &SortedMap<ValueId, ReceptiveField>, other_nodes: &[usize]) -> Vec<Self> {
        let mut results = Vec::<Self>::new();
        let mut note_read = |value: ValueId, pooling: Option<Reduction>| {
            let Some(field) = fields.get(&value) else { return };
            match results.iter_mut().find(|result| result.value == value) {
                Some(result) => result.pooling = None,
                None => results.push(Self { value, stride: field.stride, pooling }),
            }
        };
        for &index in other_nodes {
            let node = &graph.nodes()[index];
            for &value in node.inputs.iter().flatten() {
                note_read(value, global_pooling(graph, node));
            }
        }
        for port in graph.outputs() {
            note_read(port.value, None);
        }
        sort_by_key(&mut results, |result| result.value);
        results
    }
    fn joined_fact(&self, whole: &MemoryEstimate) -> Option<Fact> {
        let fact = whole.facts.get(&self.value)?;
        let mut shape = fact.sizes()?;
        if self.pooling.is_some() {
            shape[WIDTH] = 1;
        }
        Some(Fact::of_shape(fact.dtype, &shape))
    }

    fn pool_rows(&self, cx: OpContext, piece: CpuValue) -> Result<CpuValue> {
        let Some(kind) = self.pooling else { return Ok(piece) };
        let axes = Tensor::vector(vec![WIDTH as i64]);
        compute(cx, &Op::Reduce { kind, keep_axes: true }, vec![Some(piece), Some(axes.into())])
    }
}

/// Returns the receptive field of the output of `node`, if the node can run on a tile. `fields` has those of the layers
/// so far.
fn receptive_field(
    graph: &Graph,
    whole: &MemoryEstimate,
    fields: &SortedMap<ValueId, ReceptiveField>,
    node: &Node,
) -> Option<ReceptiveField> {
    let sizes = |id: ValueId| whole.fact(graph, id)?.sizes();
    let output = sizes(*node.outputs.first()?).filter(|sizes| sizes.len() == 4 && sizes[HEIGHT] > 1)?;
    let slide = |window: &crate::graph::Window, kernel: usize, ceil: bool| {
        let x = node.input(0)?;
        let field = fields.get(&x)?;
        let slide = window.slide(0, sizes(x)?[HEIGHT], kernel, ceil).ok().filter(|slide| slide.after >= 0)?;
        let above = usize::try_from(slide.before).ok()?;
        let below = ((slide.kernel - 1) * slide.dilation).saturating_sub(above);
        let halo = above.max(below).checked_mul(field.stride)?.checked_add(field.halo)?;
        Some(ReceptiveField { stride: field.stride.checked_mul(slide.stride)?, halo })
    };
    let is_constant = |input: usize| node.input(input).is_none_or(|id| graph.constant(id).is_some());
    // The inputs from `first_aligned` on are read at the position of the output element.
    let (mut field, first_aligned) = match &node.op {
        Op::Conv { window, .. } if is_constant(1) && is_constant(2) => {
            (Some(slide(window, sizes(node.input(1)?)?[HEIGHT], false)?), 3)
        }
        Op::Pool { kernel, window, ceil, .. } => (Some(slide(window, kernel[0], *ceil)?), 1),
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) | Op::Concat { axis: 1 | -3 } => (None, 0),
        _ => return None,
    };
    for &id in node.inputs.iter().skip(first_aligned).flatten() {
        let rows = sizes(id)?.into_iter().nth_back(1).unwrap_or(1);
        if graph.constant(id).is_some() && rows == 1 {
            continue;
        }
        let other = *fields.get(&id).filter(|_| rows == output[HEIGHT])?;
        let own = Some(field.unwrap_or(other)).filter(|own| own.stride == other.stride)?;
        field = Some(ReceptiveField { halo: own.halo.max(other.halo), ..own });
    }
    field
}

/// Returns the kind of reduction if `node` reduces an image over its height and width, and may do so a row at a time.
fn global_pooling(graph: &Graph, node: &Node) -> Option<Reduction> {
    let Op::Reduce { kind, .. } = node.op else { return None };
    let axes = node.input(1).map_or(Some(None), |axes| graph.constant(axes).map(Some))?;
    let is_global = reduced_axes(4, axes).is_ok_and(|axes| axes.contains(&HEIGHT) && axes.contains(&WIDTH));
    // The mean of each row would be rounded for integers.
    (is_global && graph.fact(node.input(0)?).dtype.is_float()).then_some(kind)
}

/// Returns a common multiple, which is the least one for the usual powers of two.
fn common_multiple(a: usize, b: usize) -> usize {
    if a.is_multiple_of(b) || b.is_multiple_of(a) { a.max(b) } else { a.saturating_mul(b) }
}

fn compute(cx: OpContext, op: &Op, inputs: Vec<Option<CpuValue>>) -> Result<CpuValue> {
    let outputs = CheckedOp::new(cx, op, inputs)?.compute(cx, &WeightCache::default(), &[])?;
    outputs.into_iter().next().ok_or_else(|| error!(Internal, "{} gave no output", op.name()))
}
