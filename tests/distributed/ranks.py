"""Real processes over gloo, started once and given one function after another."""

import datetime
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import traceback
from unittest import mock

import torch.distributed as dist

_PATIENCE = 150  # seconds; a rank that waits for one that has refused shows as this


def _serve(rank, count, store, connection):
    timeout = datetime.timedelta(seconds=_PATIENCE)
    dist.init_process_group("gloo", f"file://{store}", timeout, count, rank)
    while True:
        module, name, arguments = pickle.loads(connection.recv_bytes())
        try:
            reply = getattr(importlib.import_module(module), name)(*arguments), None
        except BaseException:  # pytest's failures are not Exceptions
            reply = None, traceback.format_exc()
        connection.send_bytes(pickle.dumps(reply))


class Ranks:
    def __init__(self, count):
        self.count, self.processes, self._connections = count, [], []

    def _start(self):
        # Ranks are forked from one process that has imported torch and compiled the kernels.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["warm_up"])
        self._folder = tempfile.TemporaryDirectory()
        environment = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": "1",
        }
        with mock.patch.dict(os.environ, environment):
            for rank in range(self.count):
                ours, theirs = context.Pipe()
                arguments = rank, self.count, f"{self._folder.name}/store", theirs
                self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
                self.processes[-1].start()
                self._connections.append(ours)
                theirs.close()

    def run(self, function, *arguments):
        """Each rank's result. After a failure, the next call gets new processes."""
        if not self.processes:
            self._start()
        module = function.__module__.rpartition(".")[2]
        try:
            for connection in self._connections:
                connection.send_bytes(pickle.dumps((module, function.__name__, arguments)))
            return self._results()
        except BaseException:
            self.kill()
            raise

    def _results(self):
        results = {}
        while waiting := [each for rank, each in enumerate(self._connections) if rank not in results]:
            ready = multiprocessing.connection.wait(waiting, _PATIENCE)
            assert ready, f"Only ranks {sorted(results)} came back."
            rank = self._connections.index(ready[0])
            results[rank], failure = pickle.loads(ready[0].recv_bytes())
            assert not failure, f"On rank {rank}:\n{failure}"
        return [results[rank] for rank in range(self.count)]

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self._folder.cleanup()
        self.processes, self._connections = [], []
