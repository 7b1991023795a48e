//! `ModelStreamInfer`: many inferences on one bidirectional stream, with a window that adapts to the size of the responses.

use std::pin::pin;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;

use super::call::GrpcCall;
use super::inference::{decode_request, infer};
use super::message::RequestMessage;
use super::reader::MessageReader;
use super::response::EncodedMessage;
use crate::protocol::{InferResponse, Parameter};
use crate::server::api_error::Result;
use crate::server::memory_limit::MemoryPermit;
use crate::server::outgoing::{BufferedResponse, SendQueue};

/// The most requests of one stream that are running or unread. Further requests wait in the connection.
const MAX_WINDOW: usize = 64;
/// The window until the first response has shown how large the stream's responses are.
const INITIAL_WINDOW: usize = 8;
/// One stream aims to use no more than the limit on unread responses divided by this.
const LIMIT_DIVISOR: usize = 8;

/// Responses keep the order of their requests, and a request that fails does not end the stream. If the client reads
/// slowly, the server reads its requests slowly too.
pub async fn serve(call: GrpcCall, messages: MessageReader, mut queue: SendQueue) -> Result<()> {
    let mut messages = pin!(messages.into_stream(call.server.clone()));
    let mut running = FuturesOrdered::new();
    let budget = call.server.options.max_outgoing() / LIMIT_DIVISOR;
    let mut window = INITIAL_WINDOW;
    // This maximum decays, so that one large response does not shrink the window for good.
    let mut largest_recent_response = 1;
    // A message that has been begun is read to its end even if the window closes, because its client is being timed.
    let mut is_reading = false;
    // Set once no more requests will be read. The call ends with this status when all responses have been sent.
    let mut final_status = None;
    loop {
        if running.is_empty()
            && queue.is_empty()
            && let Some(status) = final_status
        {
            return status;
        }
        is_reading |= final_status.is_none() && running.len() + queue.len() < window;
        tokio::select! {
            biased;
            Some(response) = running.next() => match response {
                Ok(response) => {
                    let decayed = largest_recent_response - largest_recent_response / 8;
                    largest_recent_response = BufferedResponse::size(&response).max(decayed);
                    window = (budget / largest_recent_response).clamp(1, MAX_WINDOW);
                    queue.push(response);
                }
                Err(error) => {
                    running.clear();
                    is_reading = false;
                    final_status = Some(Err(error));
                }
            },
            sent = queue.send_chunk(), if !queue.is_empty() => sent?,
            message = messages.next(), if is_reading => {
                is_reading = false;
                match message {
                    Some(Ok((message, permit))) => running.push_back(answer(&call, message, permit)),
                    Some(Err(error)) => {
                        call.record_response(Some(&error));
                        final_status = Some(Err(error));
                    }
                    None => final_status = Some(Ok(())),
                }
            }
        }
    }
}

/// An error of the request becomes a response. This fails only if even that response is over the limit.
async fn answer(stream: &GrpcCall, message: RequestMessage, permit: MemoryPermit) -> Result<BufferedResponse> {
    let call = GrpcCall { started: Instant::now(), timeout: None, ..stream.clone() };
    let frame = |mut response: InferResponse, permit, error_message| {
        let is_final = Parameter { flag: Some(true), ..Parameter::default() };
        response.parameters.insert("triton_final_response".into(), is_final);
        call.frame(EncodedMessage::inference(response, permit).into_stream_response(error_message))
    };
    let request = decode_request(message);
    let id = request.as_ref().map(|request| request.message.id.clone()).unwrap_or_default();
    let outcome = async {
        let (response, permit) = infer(&call, request?, permit).await?;
        frame(response, permit, String::new()).await
    };
    let outcome = outcome.await;
    call.record_response(outcome.as_ref().err());
    match outcome {
        Ok(response) => Ok(response),
        Err(error) => {
            frame(InferResponse { id, ..InferResponse::default() }, MemoryPermit::default(), error.message).await
        }
    }
}
