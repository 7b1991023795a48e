//! How the host's memory is shared out by default.

use crate::process::memory_limit;

/// A user of the host's memory. Each leaves room for queues, parked weights and the rest of the process.
#[derive(Clone, Copy, Debug)]
pub enum HostShare {
    Cpu,
    /// An integrated GPU or a software driver. The host holds a second copy of its weights.
    Gpu,
    /// The outputs of split requests that are still running.
    PartialAnswers,
}

impl HostShare {
    /// `None` if the host does not say how much memory it has.
    pub fn bytes(self) -> Option<u64> {
        let quarters = match self {
            Self::Cpu => 3,
            Self::Gpu => 2,
            Self::PartialAnswers => 1,
        };
        memory_limit().map(|limit| limit / 4 * quarters)
    }
}
