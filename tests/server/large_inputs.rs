//! Inputs that are large enough to be read into reused buffers, and gRPC messages that arrive in pieces.

use futures_util::stream;
use http_body_util::StreamBody;
use hyper::body::Frame;
use prost::Message;
use prost::bytes::Bytes;
use tonic::Code;
use tonic::body::Body;
use vkserve::{DType, Tensor};

use crate::build::{self, F32, TYPES, graph, input};
use crate::grpc::{self, InferRequest, InferResponse, RUNTIME, StreamResponse, first_output, framed, request};
use crate::inference::binary_request;
use crate::test_server::{TestRepository, identity};

const LARGE: usize = 20_000;

/// No byte is over 63, so that no float is a NaN.
fn random(dtype: DType, len: usize) -> Tensor {
    let bytes = Vec::from_iter((0..len * dtype.size()).map(|_| fastrand::u8(..64)));
    Tensor::from_bytes(dtype, [len], &bytes).unwrap()
}

/// A repository with `join`, which concatenates its inputs `a`, `b` and `c`.
fn join_repository() -> TestRepository {
    let inputs = ["a", "b", "c"].map(|name| input(name, F32, &[-1])).into();
    let nodes = vec![build::node_with("y = Concat a b c", [build::int("axis", 0)])];
    TestRepository::new().with("join.onnx", build::model(18, graph(inputs, nodes, "y")).encode_to_vec())
}

/// A request to `join` with inputs of these lengths, and the bytes of its answer.
fn join_request(lengths: [usize; 3]) -> (InferRequest, Vec<u8>) {
    let mut message = InferRequest { model_name: "join".into(), ..InferRequest::default() };
    for (name, len) in ["a", "b", "c"].into_iter().zip(lengths) {
        let mut single = request("join", &random(DType::F32, len));
        single.inputs[0].name = name.into();
        message.inputs.append(&mut single.inputs);
        message.raw_input_contents.append(&mut single.raw_input_contents);
    }
    let joined = message.raw_input_contents.concat();
    (message, joined)
}

#[test]
fn a_large_input_of_any_type_comes_back_whatever_its_buffer_held_before() {
    let add =
        |folder: TestRepository, (element, dtype)| folder.with(&format!("{dtype}.onnx"), identity(element, &[-1]));
    let server = TYPES.into_iter().fold(TestRepository::new(), add).serve();
    for (_, dtype) in TYPES {
        let model = dtype.to_string();
        for len in [LARGE / dtype.size(), LARGE / dtype.size() - 101] {
            let [first, second] = [(); 2].map(|()| random(dtype, len));
            let answer = server.http.infer_binary(&model, &binary_request(&first), first.as_bytes());
            assert!(answer.binary().1 == first.as_bytes(), "{dtype}");
            assert!(first_output(server.grpc.infer(request(&model, &second)).unwrap()) == second, "{dtype}");
        }
    }
    let x = random(DType::F32, LARGE);
    server.http.infer_binary("f32", &binary_request(&x), &x.as_bytes()[1..]).refuses(400, "after 79999 of its 80000");
}

#[test]
fn large_and_small_inputs_keep_their_places_in_a_call_and_in_a_stream() {
    let server = join_repository().serve();
    let cases = [[LARGE, 1, LARGE + 1], [3, LARGE, 0], [0, 5, LARGE], [1500, 1500, 1500]].map(join_request);
    for (message, joined) in &cases {
        assert!(server.grpc.infer(message.clone()).unwrap().raw_output_contents[0] == *joined);
    }
    let messages = stream::iter(cases.clone().map(|(message, _)| message.into()));
    let mut replies = RUNTIME.block_on(server.grpc.clone().open("ModelStreamInfer", messages)).unwrap().into_inner();
    for (_, joined) in &cases {
        let reply = grpc::next::<StreamResponse>(&mut replies).unwrap();
        assert!(reply.infer_response.unwrap().raw_output_contents[0] == *joined);
    }
}

#[test]
fn an_input_that_the_pool_has_no_room_for_is_read_all_the_same() {
    // The pool has a sixteenth of this, which is enough for the second input only.
    let server = join_repository().with("same.onnx", identity(F32, &[-1])).serve_with(|it| it.max_incoming(1 << 20));
    let (message, joined) = join_request([LARGE, LARGE / 2, LARGE]);
    assert!(server.grpc.infer(message).unwrap().raw_output_contents[0] == joined);
    let x = random(DType::F32, LARGE);
    assert!(server.http.infer_binary("same", &binary_request(&x), x.as_bytes()).binary().1 == x.as_bytes());
}

#[test]
fn the_fields_of_a_large_message_may_come_in_any_order_and_in_any_pieces() {
    let server = join_repository().serve();
    let (mut message, joined) = join_request([LARGE, LARGE, 2]);
    let raw_contents = std::mem::take(&mut message.raw_input_contents).into_iter();
    let raw_field = |bytes| InferRequest { raw_input_contents: vec![bytes], ..InferRequest::default() }.encode_to_vec();
    let raw_fields = Vec::from_iter(raw_contents.map(raw_field));
    let [a, b, c] = [0, 1, 2].map(|index| &raw_fields[index][..]);
    let head = &message.encode_to_vec()[..];
    // Field 15 with the number 1, which no version of the protocol has.
    let unknown = &[15 << 3, 1][..];
    for fields in [[a, b, c, head, unknown], [head, a, unknown, b, c]] {
        let encoded = fields.concat();
        let answer: InferResponse = server.grpc.call("ModelInfer", grpc::OutgoingMessage::encoded(&encoded)).unwrap();
        assert!(answer.raw_output_contents[0] == joined);

        let bytes = Bytes::from(framed(&encoded));
        let pieces = (0..100).map(|at| bytes.slice(at..at + 1)).chain([bytes.slice(100..)]);
        let frames = Vec::from_iter(pieces.map(|piece| Ok::<_, tonic::Status>(Frame::data(piece))));
        server.grpc.body("ModelInfer", Body::new(StreamBody::new(stream::iter(frames)))).unwrap();
    }
}

#[test]
fn a_broken_large_message_is_refused_and_holds_no_memory() {
    let server = join_repository().serve();
    let (mut message, _) = join_request([1, 1, LARGE]);
    let encoded = message.encode_to_vec();
    let size = encoded.len();
    let refuses = |body, cause: &str| grpc::refuses(server.grpc.raw("ModelInfer", body), Code::InvalidArgument, cause);
    for kept in [0, 1, 2, size / 2, size - 1] {
        refuses(framed(&encoded)[..5 + kept].to_vec(), &format!("ends after {kept} of a message's {size} bytes"));
    }
    refuses(framed(&encoded[..size - 1]), "buffer underflow");
    refuses(framed(&[0xff; LARGE]), "invalid varint");
    refuses(framed(&[7 << 3 | 2, 0].repeat(LARGE)), "more than 4096 fields");
    message.inputs[2].shape[0] += 1;
    refuses(framed(&message.encode_to_vec()), "takes 80004 bytes, not 80000");
    assert_eq!(server.http.metric("vkserve_incoming_bytes"), Some(0.0));
}
