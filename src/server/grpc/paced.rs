//! A call's body, held to the limits of an intake. A stream may rest between its messages, but not inside one.

use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::body::Frame;
use prost::bytes::Bytes;
use tonic::Status;
use tonic::body::Body;

use crate::server::front::Front;
use crate::server::intake::Intake;

pub struct Paced {
    body: Body,
    intake: Option<Intake>,
    stream: Option<(Front, Progress)>,
}

/// How far the current message has come. Each follows a flag and four bytes of length.
#[derive(Default)]
struct Progress {
    prefix: u8,
    left: u32,
}

impl Paced {
    pub fn new(body: Body, front: &Front, is_stream: bool) -> Self {
        let stream = is_stream.then(|| (front.clone(), Progress::default()));
        Self { body, intake: (!is_stream).then(|| Intake::new(front)), stream }
    }
}

impl hyper::body::Body for Paced {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { body, intake, stream } = self.get_mut();
        let Poll::Ready(next) = Pin::new(body).poll_frame(context) else {
            // Only from here on, because until now the server may have been the one to hold the stream up.
            if let Some((front, _)) = stream.as_ref().filter(|(_, progress)| progress.prefix > 0) {
                intake.get_or_insert_with(|| Intake::new(front));
            }
            let late = intake.as_mut().map_or(Poll::Pending, |intake| intake.poll_timeout(context));
            return late.map(|failure| Some(Err(failure.into())));
        };
        if let Some(data) = next.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
            intake.iter_mut().try_for_each(|intake| intake.receive(data.len()))?;
            if stream.as_mut().is_some_and(|(_, progress)| progress.pass(data)) {
                *intake = None;
            }
        }
        Poll::Ready(next)
    }
}

impl Progress {
    /// Says whether a message ends within `data`.
    fn pass(&mut self, mut data: &[u8]) -> bool {
        let mut has_ended = false;
        while let [first, rest @ ..] = data {
            if self.prefix < 5 {
                // The flag is shifted out.
                (self.prefix, self.left, data) = (self.prefix + 1, self.left << 8 | u32::from(*first), rest);
            } else {
                let count = data.len().min(self.left as usize);
                (self.left, data) = (self.left - count as u32, &data[count..]);
            }
            if self.prefix == 5 && self.left == 0 {
                (self.prefix, has_ended) = (0, true);
            }
        }
        has_ended
    }
}
