//! Runs a future on whichever thread wakes it. Chains and sequences so go from one step to the next without a thread of
//! their own, and without waiting for a caller to poll. Such a future may only queue requests and pass on their answers.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Wake, Waker};

use parking_lot::Mutex;

/// Dropping the task drops its future: at once, or else when the thread that is polling it returns.
pub struct InlineTask(Arc<Task>);

struct Task {
    future: Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>,
    /// The wakes that no poll has answered yet. The thread that raises this from 0 polls, and any other leaves that to it.
    wakes: AtomicUsize,
    is_cancelled: AtomicBool,
}

impl InlineTask {
    /// The future is first polled when the task is woken.
    pub fn new(future: impl Future<Output = ()> + Send + 'static) -> Self {
        let future = Mutex::new(Some(Box::pin(future) as Pin<Box<_>>));
        Self(Arc::new(Task { future, wakes: AtomicUsize::new(0), is_cancelled: AtomicBool::new(false) }))
    }

    pub fn waker(&self) -> Waker {
        Waker::from(self.0.clone())
    }
}

impl Drop for InlineTask {
    fn drop(&mut self) {
        self.0.is_cancelled.store(true, Ordering::SeqCst);
        self.0.wake_by_ref();
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        if self.wakes.fetch_add(1, Ordering::SeqCst) > 0 {
            return;
        }
        let waker = Waker::from(self.clone());
        let mut answered = 1;
        while answered > 0 {
            let future = self.future.lock().take();
            if let Some(mut future) = future.filter(|_| !self.is_cancelled.load(Ordering::SeqCst))
                && future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending()
            {
                *self.future.lock() = Some(future);
            }
            answered = self.wakes.fetch_sub(answered, Ordering::SeqCst) - answered;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Poll;

    use super::*;

    #[test]
    fn a_future_that_wakes_itself_is_polled_again_without_recursion() {
        let polls = Arc::new(AtomicUsize::new(0));
        let counter = polls.clone();
        let task = InlineTask::new(std::future::poll_fn(move |context| {
            context.waker().wake_by_ref();
            if counter.fetch_add(1, Ordering::SeqCst) < 100_000 { Poll::Pending } else { Poll::Ready(()) }
        }));
        task.waker().wake();
        assert_eq!(polls.load(Ordering::SeqCst), 100_001);
        assert_eq!(Arc::strong_count(&polls), 1);
    }

    #[test]
    fn dropping_the_task_drops_the_future_though_a_waker_lives() {
        let held = Arc::new(());
        let in_future = held.clone();
        let task = InlineTask::new(async move {
            std::future::pending::<()>().await;
            drop(in_future);
        });
        let waker = task.waker();
        waker.wake_by_ref();
        drop(task);
        assert_eq!(Arc::strong_count(&held), 1);
    }
}
