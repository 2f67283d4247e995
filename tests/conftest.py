import os
import socket

# Tests run side by side, one to a core. Set before torch starts, and inherited by commands.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from helpers import TINY_ADAPT

from dermadapt import adapt
from dermadapt.cli.main import main
from dermadapt.data.synthetic import write_clinics


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DERMADAPT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.pop("PL_GLOBAL_SEED", None)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DERMADAPT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def offline(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("the network was used")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


@pytest.fixture(scope="session")
def clinics(tmp_path_factory):
    """Two tables of 61 images: an odd number, which no two ranks can share evenly."""
    return write_clinics(tmp_path_factory.mktemp("clinics"), count=61, side=40)


@pytest.fixture(scope="session")
def adapted(clinics, tmp_path_factory, private_cache):
    return adapt(*clinics, tmp_path_factory.mktemp("adapted"), device="cpu", **TINY_ADAPT)


@pytest.fixture
def command(capsys):
    """Run the real entry point. Gives its status and all that it printed."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run
