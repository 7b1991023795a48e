//! A model's one copy in host memory: its weights packed as the device reads them, and its graph stripped of them.
//!
//! Waking a parked model is then a plain upload. A new weight layout, a restart or a move to another device needs the
//! full graph again, which is rebuilt by unpacking.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::chunk::{PlacedWeight, RunJobs, WeightChunk, run_sequentially};
use super::spill_file::SpillFile;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::graph::{Graph, ValueId};
use crate::plan::{ALIGNMENT, Piece, QuantizedRows, Storage, Weight};
use crate::process::{log_once, return_freed_memory};
use crate::tensor::{DType, Tensor};

/// Smaller constants stay in the graph, where the planner may read them.
const MIN_STRIPPED_ELEMENTS: usize = 1 << 12;
/// A chunk is larger than this only if it holds a single weight.
const MAX_CHUNK_BYTES: usize = 64 << 20;

/// Called with each new form of a model while it is packed. An owner that keeps the model for a restart replaces its
/// earlier clone, which frees the constants that have just been stripped.
pub type OnRepack<'a> = &'a dyn Fn(PackedModel);

/// Makes a stripped constant again, from another form of its elements.
pub type Restore = Arc<dyn Fn() -> Result<Tensor> + Send + Sync>;

pub struct PackOptions<'a> {
    /// The device's limit on the size of one buffer.
    pub max_chunk_bytes: usize,
    pub on_repack: OnRepack<'a>,
    pub run_jobs: RunJobs<'a>,
    /// Takes the chunks that would push a load over its memory bound, as those widened from 8-bit weights may.
    pub spill: Option<&'a Arc<SpillFile>>,
}

/// A graph and its packed weights. Clones share both.
#[derive(Clone)]
pub struct PackedModel {
    /// Every constant that is stripped from this graph can be unpacked from `chunks`, or is among the `restorable`.
    graph: Arc<Graph>,
    chunks: Vec<Arc<WeightChunk>>,
    restorable: Vec<(ValueId, Restore)>,
}

impl PackedModel {
    pub fn new(graph: Arc<Graph>) -> Self {
        Self { graph, chunks: Vec::new(), restorable: Vec::new() }
    }

    /// Strips constants whose elements the CPU holds in the layout of its GEMM.
    pub fn strip_restorable(&mut self, constants: Vec<(ValueId, Restore)>) {
        for (source, restore) in constants {
            if let Some(stripped) = self.graph.constant(source).map(Tensor::stripped) {
                Arc::make_mut(&mut self.graph).replace_constant(source, stripped);
                self.restorable.push((source, restore));
            }
        }
    }

    /// Moves the large constants of `graph` into chunks, without changing their layout.
    pub fn of_constants(graph: Arc<Graph>) -> Result<Self> {
        let weight = |source| {
            let constant = graph.constant(source).filter(|tensor| is_large(tensor))?;
            Some(Arc::new(match constant.quantized() {
                Some(elements) => Weight::quantized(source, QuantizedRows::with_scales(elements.matrix.format, 1)),
                None => Weight::new(source, Storage::of_constant(constant).ok()?, constant.len(), Vec::new()),
            }))
        };
        let weights: Vec<_> = (0..graph.facts().len()).map(ValueId).filter_map(weight).collect_small();
        let mut packed_model = Self::new(graph);
        packed_model.pack(
            &Vec::from_iter(&weights),
            &|_| false,
            &PackOptions { max_chunk_bytes: usize::MAX, on_repack: &drop, run_jobs: &run_sequentially, spill: None },
        )?;
        Ok(packed_model)
    }

    /// The graph, in which large constants may be stripped of their elements.
    pub fn stripped_graph(&self) -> &Arc<Graph> {
        &self.graph
    }

    pub fn chunks(&self) -> &[Arc<WeightChunk>] {
        &self.chunks
    }

    /// The graph with all its constants. Weights that were packed as f16 stay rounded.
    pub fn full_graph(&self) -> Result<Arc<Graph>> {
        let mut graph = self.graph.clone();
        for (source, restore) in &self.restorable {
            Arc::make_mut(&mut graph).replace_constant(*source, restore()?);
        }
        for (source, (chunk, placed)) in self.sources() {
            if let Some(stripped) = self.graph.constant(source).filter(|tensor| tensor.is_stripped()) {
                let tensor = chunk.unpack(placed, stripped)?;
                Arc::make_mut(&mut graph).replace_constant(source, tensor);
            }
        }
        Ok(graph)
    }

