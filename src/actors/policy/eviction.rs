//! Which model gives up memory when a device has no room.

use std::time::Instant;

use crate::backend::Release;

/// Another model on the device.
#[derive(Clone, Copy, Debug)]
pub struct Holder {
    pub serial: u64,
    pub pinned: bool,
    /// It has requests that have not been answered.
    pub busy: bool,
    pub last_used: Instant,
    pub weight_bytes: u64,
    pub working_bytes: u64,
}

/// The least recently used idle model is parked. Failing that, a pinned one gives up its working memory, and only then
/// does a busy one, between two batches.
pub fn evict(holders: impl Iterator<Item = Holder>) -> Option<(u64, Release)> {
    let has_any = |holder: &Holder| holder.working_bytes > 0 || (holder.weight_bytes > 0 && !holder.pinned);
    let victim = holders.filter(has_any).min_by_key(|holder| (holder.busy, holder.pinned, holder.last_used))?;
    Some((victim.serial, if victim.pinned { Release::Working } else { Release::All }))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn victims_go_in_order_and_pinned_weights_never_do() {
        let now = Instant::now();
        let states = [(false, true, 0), (true, false, 1), (false, false, 3), (false, false, 2), (true, true, 0)];
        let holder = |(serial, (pinned, busy, used))| {
            let last_used = now + Duration::from_secs(used);
            Holder { serial, pinned, busy, last_used, weight_bytes: 9, working_bytes: 1 }
        };
        let mut holders: Vec<_> = (0..).zip(states).map(holder).collect();
        let mut order = Vec::new();
        while let Some((serial, what)) = evict(holders.iter().copied()) {
            let victim = &mut holders[serial as usize];
            victim.working_bytes = 0;
            victim.weight_bytes = if what == Release::All { 0 } else { 9 };
            order.push((serial, what));
        }
        use Release::{All, Working};
        assert_eq!(order, [(3, All), (2, All), (1, Working), (0, All), (4, Working)]);
    }
}
