//! `grpc.health.v1.Health`, the health service that Kubernetes probes and gRPC load balancers call.

use std::time::Duration;

use futures_util::stream::{self, Stream};

use crate::protocol::{self, HealthRequest, HealthResponse};
use crate::server::api_error::{Result, api_error};
use crate::server::entry_point::EntryPoint;

const SERVING: i32 = 1;
const NOT_SERVING: i32 = 2;
const SERVICE_UNKNOWN: i32 = 3;
const WATCH_INTERVAL: Duration = Duration::from_millis(500);

pub fn check(server: &EntryPoint, request: &HealthRequest) -> Result<HealthResponse> {
    match request.service.as_str() {
        "" | protocol::SERVICE => Ok(HealthResponse { status: if server.is_ready() { SERVING } else { NOT_SERVING } }),
        "liveness" => Ok(HealthResponse { status: SERVING }),
        other => Err(api_error!(NotFound, "there is no service {other:?}")),
    }
}

struct HealthWatch {
    server: EntryPoint,
    request: HealthRequest,
    last_sent: Option<i32>,
    is_closing: bool,
}

/// Yields the current status, and then each change until the server closes.
pub fn watch(server: EntryPoint, request: HealthRequest) -> impl Stream<Item = HealthResponse> + Send {
    stream::unfold(HealthWatch { server, request, last_sent: None, is_closing: false }, async |mut watch| {
        loop {
            let status = check(&watch.server, &watch.request).map_or(SERVICE_UNKNOWN, |response| response.status);
            if watch.last_sent != Some(status) {
                watch.last_sent = Some(status);
                return Some((HealthResponse { status }, watch));
            }
            if watch.is_closing {
                return None;
            }
            watch.is_closing = tokio::time::timeout(WATCH_INTERVAL, watch.server.closing()).await.is_ok();
        }
    })
}
