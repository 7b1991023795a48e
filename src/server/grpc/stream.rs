//! `ModelStreamInfer`: many inferences on one call.

use std::pin::pin;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use prost::bytes::Bytes;

use super::call::Call;
use super::inference::{infer, read};
use super::messages::Messages;
use super::reply::Reply;
use crate::protocol::{InferResponse, Parameter};
use crate::server::failure::Result;
use crate::server::room::Room;
use crate::server::unread::{Outbox, Unread};

/// The most requests of one stream that are under way or unread. The others wait in the connection.
const MOST_OPEN: usize = 64;
/// The same limit, until an answer has shown how large the stream's answers are.
const MOST_OPEN_AT_FIRST: usize = 8;
/// One stream aims to hold no more than this fraction of the limit on unread answers.
const SHARE: usize = 8;

/// Answers keep the order of their requests. A request that fails does not end the stream. A client that reads slowly
/// slows the intake of its requests.
pub async fn serve(call: Call, messages: Messages, mut outbox: Outbox) -> Result<()> {
    let mut messages = pin!(messages.all(call.front.clone()));
    let mut running = FuturesOrdered::new();
    let budget = call.front.settings.max_outgoing() / SHARE;
    let mut most_open = MOST_OPEN_AT_FIRST;
    // The size of the largest recent answer. It decays, so that one large answer does not slow a stream for good.
    let mut largest = 1;
    // Once begun, a message is read to its end, because its client is being timed.
    let mut is_reading = false;
    // How the client's side ended.
    let mut end = None;
    loop {
        if running.is_empty()
            && outbox.is_empty()
            && let Some(end) = end
        {
            return end;
        }
        is_reading |= end.is_none() && running.len() + outbox.len() < most_open;
        tokio::select! {
            biased;
            Some(answer) = running.next() => match answer {
                Ok(answer) => {
                    largest = Unread::size(&answer).max(largest - largest / 8);
                    most_open = (budget / largest).clamp(1, MOST_OPEN);
                    outbox.push(answer);
                }
                Err(failure) => {
                    running.clear();
                    is_reading = false;
                    end = Some(Err(failure));
                }
            },
            sent = outbox.send_chunk(), if !outbox.is_empty() => sent?,
            message = messages.next(), if is_reading => {
                is_reading = false;
                match message.transpose().inspect_err(|failure| call.count(Some(failure))) {
                    Ok(Some((message, room))) => running.push_back(answer(&call, message, room)),
                    outcome => end = Some(outcome.map(drop)),
                }
            }
        }
    }
}

/// Fails only if there is no room even for the request's error.
async fn answer(stream: &Call, message: Bytes, room: Room) -> Result<Unread> {
    let call = Call { began: Instant::now(), timeout: None, ..stream.clone() };
    let frame = |mut response: InferResponse, room, error_message| {
        let last = Parameter { flag: Some(true), ..Parameter::default() };
        response.parameters.insert("triton_final_response".into(), last);
        call.frame(Reply::inference(response, room).on_stream(error_message))
    };
    let request = read(message);
    let id = request.as_ref().map(|request| request.id.clone()).unwrap_or_default();
    let outcome = async {
        let (response, room) = infer(&call, request?, room).await?;
        frame(response, room, String::new()).await
    };
    let outcome = outcome.await;
    call.count(outcome.as_ref().err());
    match outcome {
        Ok(answer) => Ok(answer),
        Err(failure) => frame(InferResponse { id, ..InferResponse::default() }, Room::default(), failure.message).await,
    }
}
