//! What a text call promises: its options, packing, limits, deadlines, cancellation, and one version for each answer.

use std::fs;
use std::time::Duration;

use tempfile::TempDir;
use test_macros::{test_needing, test_on};
use vkserve::text::{Input, MAX_CALL_TEXTS};
use vkserve::{Engine, ErrorKind, Model, ModelSpec, Result, Tensor};

use crate::common::checkpoints::Checkpoint;
use crate::common::relative_error;
use crate::common::target::Target;

fn load(name: &str, options: fn(ModelSpec) -> ModelSpec) -> (Engine, Model) {
    let engine = Target::Cpu.start();
    let model = engine.load(name, options(ModelSpec::file(Checkpoint::named(name).folder))).wait().unwrap();
    (engine, model)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(answer: Result<T>, kind: ErrorKind, cause: &str) {
    let error = answer.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}

/// Texts of 1 to 60 words.
fn mixed_texts(count: usize) -> Vec<String> {
    let mut rng = fastrand::Rng::with_seed(3);
    let words = ["red", "wine", "cat", "sleeps", "seven", "under"];
    (0..count).map(|_| (0..rng.usize(1..=60)).map(|_| words[rng.usize(..6)]).collect::<Vec<_>>().join(" ")).collect()
}

#[test_on(cpu, portable_f32, hopper_f16; fixtures)]
fn texts_that_share_batches_get_their_solo_answers(target: Target) {
    let texts = mixed_texts(60);
    target.with_model(ModelSpec::file(Checkpoint::named("mpnet").folder).token_budget(300).max_batch(11), |model| {
        let calls: Vec<_> = texts.chunks(13).map(|texts| model.embed(texts)).collect();
        let together: Vec<_> = calls.into_iter().flat_map(|call| call.wait().unwrap().results).collect();
        let stats = model.stats();
        assert!(stats.rows == 60 && (6..20).contains(&stats.batches), "{} batches", stats.batches);
        for (text, shared) in texts.iter().zip(&together).step_by(3) {
            let error = relative_error(shared, &model.embed([text]).wait().unwrap()[0]);
            assert!(error < target.tolerance(), "{text}: {error}");
        }
    });
}

#[test_needing(fixtures)]
fn a_large_call_keeps_its_order_and_waits_for_room_in_a_small_queue() {
    let (_engine, model) = load("modernbert", |spec| spec.queue_capacity(2));
    let texts = mixed_texts(5000);
    let answer = model.embed(&texts).wait().unwrap();
    let tokens = model.request().text().tokenize(&texts).wait().unwrap();
    assert_eq!((answer.len(), answer.tokens), (5000, tokens.tokens));
    for index in [0, 255, 256, 2500, 4999] {
        assert!(relative_error(&answer[index], &model.embed([&texts[index]]).wait().unwrap()[0]) < 1e-5);
    }
}

#[test_needing(fixtures)]
fn a_checkpoint_that_the_budget_has_parked_gives_the_same_answers() {
    let checkpoint = Checkpoint::named("minilm");
    let engine = Target::Cpu.builder().memory_budget(150 << 20).start().unwrap();
    let [first, second] =
        ["first", "second"].map(|name| engine.load(name, ModelSpec::file(&checkpoint.folder)).wait().unwrap());
    for model in [&first, &second, &first] {
        checkpoint.assert_rows(&model.embed(&checkpoint.texts).wait().unwrap());
    }
    assert!(first.stats().evictions >= 2);
}

#[test_needing(fixtures)]
fn one_texts_nan_does_not_reach_its_neighbours() {
    const POISONED: usize = 2417;
    let checkpoint = Checkpoint::named("mpnet");
    let folder = TempDir::new().unwrap();
    checkpoint.copy_to(folder.path());
    let path = folder.path().join("model.safetensors");
    let mut file = fs::read(&path).unwrap();
    // The table of tokens comes first, with rows of 30 numbers.
    let row = 8 + u64::from_le_bytes(*file.first_chunk().unwrap()) as usize + POISONED * 30 * 4;
    file[row..row + 4].copy_from_slice(&f32::NAN.to_le_bytes());
    fs::write(path, file).unwrap();
    Target::Cpu.with_model(ModelSpec::file(folder.path()), |model| {
        let answer = model.embed([vec![0, 5, 2], vec![0, POISONED as u32, 2], vec![0, 6, 2]]).wait().unwrap();
        assert_eq!(answer.iter().map(|vector| vector[0].is_nan()).collect::<Vec<_>>(), [false, true, false]);
    });
}

#[test_needing(fixtures)]
fn token_ids_and_tensors_give_what_the_text_gives() {
    let (_engine, model) = load("bert", |spec| spec);
    let long = "word ".repeat(200);
    let uncut = model.request().text().truncate(false).tokenize(["red wine", &long]).wait().unwrap();
    let ids = uncut.iter().map(|tokens| tokens.iter().map(|token| token.id).collect::<Vec<_>>());
    let of_text = model.embed(["red wine", &long]).wait().unwrap();
    assert_eq!((of_text.tokens, uncut.tokens), (4 + 77, 4 + 202));
    assert_eq!(model.embed(ids).wait().unwrap(), of_text);

    let rows =
        [[101_i64, 2417, 4511, 102, 0], [1, 1, 1, 1, 0], [0; 5]].map(|row| Tensor::new([1, 5], row.into()).unwrap());
    let outputs = model.infer(["input_ids", "attention_mask", "token_type_ids"].into_iter().zip(rows)).wait().unwrap();
    assert!(relative_error(outputs["sentence_embedding"].as_slice().unwrap(), &of_text[0]) < 1e-5);
}

#[test_needing(fixtures)]
fn dimensions_normalisation_and_prompts_follow_their_options() {
    let length = |vector: &[f32]| vector.iter().map(|value| value * value).sum::<f32>().sqrt();
    let (_engine, normalized) = load("bert", |spec| spec);
    let whole = normalized.embed(["a cat"]).wait().unwrap();
    let cut = normalized.request().text().dimensions(5).embed(["a cat"]).wait().unwrap();
    let expected: Vec<_> = whole[0][..5].iter().map(|value| value / length(&whole[0][..5])).collect();
    assert!(relative_error(&cut[0], &expected) < 1e-6);

    let (_engine, prompted) = load("roberta", |spec| spec);
    let options = prompted.request().text();
    let usual = options.embed(["a cat"]).wait().unwrap();
    assert!(length(&usual[0]) > 2.0);
    assert!((length(&options.clone().normalize(true).embed(["a cat"]).wait().unwrap()[0]) - 1.0).abs() < 1e-6);
    assert_eq!(options.clone().prompt_name("passage").embed(["a cat"]).wait().unwrap(), usual);
    assert_eq!(options.clone().prompt_name("query").tokenize(["a"]).wait().unwrap()[0][1].text, "query");
    assert_refused(options.prompt_name("q").embed(["a"]).wait(), ErrorKind::InvalidInput, "[\"passage\", \"query\"]");
}

#[test_needing(fixtures)]
fn bad_calls_name_their_cause() {
    let (_engine, model) = load("bert", |spec| spec.truncate(false));
    let long = "word ".repeat(200);
    let cases: [(Vec<Input>, &str); 5] = [
        (vec![], "the list of texts is empty"),
        (vec!["a".into(); MAX_CALL_TEXTS + 1], "at most 16384"),
        (vec!["a".into(), long.as_str().into()], "text 1: it has 202 tokens, and the model takes at most 77"),
        (vec![vec![101, 30522].into()], "the token id 30522 is outside the model's vocabulary"),
        (vec![Input::Tokens(Vec::new())], "text 0: it has no token"),
    ];
    for (inputs, cause) in cases {
        assert_refused(model.embed(inputs).wait(), ErrorKind::InvalidInput, cause);
    }
    assert_eq!(model.request().text().truncate(true).embed([&long]).wait().unwrap().tokens, 77);
    assert_refused(model.rerank("a", ["b"]).wait(), ErrorKind::InvalidInput, "cannot rerank; its task is to embed");
    assert_refused(
        model.request().text().dimensions(20).embed(["a"]).wait(),
        ErrorKind::InvalidInput,
        "the model has 19",
    );

    let (_engine, reranker) = load("bert-reranker", |spec| spec);
    assert_refused(
        reranker.rerank(&long.repeat(100), vec!["a"; 1000]).wait(),
        ErrorKind::InvalidInput,
        "bytes; one call",
    );
}

#[test_needing(fixtures)]
fn deadlines_cancellation_and_a_shutdown_end_a_call() {
    // No batch leaves the queue before it is full.
    let (engine, model) = load("bert", |spec| spec.batch_delay(Duration::from_secs(3600)));
    let texts = mixed_texts(100);
    for texts in [&texts[..1], &texts] {
        assert_refused(
            model.request().timeout(Duration::ZERO).text().embed(texts).wait(),
            ErrorKind::DeadlineExceeded,
            "",
        );
    }
    drop(model.embed(["a"]));
    assert_eq!(model.stats().requests.cancelled, 1);
    let waiting = model.embed(&texts);
    engine.shutdown().wait().unwrap();
    // A shutdown may still run what is queued.
    assert!(waiting.wait().map_or_else(|error| error.kind() == ErrorKind::Stopped, |answer| answer.len() == 100));
    assert_refused(model.embed(&texts).wait(), ErrorKind::Stopped, "");
}

#[test_needing(fixtures)]
fn a_call_across_a_swap_is_answered_by_one_version_and_its_tokenizer() {
    let (engine, model) = load("bert", |spec| spec);
    let texts = mixed_texts(5000);
    // Only a call's first jobs start before it is awaited.
    let call = model.embed(&texts);
    engine.swap("bert", ModelSpec::file(Checkpoint::named("modernbert").folder)).wait().unwrap();
    let answer = call.wait().unwrap();
    assert!(answer.version == 2 && answer.iter().all(|vector| vector.len() == 30));
    assert!(relative_error(&answer[0], &model.embed(&texts[..1]).wait().unwrap()[0]) < 1e-5);
}
