//! Collects a plan's buffers and steps, and moves tensors into the layouts that kernels need.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Function, Kernel, PlanConfig, Region, Step, Storage, View, Weight};
use crate::error::{Result, ensure, error};
use crate::graph::{Binary, ValueId};
use crate::tensor::{DType, Dims, Layout, Tensor, element_count};

/// Kernels count a buffer's bytes in 31 bits.
const ADDRESSABLE_BYTES: usize = i32::MAX as usize;
/// In f16, a constant of up to this many elements that feeds no product stays f32: it costs little, and may be a mask.
const SMALL_CONSTANT: usize = 1 << 16;

const MOST_PIECES: usize = 4096;

pub enum Source {
    Region { region: Region, bytes: usize },
    Weight(Arc<Weight>),
}

/// A buffer that has no offset yet.
pub struct Draft {
    pub source: Source,
    /// The first stage in which it is whole.
    pub stage: usize,
    writers: Vec<usize>,
    /// How many of the writers laid a ground that the later ones write over.
    ground: usize,
}

/// A step that has no place in the order yet.
pub struct Task {
    pub step: Step,
    pub stage: usize,
    /// The earlier tasks whose results it reads or overwrites.
    pub after: Vec<usize>,
}

pub struct Builder {
    /// Those that apply to the node being lowered.
    pub capabilities: PlanConfig,
    /// Names the node being lowered.
    pub label: Arc<str>,
    pub drafts: Vec<Draft>,
    pub tasks: Vec<Task>,
    pub literals: Vec<(Tensor, View)>,
    /// Where the host writes a fresh seed in every run.
    pub seeds: Vec<View>,
    /// How many of the tasks can find that a request's data is wrong.
    pub checks: usize,
    /// So that no tensor is rearranged twice in the same way.
    arranged: HashMap<(View, Layout, Storage), View>,
    constants: HashMap<(ValueId, Storage), View>,
}

impl Builder {
    pub fn new(capabilities: PlanConfig) -> Self {
        let (drafts, tasks, literals, seeds, arranged, constants) = Default::default();
        Self { capabilities, label: "".into(), drafts, tasks, literals, seeds, checks: 0, arranged, constants }
    }

    /// A new buffer in `region` that `layout` just fits.
    pub fn reserve(&mut self, region: Region, storage: Storage, layout: Layout) -> Result<View> {
        let bytes = self.measure(storage, &layout)?;
        Ok(self.add(Source::Region { region, bytes }, storage, layout))
    }

    /// A new activation with its axes nested in `order`. If `padded`, its innermost rows start on a chunk's boundary.
    pub fn activation(&mut self, storage: Storage, shape: &[usize], order: &[usize], padded: bool) -> Result<View> {
        element_count(shape)?;
        let layout = if padded { self.padded(shape, order) } else { Layout::dense_in(shape, order) };
        self.reserve(Region::Arena, storage, layout)
    }

    /// A new activation laid out like `model`, which has the same rank.
    pub fn activation_like(&mut self, storage: Storage, shape: &[usize], model: &View) -> Result<View> {
        let order = model.layout.order();
        let padded = storage.is_float() && order.len() > 1 && self.has_rows(&model.permute(&order));
        self.activation(storage, shape, &order, padded)
    }

    /// A constant of the graph, stored as it is.
    pub fn constant(&mut self, source: ValueId, tensor: &Tensor) -> Result<View> {
        let own = Storage::of_constant(tensor)?;
        let large = own == Storage::F32 && tensor.len() > SMALL_CONSTANT;
        let storage = if large { self.capabilities.storage } else { own };
        if let Some(view) = self.constants.get(&(source, storage)) {
            return Ok(view.clone());
        }
        let weight = Weight { dtype: tensor.dtype(), ..Weight::new(source, storage, tensor.len(), Vec::new()) };
        let view = self.weight(weight, Layout::dense(tensor.shape()))?;
        self.constants.insert((source, storage), view.clone());
        Ok(view)
    }

    /// A tensor that belongs to this plan alone.
    pub fn literal(&mut self, tensor: Tensor) -> Result<View> {
        let view = self.reserve(Region::Upload, Storage::of(tensor.dtype())?, Layout::dense(tensor.shape()))?;
        self.literals.push((tensor, view.clone()));
        Ok(view)
    }

