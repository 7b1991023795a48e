"""Tests three replicas behind a real HAProxy, with more models than one replica can hold."""

import itertools
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from clients import PROTOCOLS, Client
from fleet import BUDGET, HOSTS, MODEL_BYTES, MODELS, Fleet
from processes import TIMEOUT, wait_until
from test_sequences import ADDER, adder_config, step, write
from tritonclient.utils import InferenceServerException

# This many rows make a request as large as a 3x224x224 image, which the proxy must be able to retry.
LARGE_ROWS = 37


@pytest.fixture
def fleet(launcher):
    return Fleet(launcher)


def loaded_models(replica):
    return {model["name"] for model in replica.status()["models"]}


@contextmanager
def traffic(fleet):
    """Runs six callers that never retry. Gives a function that waits until each has had `more` right answers."""
    stop = threading.Event()
    counts = [0] * 6

    def caller(number):
        choose = random.Random(number).choice
        with Client(PROTOCOLS[number % 2], fleet) as client:
            while not stop.wait(0.02):
                client.assert_answers(choose(fleet.models), choose([1, 1, 3, LARGE_ROWS]))
                counts[number] += 1

    def await_answers(more):
        def reached(goals):
            for future in callers:
                assert not future.done(), future.result()
            return all(count >= goal for count, goal in zip(counts, goals, strict=True))

        goals = [count + more for count in counts]
        wait_until(lambda: reached(goals), "the callers are answered")

    with ThreadPoolExecutor(len(counts)) as pool:
        callers = [pool.submit(caller, number) for number in range(len(counts))]
        try:
            yield await_answers
        finally:
            stop.set()
    for future in callers:
        future.result()
    print(f"{sum(counts)} right answers")


def test_each_model_is_routed_to_one_replica_for_both_protocols(fleet):
    for protocol in PROTOCOLS:
        with Client(protocol, fleet) as client:
            for model, rows in itertools.product(fleet.models, [1, LARGE_ROWS, 2 * LARGE_ROWS]):
                client.assert_answers(model, rows)
    placements = [loaded_models(replica) for replica in fleet.replicas]
    assert all(placements) and sorted(itertools.chain(*placements)) == sorted(model.name for model in fleet.models)


def test_sequences_stay_with_their_replica_under_load_and_fail_loudly_without_it(fleet):
    write(fleet.repository / "adder", ADDER, adder_config())

    def run_sequence(number):
        with Client(PROTOCOLS[number % 2], fleet) as own, Client(PROTOCOLS[1 - number % 2], fleet) as other:
            assert step(own, "adder", number, 1, sequence_start=True) == 1
            for total in range(2, 30):
                assert step(other if total % 3 == 0 else own, "adder", number, 1) == total

    # This many callers of one model would make the proxy pass ordinary requests on to other replicas.
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(run_sequence, range(1, 17)))
    holds_model = ["adder" in loaded_models(replica) for replica in fleet.replicas]
    assert holds_model.count(True) == 1

    fleet.replicas[holds_model.index(True)].kill()
    fleet.await_up([not holds for holds in holds_model])
    with Client("http", fleet) as client:
        with pytest.raises(InferenceServerException, match="no open sequence 1"):
            step(client, "adder", 1, 1)
        assert step(client, "adder", 1, 1, sequence_start=True) == 1


def test_calls_whose_model_the_proxy_cannot_read_are_answered(fleet):
    with Client("grpc", fleet) as client:
        client.assert_answers(fleet.models[0], compression_algorithm="gzip")
        client.assert_answers_on_a_stream(fleet.models[:3])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_proxy_refuses_a_load_that_would_reach_one_replica(fleet, protocol):
    with Client(protocol, fleet) as client:
        for change in (client.raw.load_model, client.raw.unload_model):
            with pytest.raises(InferenceServerException, match="403"):
                change("model-0")
        assert len(client.states()) == MODELS


def test_no_request_fails_while_one_replica_is_killed_and_another_restarted(fleet):
    assert MODELS * MODEL_BYTES > BUDGET
    killed, restarted, survivor = fleet.replicas
    with traffic(fleet) as await_answers:
        await_answers(20)

        # The replica is stopped first, so that it dies while it holds requests of both protocols.
        killed.child.send_signal(signal.SIGSTOP)
        wait_until(lambda: all(int(held) > 0 for held, _, _ in fleet.column("scur")), "the replica holds requests")
        killed.kill()
        await_answers(20)
        fleet.await_up([False, True, True])

        restarted.child.terminate()
        assert restarted.child.wait(TIMEOUT) == 0
        await_answers(20)
        fleet.await_up([False, False, True])
        wait_until(lambda: len(loaded_models(survivor)) == MODELS, "one replica serves every model")

        restarted = fleet.start(HOSTS[1])
        fleet.await_up([False, True, True])
        wait_until(lambda: loaded_models(restarted), "the new replica serves")
        await_answers(20)

    status = survivor.status()
    assert sum(model["evictions"] for model in status["models"]) > 0
    assert 0 < status["devices"][0]["reserved_bytes"] <= BUDGET
