"""The unmodified clients of OpenAI, Cohere, the Hugging Face hub and Triton, against two models in one server."""

import json

import cohere
import numpy as np
import openai
import pytest
from clients import PROTOCOLS, Client
from fleet import Fleet
from huggingface_hub import InferenceClient
from processes import fetch_json
from references import fixture_folder

TOKEN = "s3cret"


def answers(name):
    return json.loads((fixture_folder("checkpoints") / name / "answers.json").read_text())


def assert_rows(actual, name):
    expected = np.array(answers(name)["rows"])
    error = np.linalg.norm(np.array(actual)[:, : expected.shape[1]] - expected) / np.linalg.norm(expected)
    assert error < 1e-4


def serve(launcher, **environment):
    folder = fixture_folder("checkpoints")
    return launcher.serve(folder / "minilm", folder / "ms-marco", **environment)


@pytest.fixture(scope="module")
def server(module_launcher):
    return serve(module_launcher)


@pytest.fixture(scope="module")
def url(module_launcher):
    return f"http://{serve(module_launcher, VKSERVE_TOKEN=TOKEN).http}"


def test_openai(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=TOKEN, max_retries=0)
    assert [model.id for model in client.models.list()] == ["minilm", "ms-marco"]
    assert client.models.retrieve("minilm").id == "minilm"
    texts = answers("minilm")["texts"]
    for form in ({}, {"encoding_format": "float"}):
        assert_rows(
            [entry.embedding for entry in client.embeddings.create(model="minilm", input=texts, **form).data], "minilm"
        )
    short = client.embeddings.create(model="minilm", input="red wine", dimensions=64)
    assert (len(short.data[0].embedding), short.usage.total_tokens) == (64, 4)
    with pytest.raises(openai.NotFoundError, match="absent"):
        client.embeddings.create(model="absent", input="a")
    with pytest.raises(openai.BadRequestError, match="at most 256"):
        client.embeddings.create(model="minilm", input=texts, extra_body={"truncate": False})
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_cohere(url, kind):
    client = kind(api_key=TOKEN, base_url=url)
    expected = answers("ms-marco")
    scores = 1 / (1 + np.exp(-np.ravel(expected["rows"])))
    results = client.rerank(model="ms-marco", query=expected["query"], documents=expected["texts"], top_n=3).results
    assert [result.index for result in results] == list(np.argsort(-scores)[:3])
    np.testing.assert_allclose([result.relevance_score for result in results], np.sort(scores)[:-4:-1], rtol=1e-3)
    with pytest.raises(cohere.BadRequestError, match="is empty"):
        client.rerank(model="ms-marco", query="a", documents=[])


def test_inference_client(url):
    texts = answers("minilm")["texts"]
    for address in (url, f"{url}/embed", f"{url}/models/minilm"):
        client = InferenceClient(address, token=TOKEN)
        assert_rows([client.feature_extraction(text)[0] for text in texts], "minilm")
    vectors = client.feature_extraction(texts)
    np.testing.assert_allclose(client.sentence_similarity(texts[0], texts), vectors @ vectors[0], atol=1e-5)
    for address in (url, f"{url}/predict", f"{url}/models/ms-marco"):
        (only,) = InferenceClient(address, token=TOKEN).text_classification(texts[0])
        assert only.label == "LABEL_0" and 0 < only.score < 1


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_tritonclient_sends_texts_and_pairs(server, protocol):
    expected = answers("ms-marco")
    texts = np.array([text.encode() for text in expected["texts"]], dtype=object)
    queries = np.full(len(texts), expected["query"].encode(), dtype=object)
    with Client(protocol, server) as client:
        assert_rows(client.infer("minilm", {"text": texts})["sentence_embedding"], "minilm")
        assert_rows(client.infer("ms-marco", {"text": queries, "text_pair": texts})["logits"], "ms-marco")


def test_the_proxy_routes_a_call_by_the_model_in_its_body(launcher):
    fleet = Fleet(launcher)
    names = [f"text-{number}" for number in range(6)]
    for name in names:
        (fleet.repository / name).symlink_to(fixture_folder("checkpoints") / "bert")
    for name in names:
        fetch_json(fleet.http, "/v1/embeddings", json.dumps({"input": ['"model": "x"'] * 50, "model": name}))
        fetch_json(fleet.http, "/embed", json.dumps({"model": name, "inputs": "a"}))
        fetch_json(fleet.http, f"/models/{name}", json.dumps({"inputs": "a"}))
        fetch_json(fleet.http, f"/v2/models/{name}")
    placements = [[model["name"] for model in replica.status()["models"]] for replica in fleet.replicas]
    assert sorted(name for placed in placements for name in placed) == names
    assert sum(map(bool, placements)) > 1