    pub fn emit(&mut self, kernel: Kernel, result: View, inputs: Vec<Option<View>>) -> Result<()> {
        let checks = can_fault(&kernel, &result, &inputs);
        let faults = checks.then(|| self.reserve(Region::Download, Storage::I32, Layout::dense(&[])));
        self.checks += usize::from(checks);
        let read = || inputs.iter().flatten().map(|input| &self.drafts[input.buffer]);
        let written = &self.drafts[result.buffer];
        let ground = &written.writers[..written.ground];
        let after = read().flat_map(|draft| &draft.writers).chain(ground).copied().collect();
        let stage = read().map(|draft| draft.stage).chain(ground.iter().map(|&task| self.tasks[task].stage)).max();
        let stage = stage.unwrap_or(0);

        let written = &mut self.drafts[result.buffer];
        written.stage = written.stage.max(stage);
        if inputs.iter().flatten().any(|input| input.buffer == result.buffer) {
            // It follows them all, so it stands for them, and a long chain takes no longer than its links.
            (written.writers, written.ground) = Default::default();
        }
        written.writers.push(self.tasks.len());
        let step =
            Step { label: self.label.clone(), kernel, result, inputs, faults: faults.transpose()?, barrier: false };
        self.tasks.push(Task { step, stage, after });
        Ok(())
    }

    /// Copies `from` to `to`, broadcasting it and changing its storage.
    pub fn copy(&mut self, from: &View, to: &View) -> Result<()> {
        let from = self.spread(from, to.shape())?;
        // The side that crosses the bus is walked in order.
        let order = if self.is_uploaded(&from) { from.layout.order() } else { to.layout.order() };
        let dtype = to.storage.computed_as();
        let merged = merge_axes(&[to, &from], &order).ok_or_else(too_many_axes)?;
        self.emit_strided(Kernel::Pointwise(Function::Copy, dtype), merged)
    }

    /// Emits a kernel whose operands are `views`, the result first.
    pub fn emit_strided(&mut self, kernel: Kernel, mut views: Vec<View>) -> Result<()> {
        let result = views.remove(0);
        self.emit(kernel, result, views.into_iter().map(Some).collect())
    }

    /// `view` broadcast to `shape`, in device memory if that repeats any element.
    pub fn spread(&mut self, view: &View, shape: &[usize]) -> Result<View> {
        let layout = view.layout.broadcast(shape);
        let layout = layout.ok_or_else(|| error!(Internal, "{} does not fill {}", Dims(view.shape()), Dims(shape)))?;
        let repeats = layout.axes().any(|(size, stride)| size > 1 && stride == 0);
        if repeats { self.resident(&view.with(layout)) } else { Ok(view.with(layout)) }
    }

    /// `view` in device memory.
    pub fn resident(&mut self, view: &View) -> Result<View> {
        let Source::Region { region: Region::Upload, bytes } = self.drafts[view.buffer].source else {
            return Ok(view.clone());
        };
        let whole = Layout::dense(&[bytes / view.storage.size()]);
        Ok(self.arrange(&view.with(whole.clone()), whole, view.storage.writable())?.with(view.layout.clone()))
    }

    /// `view` copied to `layout`. A whole constant is packed that way once, and costs no step.
    pub fn arrange(&mut self, view: &View, layout: Layout, storage: Storage) -> Result<View> {
        let key = (view.clone(), layout, storage);
        if let Some(arranged) = self.arranged.get(&key) {
            return Ok(arranged.clone());
        }
        let layout = key.1.clone();
        let arranged = match self.whole_constant(view) {
            Some(source) => {
                let pieces = vec![(view.layout.clone(), layout.clone())];
                self.weight(Weight::new(source, storage, layout.span(), pieces), layout)?
            }
            None => {
                let arranged = self.reserve(Region::Arena, storage, layout)?;
                self.copy(view, &arranged)?;
                arranged
            }
        };
        self.arranged.insert(key, arranged.clone());
        Ok(arranged)
    }

