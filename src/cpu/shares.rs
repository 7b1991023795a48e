//! Deals a layer's jobs out to the workers.
//!
//! Each worker has the same stretch of every layer, so it mostly reads what its own core wrote in the layer before.
//! Fetching that from another core can cost as much as the arithmetic.

use std::vec::IntoIter;

use parking_lot::Mutex;

pub struct Shares<J>(Vec<Share<J>>);

/// On cache lines of its own.
#[repr(align(128))]
struct Share<J>(Mutex<IntoIter<J>>);

impl<J> Shares<J> {
    /// Cuts `jobs` into `count` stretches, whose lengths differ by one at most.
    pub fn new(jobs: Vec<J>, count: usize) -> Self {
        let len = jobs.len();
        let mut jobs = jobs.into_iter();
        let lens = (0..count).map(|share| (share + 1) * len / count - share * len / count);
        Self(lens.map(|len| Share(Mutex::new(Vec::from_iter(jobs.by_ref().take(len)).into_iter()))).collect())
    }

    /// The jobs of one `worker`: its own from the first on, then what is left of the others' from the last back.
    pub fn take(&self, worker: usize) -> impl Iterator<Item = J> {
        (0..self.0.len()).flat_map(move |distance| {
            let Share(jobs) = &self.0[(worker + distance) % self.0.len()];
            std::iter::from_fn(move || if distance == 0 { jobs.lock().next() } else { jobs.lock().next_back() })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_starts_with_its_own_stretch_and_each_job_is_taken_once() {
        let shares = Shares::new((0..8).collect(), 3);
        assert_eq!(Vec::from_iter(shares.take(2).take(1)), [5]);
        assert_eq!(Vec::from_iter(shares.take(4)), [2, 3, 4, 7, 6, 1, 0]);
        assert_eq!(shares.take(0).next(), None);
    }
}
