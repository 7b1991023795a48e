"""The pytest fixtures that start programs, and the environment that the clients need."""

import functools
import os

import pytest

pytest.register_assert_rewrite("clients", "fleet", "processes", "references")

from processes import Launcher  # noqa: E402
from references import copy_model  # noqa: E402

# A proxy of the user's must not come between the clients and the server.
os.environ.update(no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")
os.environ.pop("VKSERVE_TOKEN", None)
# No child process uses its parent's channels, and gRPC's fork handlers can stall a child that only means to exec.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"


def new_launcher(tmp_path_factory):
    launcher = Launcher(tmp_path_factory.mktemp("processes"))
    yield launcher
    launcher.close()


launcher = pytest.fixture(new_launcher, name="launcher")
module_launcher = pytest.fixture(new_launcher, name="module_launcher", scope="module")


@pytest.fixture(scope="module")
def serve_trained(module_launcher):
    """Gives a function that serves a trained model. Each has its own server, so a missing one skips only its tests."""

    @functools.cache
    def serve(name):
        repository = module_launcher.folder / name
        copy_model(name, repository)
        return module_launcher.serve(repository)

    return serve
