//! `grpc.health.v1.Health`, which Kubernetes and gRPC's load balancers ask.

use std::time::Duration;

use futures_util::stream::{self, Stream};

use crate::protocol::{self, HealthRequest, HealthResponse};
use crate::server::failure::{Result, failure};
use crate::server::front::Front;

pub const SERVICE: &str = "grpc.health.v1.Health";

const SERVING: i32 = 1;
const NOT_SERVING: i32 = 2;
const SERVICE_UNKNOWN: i32 = 3;
/// How often a watch looks.
const INTERVAL: Duration = Duration::from_millis(500);

pub fn check(front: &Front, request: &HealthRequest) -> Result<HealthResponse> {
    match request.service.as_str() {
        "" | protocol::SERVICE => Ok(HealthResponse { status: if front.is_ready() { SERVING } else { NOT_SERVING } }),
        "liveness" => Ok(HealthResponse { status: SERVING }),
        other => Err(failure!(Unknown, "there is no service {other:?}")),
    }
}

/// The status now, and each change of it until the server closes.
pub fn watch(front: Front, request: HealthRequest) -> impl Stream<Item = HealthResponse> + Send {
    stream::unfold((front, request, 0, false), async |(front, request, told, mut closed)| {
        loop {
            let status = check(&front, &request).map_or(SERVICE_UNKNOWN, |response| response.status);
            if status != told {
                return Some((HealthResponse { status }, (front, request, status, closed)));
            } else if closed {
                return None;
            }
            closed = tokio::time::timeout(INTERVAL, front.closing()).await.is_ok();
        }
    })
}
