//! Hosts several real models on one device at once, and calls them from many threads.

use std::time::Duration;

use test_macros::test_needing;
use vkserve::{Engine, ModelSpec, Precision, Tier};

use crate::common;
use crate::common::fixtures::Fixture;
use crate::common::target::{LONG_TIMEOUT, compare};

const THREADS: usize = 16;

/// A software driver is too slow for ResNet-50 and ViT under load, so this test hosts two small models.
#[test_needing(vulkan, matrix, fixtures)]
fn sixteen_threads_get_right_answers_from_two_small_models_on_the_matrix_tier() {
    check(&["minilm", "ocr-classifier"], 1);
}

#[test_needing(vulkan, matrix, gpu, fixtures, full)]
fn sixteen_threads_get_right_answers_from_three_large_models_on_the_matrix_tier() {
    check(&["resnet50-dynamo", "vit-dynamo", "minilm-torchscript"], 300);
}

/// Each thread sends `rounds` requests, to the models in turn. Each pass over the models takes their next case.
fn check(names: &[&str], rounds: usize) {
    let fixtures: Vec<_> = names.iter().map(|name| Fixture::named(name)).collect();
    let builder = Engine::builder().no_cache().stall_timeout(Duration::from_secs(600));
    let engine = builder.device(common::TestDevice::Vulkan.choice()).start().unwrap();
    let spec = |fixture: &Fixture| ModelSpec::file(fixture.model()).precision(Precision::F16).timeout(LONG_TIMEOUT);
    let loads: Vec<_> = names.iter().zip(&fixtures).map(|(&name, it)| engine.load(name, spec(it))).collect();
    let models: Vec<_> = loads.into_iter().map(|load| load.wait().unwrap()).collect();
    let mut cases: Vec<_> = fixtures.iter().map(Fixture::cases).collect();
    if rounds == 1 {
        // The first case is the smallest.
        cases.iter_mut().for_each(|cases| cases.truncate(1));
    }

    std::thread::scope(|scope| {
        for thread in 0..THREADS {
            let models = &models;
            let cases = &cases;
            scope.spawn(move || {
                for turn in thread..thread + rounds {
                    let model = &models[turn % models.len()];
                    let cases = &cases[turn % models.len()];
                    compare(model, &cases[turn / models.len() % cases.len()], 1e-2);
                }
            });
        }
    });

    let stats = engine.stats().models;
    assert_eq!(stats.iter().map(|model| model.requests.succeeded).sum::<u64>(), (THREADS * rounds) as u64);
    for model in stats {
        assert!(model.tier >= Some(Tier::Matrix), "{:?}", model.tier);
        assert_eq!((model.precision, &model.fallbacks[..]), (Precision::F16, &[][..]));
    }
    assert!(engine.shutdown().wait().unwrap().is_clean());
}
