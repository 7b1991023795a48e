//! The keep-alive: empty dispatches that make a driver count its device as busy, and so keep the clocks up.

use std::rc::Rc;

use super::api::Stream;
use super::kernels;
use super::resources::DeviceResources;
use crate::backend::KeepAlive;
use crate::error::Result;
use crate::options::Priority;

/// With their barriers, these take most of a millisecond. One dispatch per millisecond does not hold an H100's clock
/// up.
const DISPATCHES: usize = 500;

pub fn new(resources: &DeviceResources) -> Result<KeepAlive> {
    let mut stream = Stream::new(&resources.context)?;
    let pipeline = resources.pipelines.get(&kernels::empty())?;
    let commands = Rc::new(stream.record(&|recorder| {
        for _ in 0..DISPATCHES {
            recorder.dispatch(&pipeline, &[], 1, 0);
            recorder.kernel_barrier();
        }
    })?);
    Ok(Box::new(move || stream.submit(commands.clone(), Priority::Low)))
}
