//! The root thread, which is an engine's first and last. It starts the actors, sleeps until asked to stop, and joins them.
//!
//! Asking an engine to stop thus takes only a condition variable. That is safe inside `exit` and in a thread-local
//! destructor, where waking an executor is not.

use std::sync::Arc;

use actix::{Actor, AsyncContext, Recipient};
use actix_rt::System;

use super::engine_state::{EngineState, ShutdownState};
use super::engine_supervisor::EngineSupervisor;
use super::messages::EngineMsg;
use super::threads::{self, Thread};
use super::watchdog::Watchdog;
use crate::backend::ObjectKind;
use crate::error::Result;
use crate::process::{EnginePhase, Lifecycle};
use crate::scheduler::{Promise, engine_stopped};
use crate::stats::ShutdownReport;

pub fn run_root(state: Arc<EngineState>, lifecycle: &Lifecycle, started: Promise<()>) {
    let live = state.diagnostics.leaks.track(ObjectKind::Thread);
    let (report_sender, report_receiver) = flume::bounded(1);
    let supervisor_thread = match spawn_supervisor(&state, report_sender) {
        Ok((thread, supervisor)) => {
            *state.supervisor.lock() = Some(supervisor.clone());
            supervisor.do_send(EngineMsg::Start { started });
            Some(thread)
        }
        Err(error) => {
            started.fulfil(Err(error));
            None
        }
    };

    lifecycle.wait_for_stop();
    if let Some(supervisor) = state.supervisor.lock().take() {
        supervisor.do_send(EngineMsg::Stop);
    }
    let report = report_receiver.recv().unwrap_or_default();
    // The supervisor stays until the stuck threads return, to join them, and they may be using the CPU pool too. The
    // report must not wait for that.
    let has_stuck_threads = report.stuck_threads > 0;
    if has_stuck_threads {
        publish_report(&state, report.clone());
        lifecycle.advance(EnginePhase::Reported);
    }
    if let Some(thread) = supervisor_thread {
        thread.join();
    }
    #[cfg(any(feature = "pictures", feature = "text"))]
    state.task_workers.stop();
    state.cpu_pool.stop();
    drop(live);
    if !has_stuck_threads {
        publish_report(&state, report);
    }
    drop(state);
    lifecycle.advance(EnginePhase::Finished);
}

fn spawn_supervisor(
    state: &Arc<EngineState>,
    report: flume::Sender<ShutdownReport>,
) -> Result<(Thread, Recipient<EngineMsg>)> {
    let (address_sender, address_receiver) = flume::bounded(1);
    let thread_state = state.clone();
    let task = move || {
        if let Err(error) = run_supervisor(thread_state, &address_sender, report) {
            let _ = address_sender.send(Err(error));
        }
    };
    let thread = Thread::spawn("engine", &state.diagnostics, Box::new(task))?;
    let address = address_receiver.recv().map_err(|_| engine_stopped())??;
    Ok((thread, address))
}

/// Runs the actix system on the engine supervisor's thread, since one cannot start inside the application's own runtime.
fn run_supervisor(
    state: Arc<EngineState>,
    address: &flume::Sender<Result<Recipient<EngineMsg>>>,
    report: flume::Sender<ShutdownReport>,
) -> Result<()> {
    let runtime = threads::runtime().map_err(threads::cannot_start)?;
    System::with_tokio_rt(|| runtime).block_on(async {
        let watchdog = Watchdog::spawn(&state.deadlines, &state.diagnostics)?;
        let (running, ended) = flume::bounded::<()>(1);
        let supervisor = EngineSupervisor::create(|context| {
            EngineSupervisor::new(state.clone(), context.address().recipient(), report, running)
        });
        let _ = address.send(Ok(supervisor.recipient()));
        let _ = ended.recv_async().await;
        watchdog.join();
        Ok(())
    })
}

fn publish_report(state: &EngineState, mut report: ShutdownReport) {
    for (kind, count) in state.diagnostics.leaks.live() {
        report.live.insert(format!("{kind:?}"), count);
    }
    let earlier = std::mem::replace(&mut *state.shutdown.lock(), ShutdownState::Reported(report.clone()));
    if let ShutdownState::Pending(waiters) = earlier {
        for waiter in waiters {
            waiter.fulfil(Ok(report.clone()));
        }
    }
}
