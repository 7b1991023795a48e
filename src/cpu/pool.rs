//! The state of one interpreter's buffer pool: its spare buffers, its bytes in use, and its charge to the budget.

use std::any::Any;

use crate::backend::Charge;
use crate::process::discard;

pub const MOST_SPARES: usize = 256;
const MOST_SPARE_BYTES: u64 = 512 << 20;
/// A spare serves for a buffer that is at most so many times smaller.
const MOST_WASTE: u64 = 4;

/// A `Vec` of any element type.
trait Elements: Any + Send {
    fn discard(self: Box<Self>);
}

impl<T: Copy + Send + 'static> Elements for Vec<T> {
    fn discard(self: Box<Self>) {
        discard(*self);
    }
}

pub struct Spare {
    values: Box<dyn Elements>,
    bytes: u64,
    used_in_this_run: bool,
}

impl Spare {
    pub fn new<T: Copy + Send + 'static>(values: Vec<T>) -> Self {
        Self { bytes: size_of_val(&values[..]) as u64, values: Box::new(values), used_in_this_run: true }
    }
}

/// The charge always covers the reservation, and the bytes in use together with the spares.
pub struct Pool {
    pub charge: Charge,
    /// The oldest is first.
    spares: Vec<Spare>,
    spare_bytes: u64,
    used_bytes: u64,
    /// What the buffers in use were asked to hold. A reused buffer may be larger.
    pub needed_bytes: u64,
    /// What was set aside for the present run.
    pub reserved_bytes: u64,
    /// Whether a spare serves only for a buffer of its own size, so that the run takes no more than it needs.
    pub exact: bool,
    /// What the present run needs at least, if it has found no room.
    pub shortage: Option<u64>,
}

impl Pool {
    pub fn new(charge: Charge) -> Self {
        Self {
            charge,
            spares: Vec::new(),
            spare_bytes: 0,
            used_bytes: 0,
            needed_bytes: 0,
            reserved_bytes: 0,
            exact: false,
            shortage: None,
        }
    }

    /// The smallest spare that holds `bytes` without wasting most of itself. Of equals the latest, which is still in cache.
    pub fn take_spare<T: 'static>(&mut self, bytes: u64) -> Option<Vec<T>> {
        let sizes = bytes..=if self.exact { bytes } else { bytes.saturating_mul(MOST_WASTE) };
        let fits = |spare: &Spare| sizes.contains(&spare.bytes) && (&*spare.values as &dyn Any).is::<Vec<T>>();
        let fitting = self.spares.iter().enumerate().rev().filter(|(_, spare)| fits(spare));
        let (index, _) = fitting.min_by_key(|(_, spare)| spare.bytes)?;
        let spare = self.remove(index);
        self.used_bytes += spare.bytes;
        self.needed_bytes += bytes;
        (spare.values as Box<dyn Any>).downcast().ok().map(|values| *values)
    }

    /// Counts `bytes` as in use, at the cost of spares if the budget is full. Otherwise gives the bytes that are missing.
    pub fn count(&mut self, bytes: u64) -> Result<(), u64> {
        while self.missing(bytes) > 0 && !self.charge.grow(self.missing(bytes)) {
            if self.spares.is_empty() {
                // Any slack could be taken away before the caller has found the rest.
                self.shrink_charge();
                return Err(self.missing(bytes));
            }
            self.remove(0).values.discard();
        }
        self.used_bytes += bytes;
        self.needed_bytes += bytes;
        Ok(())
    }

    /// Takes back `bytes` that were counted. They stay charged until the run ends.
    pub fn uncount(&mut self, bytes: u64) {
        self.used_bytes -= bytes;
        self.needed_bytes -= bytes;
    }

    /// Takes back a buffer that was asked to hold `needed_bytes`.
    pub fn keep(&mut self, spare: Spare, needed_bytes: u64) {
        // A buffer of weights outlives its run, and has not been counted since that ended.
        self.used_bytes = self.used_bytes.saturating_sub(spare.bytes);
        self.needed_bytes = self.needed_bytes.saturating_sub(needed_bytes);
        if spare.bytes > MOST_SPARE_BYTES {
            return;
        }
        self.spare_bytes += spare.bytes;
        self.spares.push(spare);
        while self.spares.len() > MOST_SPARES || self.spare_bytes > MOST_SPARE_BYTES {
            self.remove(0);
        }
    }

    /// Frees the spares that the run had no use for, so that one huge request is not paid for ever after.
    pub fn end_run(&mut self) {
        self.reserved_bytes = 0;
        // What is still in use is weights that a node has rearranged and keeps.
        self.used_bytes = 0;
        self.needed_bytes = 0;
        self.spares.retain_mut(|spare| std::mem::take(&mut spare.used_in_this_run));
        self.spare_bytes = self.spares.iter().map(|spare| spare.bytes).sum();
    }

    /// Gives the pages of all spares back to the system.
    pub fn discard_spares(&mut self) {
        self.spares.drain(..).for_each(|spare| spare.values.discard());
        self.spare_bytes = 0;
    }

    /// Lowers the charge to what it must cover, and gives the bytes by which it fell.
    pub fn shrink_charge(&mut self) -> u64 {
        let excess = self.charge.bytes().saturating_sub(self.reserved_bytes.max(self.used_bytes + self.spare_bytes));
        if excess > 0 {
            drop(self.charge.split_off(excess));
        }
        excess
    }

    /// By how much the charge falls short of covering `bytes` more.
    fn missing(&self, bytes: u64) -> u64 {
        (self.used_bytes + self.spare_bytes).saturating_add(bytes).saturating_sub(self.charge.bytes())
    }

    fn remove(&mut self, index: usize) -> Spare {
        let spare = self.spares.remove(index);
        self.spare_bytes -= spare.bytes;
        spare
    }
}
