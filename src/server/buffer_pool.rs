//! Reuses the buffers of large inputs. A new buffer costs a zero-fill or a page fault for each 4 KiB, and freeing one makes
//! the model's thread give pages back to the system. Both take longer than reading the input does.
//!
//! A reused buffer holds an earlier request's bytes, so it can be read only once it has been overwritten in full.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prost::bytes::Bytes;
use tokio::sync::Notify;

use super::api_error::{Result, api_error};
use super::memory_limit::{MemoryLimit, MemoryPermit};
use crate::process::discard;

/// A smaller input usually arrives in one chunk, and the allocator reuses its memory well.
pub const MIN_POOLED_BYTES: usize = 8 << 10;
/// A spare that has not been used for this long goes back to the system, within as long again.
const MAX_IDLE: Duration = Duration::from_secs(1);
/// A spare may be larger than its input by this fraction of the input.
const SLACK_DIVISOR: usize = 8;
/// Only so many of the newest spares are searched for one that fits.
const MAX_SEARCHED: usize = 64;

/// Buffers are made of these, so that they are aligned for every element type.
type Word = u64;

pub struct BufferPool {
    /// The oldest spare comes first.
    spares: Mutex<VecDeque<Spare>>,
    capacity: usize,
    limit: Arc<MemoryLimit>,
    spare_added: Notify,
}

struct Spare {
    words: Vec<Word>,
    permit: MemoryPermit,
    since: Instant,
}

/// A buffer that is being filled.
pub struct InputBuffer {
    words: Vec<Word>,
    len: usize,
    filled: usize,
    pool: Weak<BufferPool>,
    /// The buffer counts against the pool until it is full. That bounds what clients can hold by only announcing inputs.
    permit: MemoryPermit,
}

/// A full buffer, which becomes a spare when it is dropped.
struct FullBuffer(InputBuffer);

impl BufferPool {
    /// `capacity` bounds the spares together with the buffers that are being filled. The owner must run
    /// [`Self::free_idle_spares`].
    pub fn new(capacity: usize) -> Arc<Self> {
        let limit = MemoryLimit::new(capacity, "the pool is full");
        Arc::new(Self { spares: Mutex::default(), capacity, limit, spare_added: Notify::new() })
    }

    /// Returns a spare or a new buffer, or `None` if the buffers that are being filled leave no room for `len` bytes.
    pub fn take(self: &Arc<Self>, len: usize) -> Option<InputBuffer> {
        if let Some(Spare { words, permit, .. }) = self.take_spare(word_count(len)) {
            return Some(InputBuffer { words, len, filled: 0, pool: Arc::downgrade(self), permit });
        }
        let permit = self.make_room(word_count(len) * size_of::<Word>())?;
        Some(InputBuffer { permit, ..self.allocate(len).ok()? })
    }

    /// Returns a new buffer that does not count against the pool.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<InputBuffer> {
        let no_room = |()| api_error!(Unavailable, "the server has no room for {len} bytes");
        let words = bytemuck::try_zeroed_vec(word_count(len)).map_err(no_room)?;
        Ok(InputBuffer { words, len, filled: 0, pool: Arc::downgrade(self), permit: MemoryPermit::default() })
    }

    /// Never ends, and does not wake while there are no spares.
    pub async fn free_idle_spares(self: Arc<Self>) {
        loop {
            self.spare_added.notified().await;
            while !self.spares.lock().is_empty() {
                tokio::time::sleep(MAX_IDLE).await;
                while let Some(spare) = self.take_idle_spare() {
                    discard(spare.words);
                }
            }
        }
    }

    /// The newest spare is preferred: it may still be in a cache, and the ones that are not needed grow old.
    fn take_spare(&self, word_count: usize) -> Option<Spare> {
        let fitting = word_count..=word_count + word_count / SLACK_DIVISOR;
        let mut spares = self.spares.lock();
        let age = spares.iter().rev().take(MAX_SEARCHED).position(|spare| fitting.contains(&spare.words.len()))?;
        let index = spares.len() - 1 - age;
        spares.remove(index)
    }

    fn take_idle_spare(&self) -> Option<Spare> {
        self.spares.lock().pop_front_if(|spare| spare.since.elapsed() >= MAX_IDLE)
    }

    fn add_spare(&self, words: Vec<Word>) {
        if let Some(permit) = self.make_room(size_of_val(&words[..])) {
            self.spares.lock().push_back(Spare { words, permit, since: Instant::now() });
            self.spare_added.notify_one();
        }
    }

    /// Frees the oldest spares until `bytes` fit.
    fn make_room(&self, bytes: usize) -> Option<MemoryPermit> {
        if bytes > self.capacity {
            return None;
        }
        let mut permit = self.limit.empty_permit();
        while permit.grow(bytes).is_err() {
            let oldest = self.spares.lock().pop_front()?;
            drop(oldest);
        }
        Some(permit)
    }
}

