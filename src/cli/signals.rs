//! The signals that ask the server to stop: SIGTERM, and Ctrl-C.

use std::io;

use tokio::runtime::{Builder, Runtime};
#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlBreak, CtrlC, ctrl_break, ctrl_c};

pub struct Signals {
    #[cfg(unix)]
    caught: (Signal, Signal),
    #[cfg(windows)]
    caught: (CtrlC, CtrlBreak),
    runtime: Runtime,
}

impl Signals {
    /// Installs the handlers. From now on these signals do not end the process.
    pub fn catch() -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_io().build()?;
        let _inside = runtime.enter();
        #[cfg(unix)]
        let caught = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        #[cfg(windows)]
        let caught = (ctrl_c()?, ctrl_break()?);
        Ok(Self { caught, runtime })
    }

    pub fn wait(&mut self) {
        self.runtime.block_on(async {
            tokio::select! {
                _ = self.caught.0.recv() => {}
                _ = self.caught.1.recv() => {}
            }
        });
    }

    /// Makes the next signal exit at once, for an operator who will not wait for the drain.
    pub fn exit_on_next(mut self) -> io::Result<()> {
        let wait = move || {
            self.wait();
            tracing::error!("stopped by a second signal");
            std::process::exit(1)
        };
        std::thread::Builder::new().name("vks-signals".into()).spawn(wait).map(drop)
    }
}
