//! Removes copies, by letting producers write straight to the target or letting readers read straight from the source.
//!
//! Whether that is possible depends on a request's sizes. So only addresses and strides change, never a pipeline.

use super::axes::{AxisTable, merge_axes};
use super::builder::{BufferDecl, BufferSource, PendingStep};
use super::execution_plan::Region;
use super::remap::Remap;
use super::step::{Kernel, Step};
use super::view::View;
use crate::collections::CollectSmall;

/// A buffer that more steps use stays where it is. This keeps planning linear.
const MAX_USERS: usize = 64;
/// Writes across the PCIe bus are efficient in runs of at least this many elements.
const MIN_DOWNLOAD_RUN: usize = 64;
/// A tiled kernel writes in short runs, so it writes an output itself only up to this many elements.
const MAX_TILED_DOWNLOAD: usize = 1 << 14;
/// A strided kernel of up to this many elements may read an upload repeatedly, which costs less than another level.
const MAX_UPLOAD_READER: usize = 1 << 17;

struct CopyEliminator<'a> {
    steps: &'a mut [PendingStep],
    buffers: &'a [BufferDecl],
    /// For each buffer, the steps that read or write it.
    users: Vec<Vec<usize>>,
    vector_width: usize,
}

/// Marks the copies that it removes as dropped. They stay in `steps`, where they still pass on dependencies.
pub fn elide_copies(steps: &mut [PendingStep], buffers: &[BufferDecl], vector_width: usize) {
    let mut users = vec![Vec::new(); buffers.len()];
    for (index, pending) in steps.iter().enumerate().filter(|(_, pending)| !pending.is_dropped) {
        for view in pending.step.inputs.iter().flatten().chain([&pending.step.result]) {
            if users[view.buffer].last() != Some(&index) {
                users[view.buffer].push(index);
            }
        }
    }
    let mut eliminator = CopyEliminator { steps, buffers, users, vector_width };
    // Going backwards moves each producer of nested concatenations only once.
    for index in (0..eliminator.steps.len()).rev() {
        eliminator.elide(index);
    }
}