    /// Puts the stripped constants back into the graph.
    pub fn restore_constants(&mut self) -> Result<()> {
        self.graph = self.full_graph()?;
        Ok(())
    }

    /// Packs `weights`, whose constants must not be stripped, into new chunks.
    ///
    /// After each chunk, the large constants that can now be unpacked are stripped unless they are `kept`, and
    /// `on_repack` is called. The host therefore never holds more than one chunk's worth of weights twice.
    pub fn pack(
        &mut self,
        weights: &[&Arc<Weight>],
        kept: &dyn Fn(ValueId) -> bool,
        options: &PackOptions,
    ) -> Result<()> {
        let mut rest = weights;
        loop {
            let (placed, bytes) = fill_chunk(rest, options.max_chunk_bytes.min(MAX_CHUNK_BYTES));
            rest = &rest[placed.len()..];
            if !placed.is_empty() {
                let chunk = self.pack_chunk(placed, bytes, options)?;
                self.chunks.push(Arc::new(chunk));
            }
            let wanted: HashSet<_> = rest.iter().map(|weight| weight.source).collect_small();
            self.strip_constants(&|source| kept(source) || wanted.contains(&source));
            (options.on_repack)(self.clone());
            if rest.is_empty() {
                return Ok(());
            }
            return_freed_memory();
        }
    }

    /// Packs one chunk: straight to disk if it would take the load over its memory bound, and otherwise in memory.
    fn pack_chunk(&self, weights: Vec<PlacedWeight>, bytes: usize, options: &PackOptions) -> Result<WeightChunk> {
        let memory_bound = self.graph.load_headroom_bytes().saturating_add(MAX_CHUNK_BYTES) as u64;
        if let Some(spill) = options.spill
            && self.host_bytes() + bytes as u64 > memory_bound
        {
            match WeightChunk::pack_to_disk(&self.graph, weights.clone(), bytes, spill) {
                Ok(chunk) => return Ok(chunk),
                Err(error) => log_once!(key: error.kind(), warn, %error, "packed weights stay in memory"),
            }
        }
        WeightChunk::pack(&self.graph, weights, bytes, options.run_jobs)
    }

    /// The bytes of the chunks that are in memory.
    pub fn host_bytes(&self) -> u64 {
        self.chunks.iter().filter(|chunk| chunk.is_in_memory()).map(|chunk| chunk.bytes as u64).sum()
    }

    /// Moves the chunks to disk permanently. This affects every clone.
    pub fn spill(&self, spill: &Arc<SpillFile>) -> Result<()> {
        self.chunks.iter().try_for_each(|chunk| chunk.spill(spill))
    }

    fn strip_constants(&mut self, kept: &dyn Fn(ValueId) -> bool) {
        for source in self.sources().into_keys().filter(|&source| !kept(source)).collect::<Vec<_>>() {
            if let Some(tensor) = self.graph.constant(source).filter(|tensor| !tensor.is_stripped()) {
                let stripped = tensor.stripped();
                Arc::make_mut(&mut self.graph).replace_constant(source, stripped);
            }
        }
    }

    /// For each large constant, finds the most precise packed weight that holds all of it.
    fn sources(&self) -> HashMap<ValueId, (&WeightChunk, &PlacedWeight)> {
        let mut sources = HashMap::new();
        for chunk in &self.chunks {
            for placed in &chunk.weights {
                let weight = &placed.weight;
                let Some(constant) = self.graph.constant(weight.source).filter(|tensor| is_large(tensor)) else {
                    continue;
                };
                let is_whole = match &weight.pieces[..] {
                    // A quantised constant must come back quantised.
                    _ if constant.quantized().is_some() => weight.quantized.is_some(),
                    [] => true,
                    [Piece { from, .. }] => from.len() == constant.len() && from.permute(&from.order()).is_dense(),
                    _ => false,
                };
                let is_exact = weight.storage == Storage::F32 || Storage::of_constant(constant) == Ok(weight.storage);
                if is_whole && (is_exact || !sources.contains_key(&weight.source)) {
                    sources.insert(weight.source, (&**chunk, placed));
                }
            }
        }
        sources
    }
}

