//! The kernel variants that measurement has found fastest on one device, and the file that keeps them.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use parking_lot::{Mutex, MutexGuard};

use super::api::{CacheFile, PhysicalDevice};
use super::kernels::{KernelTarget, Launch};
use crate::plan::{Kernel, Step};
use crate::process::log_once;

/// The payload is a list of entries: a problem and its variant, as little-endian `u64` and `u32`.
const FORMAT: CacheFile = CacheFile { magic: *b"vkstiles" };
const ENTRY_BYTES: usize = 12;
/// Beyond this many problems, the cost model alone chooses.
const MAX_PROBLEMS: usize = 1 << 16;

/// A hash of a step's variants and the shapes of its operands. A release whose variants differ measures anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem(u64);

pub struct MeasuredTiles {
    variants: Mutex<HashMap<Problem, u32>>,
    file: Option<PathBuf>,
    /// Two measurements at once would disturb each other.
    measuring: Mutex<()>,
}

impl Problem {
    /// Returns `None` if `step` has no choice of tiles. A kernel that has one is safe on any data.
    pub fn of(target: &KernelTarget, step: &Step, launch: &Launch) -> Option<Self> {
        let has_tiles = match step.kernel {
            Kernel::Gemm(_) | Kernel::DepthwiseOrPool { .. } => true,
            // The tile decides the order of the sums.
            Kernel::Attention { .. } | Kernel::WindowAttention { .. } => !target.is_batch_invariant,
            _ => false,
        };
        (has_tiles && launch.variants.len() > 1).then(|| {
            let mut hasher = DefaultHasher::new();
            launch.variants.hash(&mut hasher);
            for operand in 0..=step.inputs.len() {
                step.operand(operand).map(|view| (view.shape(), view.storage)).hash(&mut hasher);
            }
            Self(hasher.finish())
        })
    }
}

impl MeasuredTiles {
    pub fn open(physical: &PhysicalDevice, cache_dir: Option<&Path>) -> Self {
        let file = cache_dir.map(|folder| folder.join(format!("tiles-{}.bin", physical.cache_identity)));
        Self { variants: Mutex::new(file.as_deref().map(read).unwrap_or_default()), file, measuring: Mutex::default() }
    }

    pub fn variant(&self, problem: Problem) -> Option<usize> {
        self.variants.lock().get(&problem).map(|&variant| variant as usize)
    }

    pub fn is_full(&self) -> bool {
        self.variants.lock().len() >= MAX_PROBLEMS
    }

    /// Returns `None` while another model measures.
    pub fn try_begin_measuring(&self) -> Option<MutexGuard<'_, ()>> {
        self.measuring.try_lock()
    }

    /// Adds `winners`, to the file too. A failure to write only costs the next process time, so it is just logged.
    pub fn add(&self, winners: &[(Problem, usize)]) {
        let entries = || winners.iter().map(|&(problem, variant)| (problem, variant as u32));
        self.variants.lock().extend(entries());
        let Some(file) = self.file.as_ref().filter(|_| !winners.is_empty()) else { return };
        // Other processes may have added to the file.
        let mut stored = read(file);
        stored.extend(entries());
        let mut payload = Vec::new();
        for (Problem(problem), variant) in stored {
            payload.extend(problem.to_le_bytes().into_iter().chain(variant.to_le_bytes()));
        }
        if let Err(error) = FORMAT.write(file, &payload) {
            log_once!(key: (file, error.kind()), warn, file = %file.display(), %error, "the measured tiles were not saved");
        }
    }
}

fn read(file: &Path) -> HashMap<Problem, u32> {
    let payload = FORMAT.read(file).unwrap_or_default();
    let entry = |&[problem @ .., a, b, c, d]: &[u8; ENTRY_BYTES]| {
        (Problem(u64::from_le_bytes(problem)), u32::from_le_bytes([a, b, c, d]))
    };
    payload.as_chunks().0.iter().take(MAX_PROBLEMS).map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_stays_readable_and_keeps_what_another_process_has_added() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("tiles");
        let tiles = MeasuredTiles { variants: Mutex::default(), file: Some(file.clone()), measuring: Mutex::default() };
        std::fs::write(&file, b"vkstiles\x01\0\0\0\x62\xf6\xf3\x05\x07\0\0\0\0\0\0\x01\x05\0\0\0").unwrap();
        tiles.add(&[(Problem(2), 3)]);
        assert_eq!(read(&file), HashMap::from([(Problem(1 << 56 | 7), 5), (Problem(2), 3)]));
    }
}
