//! One kernel launch: its pipeline variants, its push constants and its number of workgroups.

use crate::plan::View;
use crate::vulkan::api::PipelineDesc;

pub struct Launch {
    /// Every pipeline that this step might use at some input shape.
    pub variants: Vec<PipelineDesc>,
    /// The index of the variant for this plan's shapes.
    pub chosen: usize,
    pub arguments: PushConstants,
    pub workgroups: usize,
    /// An estimate of the work, for cutting it into submissions.
    pub flops: u64,
}

impl Launch {
    pub fn pipeline(&self) -> &PipelineDesc {
        &self.variants[self.chosen]
    }

    /// A kernel with one variant, whose time follows the number of `elements` that it moves.
    pub(super) fn memory_bound(
        pipeline: PipelineDesc,
        arguments: PushConstants,
        workgroups: usize,
        elements: usize,
    ) -> Self {
        const FLOPS_PER_ELEMENT: u64 = 64;
        Self { variants: vec![pipeline], chosen: 0, arguments, workgroups, flops: elements as u64 * FLOPS_PER_ELEMENT }
    }
}

/// A kernel's arguments, in the order of its shader's `Arguments` block. Addresses are filled in when it is recorded.
pub struct PushConstants {
    words: Vec<u32>,
    pointers: Vec<Pointer>,
}

/// An argument that will hold an address within one of the plan's buffers.
struct Pointer {
    /// The index of the first of the address's two words.
    word: usize,
    buffer: usize,
    byte_offset: usize,
}

impl PushConstants {
    /// Every kernel's arguments begin with its first workgroup and a word of flags. `flags[i]` becomes bit `i`.
    pub(super) fn new(flags: &[bool]) -> Self {
        let flags = flags.iter().enumerate().map(|(bit, &is_set)| u32::from(is_set) << bit).sum();
        Self { words: vec![0, flags], pointers: Vec::new() }
    }

    pub(super) fn add_flag_bits(&mut self, bits: u32) -> &mut Self {
        self.words[1] |= bits;
        self
    }

    pub(super) fn words(&mut self, words: &[u32]) -> &mut Self {
        self.words.extend_from_slice(words);
        self
    }

    /// Appends sizes or strides. They fit in 32 bits because the planner bounds every tensor.
    pub(super) fn sizes(&mut self, sizes: &[usize]) -> &mut Self {
        self.words.extend(sizes.iter().map(|&size| size as u32));
        self
    }

    /// Appends the address of each view's first element, or null for an absent view.
    pub(super) fn addresses(&mut self, views: &[Option<&View>]) -> &mut Self {
        for view in views {
            if let Some(view) = view {
                let byte_offset = view.layout.offset * view.storage.size();
                self.pointers.push(Pointer { word: self.words.len(), buffer: view.buffer, byte_offset });
            }
            self.words(&[0, 0]);
        }
        self
    }

    /// The finished words, given the address of each of the plan's buffers. Word 0, the first workgroup, is left at 0.
    pub fn resolve(&self, addresses: &[u64]) -> Vec<u32> {
        let mut words = self.words.clone();
        for pointer in &self.pointers {
            let address = addresses[pointer.buffer] + pointer.byte_offset as u64;
            words[pointer.word] = address as u32;
            words[pointer.word + 1] = (address >> 32) as u32;
        }
        words
    }
}
