"""More models than one replica holds, behind a real HAProxy."""

import itertools
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from clients import PROTOCOLS, Client
from fleet import BUDGET, HOSTS, MODEL_BYTES, MODELS, Fleet
from rig import PATIENCE, until
from tritonclient.utils import InferenceServerException

# Rows that make a request as large as a 3x224x224 picture, which the proxy must be able to send again.
LARGE = 37


@pytest.fixture
def fleet(machine):
    return Fleet(machine)


def loaded(replica):
    return {model["name"] for model in replica.status()["models"]}


@contextmanager
def traffic(fleet):
    """Six callers, who never try again. Gives a way to wait until each has had so many more right answers."""
    stop, counts = threading.Event(), [0] * 6

    def caller(number):
        choose = random.Random(number).choice
        with Client(PROTOCOLS[number % 2], fleet) as client:
            while not stop.wait(0.02):
                client.check(choose(fleet.models), choose([1, 1, 3, LARGE]))
                counts[number] += 1

    def answers(more):
        def reached(goals):
            for future in callers:
                assert not future.done(), future.result()
            return all(count >= goal for count, goal in zip(counts, goals, strict=True))

        goals = [count + more for count in counts]
        until(lambda: reached(goals), "the callers are answered")

    with ThreadPoolExecutor(len(counts)) as pool:
        callers = [pool.submit(caller, number) for number in range(len(counts))]
        try:
            yield answers
        finally:
            stop.set()
    for future in callers:
        future.result()
    print(f"{sum(counts)} right answers")


def test_each_model_has_one_home_for_both_protocols(fleet):
    for protocol in PROTOCOLS:
        with Client(protocol, fleet) as client:
            for model, rows in itertools.product(fleet.models, [1, LARGE, 2 * LARGE]):
                client.check(model, rows)
    homes = [loaded(replica) for replica in fleet.replicas]
    assert all(homes) and sorted(itertools.chain(*homes)) == sorted(model.name for model in fleet.models)


def test_calls_whose_model_the_proxy_cannot_read_are_answered(fleet):
    with Client("grpc", fleet) as client:
        client.check(fleet.models[0], compression_algorithm="gzip")
        client.check_stream(fleet.models[:3])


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
    with traffic(fleet) as answers:
        answers(20)

        # It is frozen first, so that it dies with requests of both protocols in its hands.
        killed.child.send_signal(signal.SIGSTOP)
        until(lambda: all(int(held) > 0 for held, _, _ in fleet.column("scur")), "the replica holds requests")
        killed.kill()
        answers(20)
        fleet.await_up([False, True, True])

        restarted.child.terminate()
        assert restarted.child.wait(PATIENCE) == 0
        answers(20)
        fleet.await_up([False, False, True])
        until(lambda: len(loaded(survivor)) == MODELS, "one replica serves every model")

        restarted = fleet.start(HOSTS[1])
        fleet.await_up([False, True, True])
        until(lambda: loaded(restarted), "the new replica serves")
        answers(20)

    status = survivor.status()
    assert sum(model["evictions"] for model in status["models"]) > 0
    assert 0 < status["devices"][0]["reserved_bytes"] <= BUDGET
