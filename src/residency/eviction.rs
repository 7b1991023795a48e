//! The eviction policy: which model gives up memory when a device has no room. It is LRU, with idle models first.

use std::time::Instant;

use crate::backend::Release;

/// Another model on the device.
#[derive(Clone, Copy, Debug)]
pub struct EvictionCandidate {
    pub actor: u64,
    pub is_pinned: bool,
    /// The model has requests that have not been answered.
    pub is_busy: bool,
    pub last_used: Instant,
    pub weight_bytes: u64,
    pub working_bytes: u64,
}

/// Returns the victim's actor, and what it is to release.
///
/// The least recently used idle model is parked. Failing that, an idle pinned model gives up its working memory. Only
/// then is a busy model asked, and it answers between two batches.
pub fn choose_victim(candidates: impl Iterator<Item = EvictionCandidate>) -> Option<(u64, Release)> {
    let can_release =
        |model: &EvictionCandidate| model.working_bytes > 0 || (model.weight_bytes > 0 && !model.is_pinned);
    let victim =
        candidates.filter(can_release).min_by_key(|model| (model.is_busy, model.is_pinned, model.last_used))?;
    Some((victim.actor, if victim.is_pinned { Release::Working } else { Release::All }))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn victims_go_in_order_and_pinned_weights_never_do() {
        let now = Instant::now();
        let states = [(false, true, 0), (true, false, 1), (false, false, 3), (false, false, 2), (true, true, 0)];
        let candidate = |(actor, (is_pinned, is_busy, seconds))| {
            let last_used = now + Duration::from_secs(seconds);
            EvictionCandidate { actor, is_pinned, is_busy, last_used, weight_bytes: 9, working_bytes: 1 }
        };
        let mut candidates: Vec<_> = (0..).zip(states).map(candidate).collect();
        let mut order = Vec::new();
        while let Some((actor, release)) = choose_victim(candidates.iter().copied()) {
            let victim = &mut candidates[actor as usize];
            victim.working_bytes = 0;
            victim.weight_bytes = if release == Release::All { 0 } else { 9 };
            order.push((actor, release));
        }
        use Release::{All, Working};
        assert_eq!(order, [(3, All), (2, All), (1, Working), (0, All), (4, Working)]);
    }
}
