import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import tests.ranks


def use_fork():
    tests.ranks.FORKSERVER_CONTEXT = multiprocessing.get_context("fork")


@pytest.fixture(scope="package")
def launch():
    """Run a function in one shared process, whose ranks are forked so that a framework is imported only once."""
    with ProcessPoolExecutor(1, tests.ranks.FORKSERVER_CONTEXT, use_fork) as launcher:
        yield lambda function, *args: launcher.submit(function, *args).result()