impl CopyEliminator<'_> {
    fn elide(&mut self, copy: usize) {
        let PendingStep { step, is_dropped: false, .. } = &self.steps[copy] else { return };
        let (true, [Some(source)]) = (step.kernel.is_copy(), &step.inputs[..]) else { return };
        let source = source.clone();
        let target = step.result.clone();
        let is_plain = source.storage == target.storage
            && source.buffer != target.buffer
            && self.region(&source).is_some()
            && !self.buffers[source.buffer].is_overwritten
            && !self.buffers[target.buffer].is_overwritten;
        if !is_plain {
            return;
        }
        self.steps[copy].is_dropped =
            self.move_buffer(copy, &source, &target).or_else(|| self.move_buffer(copy, &target, &source)).is_some();
    }

    /// Makes all steps that use the buffer of `from` use that of `to` instead, if every one of them can. The two are
    /// the sides of step `copy`.
    fn move_buffer(&mut self, copy: usize, from: &View, to: &View) -> Option<()> {
        (self.region(from) == Some(Region::Arena)).then_some(())?;
        let users = Some(&self.users[from.buffer]).filter(|users| users.len() <= MAX_USERS)?;
        let remap = Remap::new(from, to)?;
        let mut moved = Vec::new();
        for &index in users {
            let user = &self.steps[index];
            if index != copy && !user.is_dropped {
                let is_writer = user.step.result.buffer == from.buffer;
                (!is_writer || user.segment == self.steps[copy].segment).then_some(())?;
                moved.push((index, self.moved_step(&user.step, &remap)?));
            }
        }
        for (index, step) in moved {
            self.steps[index].step = step;
            self.users[to.buffer].push(index);
        }
        Some(())
    }

    fn moved_step(&self, step: &Step, remap: &Remap) -> Option<Step> {
        let is_elementwise = matches!(step.kernel, Kernel::Elementwise(_));
        let mut step = step.clone();
        // Operand 0 is the result.
        for operand in 0..=step.inputs.len() {
            let Some(old) = step.operand(operand).filter(|view| view.buffer == remap.from.buffer) else { continue };
            let remapped = remap.apply(&old.layout)?;
            let is_split = remapped.origins.len() > old.layout.rank();
            let old = remapped.split_alike(old);
            if (is_split && !is_elementwise) || !self.accepts(&step, operand, &old, &remapped.view) {
                return None;
            }
            if is_split {
                for view in step.inputs.iter_mut().flatten().chain([&mut step.result]) {
                    *view = remapped.split_alike(view);
                }
            }
            match operand {
                0 => step.result = remapped.view,
                _ => step.inputs[operand - 1] = Some(remapped.view),
            }
        }
        if matches!(step.kernel, Kernel::Elementwise(_) | Kernel::Gather | Kernel::Resample) {
            self.fit_strided(&mut step)?;
        }
        Some(step)
    }

    /// Returns whether the kernel of `step` can take `new` in place of `old`, with the same pipeline and about as fast.
    fn accepts(&self, step: &Step, operand: usize, old: &View, new: &View) -> bool {
        let is_download = self.region(new) == Some(Region::Download);
        let is_small_reader = operand > 0
            && matches!(step.kernel, Kernel::Elementwise(_) | Kernel::Gather)
            && step.result.layout.len() <= MAX_UPLOAD_READER;
        match (&step.kernel, operand) {
            _ if self.region(new) == Some(Region::Upload) && !is_small_reader => false,
            (_, 1..) if is_download => false,
            (Kernel::Elementwise(_), 0) => true,
            (Kernel::Elementwise(_) | Kernel::Gather | Kernel::Resample, _) => {
                let row_axis = old.layout.axes().position(|(size, stride)| size > 1 && stride == 1);
                row_axis.is_none_or(|axis| self.alignment(new, axis) >= self.alignment(old, axis))
            }
            // These are the result, the image or left matrix, and the residual. A row with padding would spill over.
            (Kernel::Gemm(_) | Kernel::DepthwiseOrPool { .. }, 0 | 1 | 4)
            | (Kernel::Resize | Kernel::Channels(_), 0 | 1) => {
                let last = new.layout.rank() - 1;
                new.shape()[last].is_multiple_of(self.vector_width)
                    && self.alignment(new, last) == self.vector_width
                    && (!is_download || new.layout.len() <= MAX_TILED_DOWNLOAD)
            }
            (Kernel::Normalize { .. }, 0) => new.layout == old.layout && new.layout.is_dense(),
            _ => false,
        }
    }

    /// Merges the axes of an elementwise step anew. Returns `None` if a strided step does not fit its push constants,
    /// or would write an output in short runs.
    fn fit_strided(&self, step: &mut Step) -> Option<()> {
        let views: Vec<_> = [&step.result].into_iter().chain(step.inputs.iter().flatten()).collect_small();
        let parameter_words = step.kernel.parameter_words();
        if matches!(step.kernel, Kernel::Elementwise(_)) {
            // As in a copy, threads follow the result. They keep their order if it suits several inputs, or an upload.
            let follows_result = views.len() == 2 && self.region(views[1]) != Some(Region::Upload);
            let order =
                if follows_result { step.result.layout.order() } else { (0..step.result.layout.rank()).collect() };
            let mut merged = merge_axes(&views, &order, parameter_words)?;
            step.result = merged.remove(0);
            step.inputs = merged.into_iter().map(Some).collect_small();
        } else if !AxisTable::new(&views).fits(parameter_words) {
            return None;
        }
        let result = &step.result;
        let has_long_runs = result.layout.is_dense()
            || result.layout.axes().next_back().is_some_and(|(size, stride)| stride == 1 && size >= MIN_DOWNLOAD_RUN);
        (has_long_runs || self.region(result) != Some(Region::Download)).then_some(())
    }

    /// The widest vector that every row along `axis` starts on, or 0 if those rows are not contiguous.
    fn alignment(&self, view: &View, axis: usize) -> usize {
        let mut bits = self.vector_width | view.layout.offset;
        for (other, (size, stride)) in view.layout.axes().enumerate() {
            if other != axis && size > 1 {
                bits |= stride;
            }
        }
        if view.layout.strides[axis] == 1 { 1 << bits.trailing_zeros() } else { 0 }
    }

    fn region(&self, view: &View) -> Option<Region> {
        match self.buffers[view.buffer].source {
            BufferSource::Region { region, .. } => Some(region),
            BufferSource::Weight(_) => None,
        }
    }
}
