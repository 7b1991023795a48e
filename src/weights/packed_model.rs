//! A model's one copy in host memory: its weights as the device wants them, and its graph without them.
//!
//! Waking a parked model is then a plain upload. Whoever needs the whole graph again, for a new layout, a restart or
//! another device, gets it by unpacking. Plain data, for any thread.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::chunk::{Packers, WeightChunk, in_turn};
use super::spill_file::SpillFile;
use crate::error::Result;
use crate::graph::{Graph, ValueId};
use crate::plan::{ALIGNMENT, Storage, Weight};
use crate::process::{log, return_freed_memory};
use crate::tensor::{DType, Tensor};

/// Smaller constants stay in the graph, where the planner may read them.
const LARGE: usize = 1 << 12;
/// A chunk is no larger, unless one weight is.
const MAX_CHUNK_BYTES: usize = 64 << 20;

/// Whoever holds a model for a restart. It is given each new form, and drops the one before.
pub type OnRepack<'a> = &'a dyn Fn(PackedModel);

/// How to pack.
pub struct PackOptions<'a> {
    /// The most bytes in a chunk.
    pub limit: usize,
    pub on_repack: OnRepack<'a>,
    pub packers: Packers<'a>,
    /// For chunks that would take a load over its bound on memory, as those of 8-bit weights may.
    pub spill: Option<&'a Arc<SpillFile>>,
}

/// Clones share the weights.
#[derive(Clone)]
pub struct PackedModel {
    /// Each constant that is hollow here can be unpacked from `chunks`.
    skeleton: Arc<Graph>,
    chunks: Vec<Arc<WeightChunk>>,
}

impl PackedModel {
    pub fn new(graph: Arc<Graph>) -> Self {
        Self { skeleton: graph, chunks: Vec::new() }
    }

    /// `graph` with its large constants in chunks, as they are.
    pub fn of_constants(graph: Arc<Graph>) -> Result<Self> {
        let weight = |source| {
            let constant = graph.constant(source).filter(|tensor| is_large(tensor))?;
            Some(Arc::new(Weight::new(source, Storage::of_constant(constant).ok()?, constant.len(), Vec::new())))
        };
        let weights: Vec<_> = (0..graph.facts().len()).map(ValueId).filter_map(weight).collect();
        let mut packed_model = Self::new(graph);
        packed_model.pack(
            &Vec::from_iter(&weights),
            |_| false,
            &PackOptions { limit: usize::MAX, on_repack: &drop, packers: &in_turn, spill: None },
        )?;
        Ok(packed_model)
    }

    /// The graph, in which some constants may be hollow.
    pub fn stripped_graph(&self) -> &Arc<Graph> {
        &self.skeleton
    }

    pub fn chunks(&self) -> &[Arc<WeightChunk>] {
        &self.chunks
    }

    /// The whole graph. Weights that were packed as f16 stay rounded.
    pub fn full_graph(&self) -> Result<Arc<Graph>> {
        let mut graph = self.skeleton.clone();
        for (source, (chunk, weight, offset)) in self.sources() {
            if let Some(hollow) = self.skeleton.constant(source).filter(|tensor| tensor.is_stripped()) {
                let tensor = chunk.unpack(weight, offset, hollow)?;
                Arc::make_mut(&mut graph).replace_constant(source, tensor);
            }
        }
        Ok(graph)
    }

    /// Makes the skeleton whole.
    pub fn restore_constants(&mut self) -> Result<()> {
        self.skeleton = self.full_graph()?;
        Ok(())
    }

    /// Packs `weights`, whose constants must not be hollow, into new chunks.
    ///
    /// After each chunk it lets go of the large constants that can now be unpacked and are not `kept`, and tells the
    /// `on_repack` of any clone. So the host never holds more than a chunk twice.
    pub fn pack(
        &mut self,
        weights: &[&Arc<Weight>],
        kept: impl Fn(ValueId) -> bool,
        &PackOptions { limit, on_repack, packers, spill }: &PackOptions,
    ) -> Result<()> {
        let mut rest = weights;
        loop {
            let mut placed = Vec::new();
            let mut end = 0;
            while let Some((&weight, later)) = rest.split_first() {
                let room = weight.bytes().next_multiple_of(ALIGNMENT);
                if end > 0 && end + room > limit.min(MAX_CHUNK_BYTES) {
                    break;
                }
                placed.push((weight.clone(), end));
                end += room;
                rest = later;
            }
            if !placed.is_empty() {
                let room = self.skeleton.load_headroom_bytes().saturating_add(MAX_CHUNK_BYTES) as u64;
                let on_disk = spill.filter(|_| self.host_bytes() + end as u64 > room).and_then(|spill| {
                    let chunk = WeightChunk::pack_to_disk(&self.skeleton, placed.clone(), end, spill);
                    chunk.inspect_err(|error| log!(warn, %error, "packed weights stay in memory")).ok()
                });
                self.chunks.push(Arc::new(
                    on_disk.map_or_else(|| WeightChunk::pack(&self.skeleton, placed, end, packers), Ok)?,
                ));
            }
            let wanted: HashSet<_> = rest.iter().map(|weight| weight.source).collect();
            self.hollow(|source| kept(source) || wanted.contains(&source));
            on_repack(self.clone());
            if rest.is_empty() {
                return Ok(());
            }
            return_freed_memory();
        }
    }

    /// The bytes of the chunks that are in memory.
    pub fn host_bytes(&self) -> u64 {
        self.chunks.iter().filter(|chunk| chunk.is_in_memory()).map(|chunk| chunk.bytes as u64).sum()
    }

    /// Moves the chunks to disk for good, in every clone.
    pub fn spill(&self, spill: &Arc<SpillFile>) -> Result<()> {
        self.chunks.iter().try_for_each(|chunk| chunk.spill(spill))
    }