fn word_count(bytes: usize) -> usize {
    bytes.div_ceil(size_of::<Word>())
}

impl InputBuffer {
    pub fn missing_bytes(&self) -> usize {
        self.len - self.filled
    }

    /// Moves as many bytes as are missing from the start of `chunk` into the buffer.
    pub fn fill_from(&mut self, chunk: &mut Bytes) {
        let bytes = chunk.split_to(chunk.len().min(self.missing_bytes()));
        bytemuck::cast_slice_mut(&mut self.words)[self.filled..][..bytes.len()].copy_from_slice(&bytes);
        self.filled += bytes.len();
    }

    /// Returns the bytes, or `None` if some are missing.
    pub fn finish(mut self) -> Option<Bytes> {
        self.permit = MemoryPermit::default();
        (self.missing_bytes() == 0).then(|| Bytes::from_owner(FullBuffer(self)))
    }
}

impl AsRef<[u8]> for FullBuffer {
    fn as_ref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.0.words)[..self.0.len]
    }
}

impl Drop for FullBuffer {
    fn drop(&mut self) {
        if let Some(pool) = self.0.pool.upgrade() {
            pool.add_spare(std::mem::take(&mut self.0.words));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn full(pool: &Arc<BufferPool>, len: usize, value: u8) -> Bytes {
        let mut buffer = pool.take(len).unwrap_or_else(|| pool.allocate(len).unwrap());
        buffer.fill_from(&mut vec![value; len].into());
        buffer.finish().unwrap()
    }

    #[test]
    fn a_buffer_is_reused_for_about_its_size_and_never_shows_its_earlier_bytes() {
        let pool = BufferPool::new(10_000);
        let address = full(&pool, 1000, 1).as_ptr();
        let others = [1001, 800].map(|len| full(&pool, len, 2));
        assert!(others.iter().all(|other| other.as_ptr() != address));
        let reused = full(&pool, 901, 3);
        assert_eq!((reused.as_ptr(), &reused[..]), (address, &[3; 901][..]));

        drop(reused);
        let mut partial = pool.take(1000).unwrap();
        partial.fill_from(&mut vec![4; 999].into());
        assert_eq!(partial.finish(), None);
    }

    #[test]
    fn spares_and_buffers_that_are_being_filled_stay_within_the_capacity() {
        let pool = BufferPool::new(2000);
        drop(full(&pool, 2008, 0));
        assert_eq!(pool.limit.used_bytes(), 0);
        drop([0, 1, 2].map(|value| full(&pool, 1000, value)));
        assert_eq!(pool.spares.lock().len(), 2);

        let announced = [1000, 600].map(|len| pool.take(len).unwrap());
        assert!(pool.take(1000).is_none());
        drop(full(&pool, 1000, 0));
        assert_eq!((pool.spares.lock().len(), pool.limit.used_bytes()), (0, 1600));
        drop(announced);
        assert_eq!(pool.limit.used_bytes(), 0);
    }
}