    /// Zeros in `layout`, overlaid with pieces of `view`. Each piece is a part of `view` and a part of `layout`.
    pub fn overlay(
        &mut self,
        view: &View,
        layout: Layout,
        pieces: impl ExactSizeIterator<Item = (Layout, Layout)>,
    ) -> Result<View> {
        // A few bytes of a model can ask for any stride, dilation or size of window.
        let in_proportion = pieces.len() <= MOST_PIECES && layout.len() <= (64 * view.layout.len()).max(1 << 20);
        check_window(in_proportion)?;
        let storage = self.factor_storage(view);
        let pieces: Vec<_> = pieces.collect();
        if let Some(source) = self.whole_constant(view) {
            return self.weight(Weight::new(source, storage, layout.span(), pieces), layout);
        }
        let result = self.ground(Tensor::scalar(0.0_f32), storage, layout)?;
        for (from, to) in pieces {
            self.copy(&view.with(from), &result.with(to))?;
        }
        Ok(result)
    }

    /// A new activation filled with `scalar`, which later steps write over.
    pub fn ground(&mut self, scalar: Tensor, storage: Storage, layout: Layout) -> Result<View> {
        let result = self.reserve(Region::Arena, storage, layout)?;
        let scalar = self.literal(scalar)?;
        self.copy(&scalar, &result)?;
        self.drafts[result.buffer].ground = 1;
        Ok(result)
    }

    /// `view` under `shape`, copied if strides cannot express that.
    pub fn reshape(&mut self, view: &View, shape: &[usize]) -> Result<View> {
        if let Some(layout) = view.layout.reshape(shape) {
            return Ok(view.with(layout));
        }
        Ok(self.arrange(view, Layout::dense(view.shape()), view.storage.writable())?.with(Layout::dense(shape)))
    }

    /// `view` as a row operand of `shape`, which has the same last axis. Copied only if it must be.
    pub fn rows(&mut self, view: &View, shape: &[usize]) -> Result<View> {
        self.rows_in(self.capabilities.storage, view, shape)
    }

    /// The same in another `storage`.
    pub fn rows_in(&mut self, storage: Storage, view: &View, shape: &[usize]) -> Result<View> {
        let usable = view.storage == storage && !self.is_uploaded(view);
        let reshaped = view.layout.reshape(shape).map(|layout| view.with(layout));
        match reshaped.filter(|reshaped| usable && self.has_rows(reshaped)) {
            Some(reshaped) => Ok(reshaped),
            None => self.tight_rows(storage, view, shape),
        }
    }

    /// Like [`Self::rows_in`], but always a copy, with no more between the rows than fills their last chunk.
    pub fn tight_rows(&mut self, storage: Storage, view: &View, shape: &[usize]) -> Result<View> {
        let arranged = self.arrange(view, self.padded_rows(view.shape()), storage)?;
        Ok(arranged.with(self.padded_rows(shape)))
    }

    /// The storage in which a product reads `view` as its `b`. In f32, a weight of 16 bits stays as it is.
    pub fn factor_storage(&self, view: &View) -> Storage {
        let stays = self.capabilities.storage == Storage::F32 && self.whole_constant(view).is_some();
        if stays { view.storage } else { self.capabilities.storage }
    }

    /// Row-major, with each row starting on a chunk's boundary.
    pub fn padded_rows(&self, shape: &[usize]) -> Layout {
        self.padded(shape, &(0..shape.len()).collect::<Vec<_>>())
    }