    fn hollow(&mut self, kept: impl Fn(ValueId) -> bool) {
        for source in self.sources().into_keys().filter(|&source| !kept(source)).collect::<Vec<_>>() {
            if let Some(tensor) = self.skeleton.constant(source).filter(|tensor| !tensor.is_stripped()) {
                let hollow = tensor.stripped();
                Arc::make_mut(&mut self.skeleton).replace_constant(source, hollow);
            }
        }
    }

    /// For each large constant, the most exact weight that holds all of it.
    fn sources(&self) -> HashMap<ValueId, (&WeightChunk, &Weight, usize)> {
        let mut sources = HashMap::new();
        for chunk in &self.chunks {
            for (weight, offset) in &chunk.weights {
                let Some(constant) = self.skeleton.constant(weight.source).filter(|it| is_large(it)) else { continue };
                let is_whole = match &weight.pieces[..] {
                    [] => true,
                    [(from, _)] => from.len() == constant.len() && from.permute(&from.order()).is_dense(),
                    _ => false,
                };
                let is_exact = weight.storage == Storage::F32 || Storage::of_constant(constant) == Ok(weight.storage);
                if is_whole && (is_exact || !sources.contains_key(&weight.source)) {
                    sources.insert(weight.source, (&**chunk, &**weight, *offset));
                }
            }
        }
        sources
    }
}

fn is_large(tensor: &Tensor) -> bool {
    tensor.dtype() == DType::F32 && tensor.len() >= LARGE
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::MmaLayout;
    use crate::tensor::{Encoding, Layout};

    #[test]
    fn an_encoded_constant_comes_back_encoded_from_any_storage() {
        let dense = Layout::dense(&[64, 65]);
        let turned = vec![(dense.permute(&[1, 0]), Layout::dense(&[65, 64]))];
        for encoding in [Encoding::F16, Encoding::BF16] {
            let bits = (0..64 * 65).map(|at| encoding.encode_one((at % 251) as f32)).collect();
            let constant = Tensor::new([64, 65], bits).unwrap().encoded_as(encoding).unwrap();
            for storage in [encoding.into(), Storage::F16, Storage::F32] {
                for pieces in [Vec::new(), turned.clone()] {
                    let mut graph = Graph::default();
                    let source = graph.add_constant(constant.clone());
                    let mut packed_model = PackedModel::new(Arc::new(graph));
                    let packing = PackOptions { limit: usize::MAX, on_repack: &drop, packers: &in_turn, spill: None };
                    packed_model
                        .pack(&[&Arc::new(Weight::new(source, storage, 64 * 65, pieces))], |_| false, &packing)
                        .unwrap();
                    assert!(packed_model.stripped_graph().constant(source).unwrap().is_stripped());
                    assert!(
                        packed_model.full_graph().unwrap().constant(source) == Some(&constant),
                        "{encoding:?} in {storage:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_graph_comes_back_whole_from_any_layout_in_memory_and_on_disk() {
        let tensor = Tensor::new([64, 65], (0..64 * 65).map(|at| (at % 2048) as f32).collect()).unwrap();
        let mut graph = Graph::default();
        let [plain, turned, partial, kept, blocked] = [(); 5].map(|()| graph.add_constant(tensor.clone()));
        let dense = Layout::dense(&[64, 65]);
        let gaps = Layout { shape: vec![65, 64], strides: vec![72, 1], offset: 0 };
        let row = dense.slice(0, 0, 1, 1);
        let mut weights = [
            (plain, Storage::F32, 64 * 65, vec![]),
            (turned, Storage::F16, 65 * 72, vec![(dense.permute(&[1, 0]), gaps.clone())]),
            (partial, Storage::F32, 65, vec![(row.clone(), row)]),
            (kept, Storage::F16, 64 * 65, vec![]),
            (blocked, Storage::F16, 65 * 72, vec![(dense.permute(&[1, 0]), gaps)]),
        ]
        .map(|(source, storage, len, pieces)| Arc::new(Weight::new(source, storage, len, pieces)));
        Arc::make_mut(&mut weights[4]).blocks = Some(MmaLayout { batches: 1, columns: 65, depth: 72 });

        let mut packed_model = PackedModel::new(Arc::new(graph));
        packed_model
            .pack(
                &weights.each_ref(),
                |source| source == kept,
                &PackOptions { limit: 20_000, on_repack: &drop, packers: &in_turn, spill: None },
            )
            .unwrap();
        let values = [plain, turned, partial, kept, blocked];
        assert_eq!(
            values.map(|it| packed_model.stripped_graph().constant(it).unwrap().is_stripped()),
            [true, true, false, false, true]
        );
        assert_eq!(packed_model.chunks().len(), 3);

        let assert_whole =
            || values.iter().for_each(|&it| assert!(packed_model.full_graph().unwrap().constant(it) == Some(&tensor)));
        assert_whole();
        let spill = SpillFile::new(std::env::temp_dir());
        let bytes = packed_model.host_bytes();
        packed_model.spill(&spill).unwrap();
        assert_eq!((packed_model.host_bytes(), spill.bytes()), (0, bytes));
        assert_whole();

        let contents = |chunk: &WeightChunk| {
            let mut bytes = vec![1; chunk.bytes];
            chunk.read(0, &mut bytes).map(|()| bytes).unwrap()
        };
        for chunk in packed_model.chunks() {
            let direct = WeightChunk::pack_to_disk(
                &packed_model.full_graph().unwrap(),
                chunk.weights.clone(),
                chunk.bytes,
                &spill,
            );
            assert!(contents(&direct.unwrap()) == contents(chunk));
        }
    }
}
