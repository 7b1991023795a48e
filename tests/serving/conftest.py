import os

import pytest

pytest.register_assert_rewrite("fleet", "models", "rig")

from rig import Machine  # noqa: E402

# A proxy of the user's must not come between the clients and the server.
os.environ.update(no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")
os.environ.pop("VKSERVE_TOKEN", None)
# No child of ours uses its parent's channels, and gRPC's fork handlers can stall one that only means to exec.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"


def new_machine(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("machine"))
    yield machine
    machine.close()


machine = pytest.fixture(new_machine, name="machine")
module_machine = pytest.fixture(new_machine, name="module_machine", scope="module")
