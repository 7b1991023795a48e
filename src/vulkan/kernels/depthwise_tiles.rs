//! The tiles of `depthwise_tiled.comp`: which of them fit a device, and what each costs.

use super::target::KernelTarget;
use crate::graph::WindowAxis;
use crate::plan::Storage;

pub const THREADS: usize = 128;
/// The channels of a tile.
const CHANNELS: usize = 32;
/// The groups of adjacent pixels that a workgroup can compute, at four channels to a thread.
const GROUPS: usize = THREADS * 4 / CHANNELS;
/// The pixels of a group, in each variant. The sides of many networks' images are multiples of seven.
const GROUP_PIXELS: [usize; 3] = [2, 4, 7];
/// The shader unrolls a row of the kernel.
const MAX_KERNEL_WIDTH: usize = 32;
/// More shared memory than this would leave an SM with too few workgroups.
const MAX_SHARED_BYTES: usize = 48 << 10;

/// A variant of the kernel, with the shape of tile that suits one size of image.
#[derive(Clone, Copy)]
pub struct DepthwiseTile {
    pub group_pixels: usize,
    /// The input pixels for which the variant has shared memory.
    pub capacity: usize,
    pub rows: usize,
    /// The groups in each row.
    pub groups: usize,
    pub workgroups: usize,
    /// An estimate of the time, in an SM's clock cycles.
    pub cycles: usize,
}

/// The inputs along `axis` that the windows of so many adjacent `outputs` cover, without dilation.
pub fn span(axis: WindowAxis, outputs: usize) -> usize {
    (outputs - 1) * axis.stride + axis.kernel
}

/// The quads of channels that a thread fetches with one load.
pub fn fetch_quads(target: &KernelTarget) -> usize {
    target.vector_width() / 4
}

/// The best tile of each variant that fits the device. Which variants those are does not depend on the image's size.
pub fn candidates(
    target: &KernelTarget,
    window: [WindowAxis; 2],
    images: usize,
    channels: usize,
) -> Vec<DepthwiseTile> {
    let [vertical, horizontal] = window;
    // Windows that overlap less than this share too few inputs to gain from staging them.
    let is_suitable =
        |axis: &WindowAxis| axis.dilation == 1 && (axis.stride == 1 || (axis.stride == 2 && axis.kernel > 3));
    let mut candidates = Vec::new();
    if !window.iter().all(is_suitable)
        || horizontal.kernel > MAX_KERNEL_WIDTH
        || (target.caps.workgroup_threads as usize) < THREADS
    {
        return candidates;
    }
    let pixel_bytes = CHANNELS * target.storage.size();
    let fetch_pixels = GROUPS * fetch_quads(target);
    // The shader's array for the other storage has one element.
    let shared_bytes = MAX_SHARED_BYTES.min(target.caps.shared_bytes as usize) - 4 * Storage::F32.size();
    let max_capacity = (shared_bytes / pixel_bytes).saturating_sub(vertical.kernel * horizontal.kernel);
    let planes = images * channels.div_ceil(CHANNELS);

    for group_pixels in GROUP_PIXELS {
        let staged_pixels = |rows, groups| span(vertical, rows) * (span(horizontal, groups * group_pixels) | 1);
        let wanted = staged_pixels(GROUPS / 2, 2).next_multiple_of(fetch_pixels);
        let capacity = wanted.min(max_capacity / fetch_pixels * fetch_pixels);
        // With room for less than this, most threads would be idle.
        if capacity < staged_pixels(GROUPS / 2, 1) {
            continue;
        }
        let mut best: Option<DepthwiseTile> = None;
        for groups in 1..=GROUPS {
            let fits = |&rows: &usize| staged_pixels(rows, groups) <= capacity;
            let Some(rows) = (1..=vertical.output.min(GROUPS / groups)).rfind(fits) else { break };
            let workgroups =
                planes * vertical.output.div_ceil(rows) * horizontal.output.div_ceil(groups * group_pixels);
            let mut tile = DepthwiseTile { group_pixels, capacity, rows, groups, workgroups, cycles: 0 };
            tile.cycles = tile.estimate_cycles(target, window, staged_pixels(rows, groups));
            if best.is_none_or(|best| tile.cycles < best.cycles) {
                best = Some(tile);
            }
        }
        candidates.extend(best);
    }
    candidates
}

impl DepthwiseTile {
    /// Counts instructions. An SM issues those of four warps at once, and one workgroup alone issues at half the rate.
    fn estimate_cycles(&self, target: &KernelTarget, window: [WindowAxis; 2], staged_pixels: usize) -> usize {
        let [vertical, horizontal] = window;
        let staging = 200 + 16 * self.capacity / (GROUPS * fetch_quads(target)) + staged_pixels / 2;
        let loads = span(horizontal, self.group_pixels) + horizontal.kernel;
        let sums = vertical.kernel * (4 * horizontal.kernel * self.group_pixels + 5 * loads) + 50 * self.group_pixels;
        let busy_warps = (self.rows * self.groups).div_ceil(GROUPS / 4);
        let workgroups_per_sm = self.workgroups.div_ceil(target.caps.sm_count as usize);
        (staging + sums) + workgroups_per_sm * (staging + sums * busy_warps / 4)
    }
}