    /// The storage for a float computed from `inputs`. Where the node allows f16, it turns f16 only downstream of a
    /// product or a large table, so that masks, positions and coordinates keep their range.
    pub fn float_storage<'a>(&self, inputs: impl IntoIterator<Item = &'a View>) -> Storage {
        let any_half = inputs.into_iter().any(|input| matches!(input.storage, Storage::F16 | Storage::BF16));
        if any_half { self.capabilities.storage } else { Storage::F32 }
    }

    fn padded(&self, shape: &[usize], order: &[usize]) -> Layout {
        let mut rounded = shape.to_vec();
        if let Some(&innermost) = order.last() {
            rounded[innermost] = shape[innermost].next_multiple_of(self.capabilities.vector_width);
        }
        Layout { shape: shape.to_vec(), ..Layout::dense_in(&rounded, order) }
    }

    fn has_rows(&self, view: &View) -> bool {
        let aligned = |position: usize| position.is_multiple_of(self.capabilities.vector_width);
        let mut axes = view.layout.axes().rev();
        axes.next().is_some_and(|(size, stride)| size == 1 || stride == 1)
            && axes.all(|(size, stride)| size == 1 || aligned(stride))
            && aligned(view.layout.offset)
    }

    /// The recipe of the weight that `view` is part of, if it is.
    pub fn recipe(&self, view: &View) -> Option<&Weight> {
        match &self.drafts[view.buffer].source {
            Source::Weight(weight) => Some(weight),
            Source::Region { .. } => None,
        }
    }

    /// The step that wrote `view`'s buffer, if one step wrote all of it.
    pub fn only_writer(&self, view: &View) -> Option<&Step> {
        let [task] = self.drafts[view.buffer].writers[..] else { return None };
        Some(&self.tasks[task].step)
    }

    fn is_uploaded(&self, view: &View) -> bool {
        matches!(self.drafts[view.buffer].source, Source::Region { region: Region::Upload, .. })
    }

    /// The `F32` constant that `view` shows every element of, once. A part would differ from request to request.
    fn whole_constant(&self, view: &View) -> Option<ValueId> {
        let weight = self.recipe(view)?;
        let whole = view.layout.len() == weight.len && view.layout.permute(&view.layout.order()).is_dense();
        (whole && weight.pieces.is_empty() && weight.dtype == DType::F32).then_some(weight.source)
    }

    pub fn weight(&mut self, weight: Weight, layout: Layout) -> Result<View> {
        let storage = weight.storage;
        self.measure(storage, &layout)?;
        Ok(self.add(Source::Weight(Arc::new(weight)), storage, layout))
    }

    pub fn largest_buffer(&self) -> usize {
        self.capabilities.buffer_bytes.min(ADDRESSABLE_BYTES)
    }

    fn measure(&self, storage: Storage, layout: &Layout) -> Result<usize> {
        let bytes = layout.span().saturating_mul(storage.size());
        let limit = self.largest_buffer();
        let shape = Dims(&layout.shape);
        ensure!(
            bytes <= limit,
            OutOfMemory,
            "a tensor of shape {shape} takes {bytes} bytes; the device's limit is {limit}"
        );
        Ok(bytes)
    }

    fn add(&mut self, source: Source, storage: Storage, layout: Layout) -> View {
        self.drafts.push(Draft { source, stage: 0, writers: Vec::new(), ground: 0 });
        View { buffer: self.drafts.len() - 1, storage, layout }
    }
}

/// `views`, which have one shape, walked in `order` with as few axes as can be. `None` if a kernel takes fewer still.
pub fn merge_axes(views: &[&View], order: &[usize]) -> Option<Vec<View>> {
    let merged = coalesce(views, order);
    (merged[0].layout.rank() <= Kernel::strided_rank(views.len())).then_some(merged)
}

/// The given `axes` of `views`, in that order, merged where all of them allow.
pub fn coalesce(views: &[&View], axes: &[usize]) -> Vec<View> {
    let picked: Vec<_> = views.iter().map(|view| view.layout.permute(axes)).collect();
    let merged = Layout::coalesce(&picked.iter().collect::<Vec<_>>());
    views.iter().zip(merged).map(|(view, layout)| view.with(layout)).collect()
}

pub fn too_many_axes() -> crate::error::Error {
    error!(Unsupported, "its tensors have more axes than the GPU's kernel takes")
}

pub fn check_window(fits: bool) -> Result<()> {
    ensure!(fits, Unsupported, "its window is too large for the GPU's kernel");
    Ok(())
}

/// Whether the data can be wrong in a way that only the kernel sees.
fn can_fault(kernel: &Kernel, result: &View, inputs: &[Option<View>]) -> bool {
    use Binary::{Div, Mod, Rem};
    match *kernel {
        Kernel::Gather => true,
        // Its lengths are the only integers.
        Kernel::Recurrent(_) => inputs.iter().flatten().any(|input| !input.storage.is_float()),
        Kernel::Pointwise(Function::Binary(Div | Rem | Mod), _) => !result.storage.is_float(),
        _ => false,
    }
}