/// Places as many of `weights` as fit in `max_bytes`, but at least one. Returns them and the size of their chunk.
fn fill_chunk(weights: &[&Arc<Weight>], max_bytes: usize) -> (Vec<PlacedWeight>, usize) {
    let mut placed = Vec::new();
    let mut bytes = 0;
    for &weight in weights {
        let padded_bytes = weight.bytes().next_multiple_of(ALIGNMENT);
        if bytes > 0 && bytes + padded_bytes > max_bytes {
            break;
        }
        placed.push(PlacedWeight { weight: weight.clone(), offset: bytes });
        bytes += padded_bytes;
    }
    (placed, bytes)
}

fn is_large(tensor: &Tensor) -> bool {
    tensor.dtype() == DType::F32 && tensor.len() >= MIN_STRIPPED_ELEMENTS
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{MmaLayout, PanelOrder};
    use crate::tensor::{Encoding, Layout};

    #[test]
    fn an_encoded_constant_comes_back_encoded_from_any_storage() {
        let dense = Layout::dense(&[64, 65]);
        let transposed = vec![Piece { from: dense.permute(&[1, 0]), to: Layout::dense(&[65, 64]) }];
        for encoding in [Encoding::F16, Encoding::BF16] {
            let bits = (0..64 * 65).map(|at| encoding.encode_one((at % 251) as f32)).collect();
            let constant = Tensor::new([64, 65], bits).unwrap().encoded_as(encoding).unwrap();
            for storage in [encoding.into(), Storage::F16, Storage::F32] {
                for pieces in [Vec::new(), transposed.clone()] {
                    let mut graph = Graph::default();
                    let source = graph.add_constant(constant.clone());
                    let mut packed_model = PackedModel::new(Arc::new(graph));
                    let packing = PackOptions {
                        max_chunk_bytes: usize::MAX,
                        on_repack: &drop,
                        run_jobs: &run_sequentially,
                        spill: None,
                    };
                    packed_model
                        .pack(&[&Arc::new(Weight::new(source, storage, 64 * 65, pieces))], &|_| false, &packing)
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
    fn the_full_graph_is_rebuilt_from_any_layout_in_memory_and_on_disk() {
        let tensor = Tensor::new([64, 65], (0..64 * 65).map(|at| (at % 2048) as f32).collect()).unwrap();
        let mut graph = Graph::default();
        let [plain, transposed, partial, kept, mma] = [(); 5].map(|()| graph.add_constant(tensor.clone()));
        let dense = Layout::dense(&[64, 65]);
        let padded = Layout { shape: vec![65, 64], strides: vec![72, 1], offset: 0 };
        let row = dense.slice(0, 0, 1, 1);
        let mut weights = [
            (plain, Storage::F32, 64 * 65, vec![]),
            (transposed, Storage::F16, 65 * 72, vec![Piece { from: dense.permute(&[1, 0]), to: padded.clone() }]),
            (partial, Storage::F32, 65, vec![Piece { from: row.clone(), to: row }]),
            (kept, Storage::F16, 64 * 65, vec![]),
            (mma, Storage::F16, 65 * 72, vec![Piece { from: dense.permute(&[1, 0]), to: padded }]),
        ]
        .map(|(source, storage, len, pieces)| Arc::new(Weight::new(source, storage, len, pieces)));
        Arc::make_mut(&mut weights[4]).mma_layout =
            Some(MmaLayout { batches: 1, n: 65, k: 72, order: PanelOrder::Fragments });

        let mut packed_model = PackedModel::new(Arc::new(graph));
        packed_model
            .pack(
                &weights.each_ref(),
                &|source| source == kept,
                &PackOptions { max_chunk_bytes: 20_000, on_repack: &drop, run_jobs: &run_sequentially, spill: None },
            )
            .unwrap();
        let values = [plain, transposed, partial, kept, mma];
        assert_eq!(
            values.map(|value| packed_model.stripped_graph().constant(value).unwrap().is_stripped()),
            [true, true, false, false, true]
        );
        assert_eq!(packed_model.chunks().len(), 3);

        let assert_full = || {
            values
                .iter()
                .for_each(|&value| assert!(packed_model.full_graph().unwrap().constant(value) == Some(&tensor)))
        };
        assert_full();
        let spill = SpillFile::new(std::env::temp_dir());
        let bytes = packed_model.host_bytes();
        packed_model.spill(&spill).unwrap();
        assert_eq!((packed_model.host_bytes(), spill.bytes()), (0, bytes));
        assert_full();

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
