//! An engine's first and last thread.
//!
//! The keeper starts the actors and sleeps on the engine's lifeline. So asking an engine to stop takes no more than a
//! condition variable, which is safe inside `exit` and in a thread-local destructor, where waking an executor is not.

use std::sync::Arc;

use actix::{Actor, Addr};
use actix_rt::System;

use super::director::{Director, Event};
use super::reply::Promise;
use super::shared::{Ending, Shared};
use super::threads::{self, Thread};
use crate::backend::ObjectKind;
use crate::error::Result;
use crate::process::{Lifeline, Stage};
use crate::stats::ShutdownReport;

pub fn keep(shared: Arc<Shared>, lifeline: &Lifeline, started: Promise<()>) {
    let live = shared.diagnostics.leaks.track(ObjectKind::Thread);
    let (address_sender, address) = flume::bounded(1);
    let (report_sender, report) = flume::bounded(1);
    let own = shared.clone();
    let director = Thread::plain("director", &shared.diagnostics, move || direct(&own, &address_sender, report_sender));
    let director = match director.and_then(|thread| Ok((thread, address.recv().map_err(|_| super::stopped())??))) {
        Ok((thread, address)) => {
            *shared.director.lock() = Some(address.clone());
            address.do_send(Event::Start(started));
            Some(thread)
        }
        Err(error) => {
            started.keep(Err(error));
            None
        }
    };

    lifeline.wait_for_stop();
    shared.director.lock().take().iter().for_each(|director| director.do_send(Event::Stop));
    let report = report.recv().unwrap_or_default();
    // The director stays until the stuck threads are back, to join them. They may be using the CPU's workers too.
    let stuck = report.stuck_threads > 0;
    if stuck {
        publish(&shared, report.clone());
        lifeline.advance(Stage::Reported);
    }
    director.into_iter().for_each(Thread::join);
    shared.cpu_pool.stop();
    drop(live);
    if !stuck {
        publish(&shared, report);
    }
    drop(shared);
    lifeline.advance(Stage::Finished);
}

/// The director's thread. The actix system lives here, since one cannot be started inside a host's own runtime.
fn direct(
    shared: &Arc<Shared>,
    address: &flume::Sender<Result<Addr<Director>>>,
    report: flume::Sender<ShutdownReport>,
) {
    let run = || {
        let runtime = threads::runtime().map_err(threads::refused)?;
        System::with_tokio_rt(|| runtime).block_on(async {
            let watchdog = shared.deadlines.watch(&shared.diagnostics)?;
            let (running, ended) = flume::bounded::<()>(1);
            let _ =
                address.send(Ok(Director::create(|context| Director::new(shared.clone(), context, report, running))));
            let _ = ended.recv_async().await;
            watchdog.join();
            Ok(())
        })
    };
    if let Err(error) = run() {
        let _ = address.send(Err(error));
    }
}

fn publish(shared: &Shared, mut report: ShutdownReport) {
    report.live =
        shared.diagnostics.leaks.live().into_iter().map(|(object, count)| (format!("{object:?}"), count)).collect();
    let ending = Ending { report: Some(report.clone()), waiters: Vec::new() };
    let waiters = std::mem::replace(&mut *shared.ending.lock(), ending).waiters;
    waiters.into_iter().for_each(|waiter| waiter.keep(Ok(report.clone())));
}
