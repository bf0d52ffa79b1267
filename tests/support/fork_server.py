"""Starts processes from a fork server, which imports torch and transformers once for all of them."""

import multiprocessing

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.fork_server_imports"])


def fork(function, *arguments):
    """Returns the started process."""
    process = _context.Process(target=function, args=arguments)
    process.start()
    return process
