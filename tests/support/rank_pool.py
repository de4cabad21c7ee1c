"""Real torch.distributed processes on loopback, started once and given many jobs."""

import datetime
import multiprocessing
import os
import pickle
import sys
import traceback

import torch
import torch.distributed as dist

from batchpact.contracts import ContractError

# Only a hang waits this long.
TIMEOUT_SECONDS = 180
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class RankPool:
    def __init__(self, size, folder, backend="gloo"):
        self.size, self.folder, self.backend = size, folder, backend
        self.starts = 0
        self.workers = []

    def start(self):
        context = multiprocessing.get_context("forkserver")
        # The first jagged tensor imports dynamo, which takes as long as importing torch.
        context.set_forkserver_preload(["batchpact.contracts.distributed", "pytest", "torch._dynamo"])
        self.starts += 1
        store = (self.folder / f"store-{self.starts}").as_uri()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, self.size, store, self.backend)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def stop(self):
        for process, pipe in self.workers:
            process.kill()
            process.join()
            pipe.close()
        self.workers = []

    def outcomes(self, job):
        """What `job(rank)` returns on each rank, or the ContractError that it raises."""
        if not self.workers:
            self.start()
        try:
            message = _dumps(job)
            for _, pipe in self.workers:
                pipe.send_bytes(message)
            return [self._answer(rank) for rank in range(self.size)]
        except BaseException:
            self.stop()  # the ranks may be out of step, so the next test gets new ones
            raise

    def _answer(self, rank):
        _, pipe = self.workers[rank]
        assert pipe.poll(TIMEOUT_SECONDS), f"rank {rank} hangs"
        outcome, crash = pickle.loads(pipe.recv_bytes())
        assert crash is None, f"rank {rank} crashed:\n{crash}"
        return outcome

    def run(self, job):
        outcomes = self.outcomes(job)
        for outcome in outcomes:
            if isinstance(outcome, ContractError):
                raise outcome
        return outcomes

    def error(self, job, ranks=None):
        """The one error that all of `ranks` raise. The group must still work after it."""
        outcomes = self.outcomes(job)
        errors = [outcomes[rank] for rank in ranks or range(self.size)]
        assert all(type(error) is ContractError for error in errors), outcomes
        assert all(vars(error) == vars(errors[0]) for error in errors), [str(error) for error in errors]
        assert self.run(_round_trip) == [list(range(self.size))] + [None] * (self.size - 1)
        return errors[0]


def _dumps(job):
    if "<locals>" not in getattr(job, "__qualname__", ""):
        return pickle.dumps(job)
    import cloudpickle  # only here, since the GPU tests run without it

    # The ranks cannot import a test module.
    module = sys.modules[job.__module__]
    cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(job)
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _round_trip(rank):
    from batchpact.contracts.distributed import gather

    merged = gather({"rank": [rank]})
    return merged and merged["rank"]


def _serve(pipe, rank, size, store, backend):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        message = pipe.recv_bytes()
        try:
            answer = pickle.dumps((pickle.loads(message)(rank), None))
        except ContractError as error:
            answer = pickle.dumps((error, None))
        except Exception:
            answer = pickle.dumps((None, traceback.format_exc()))
        pipe.send_bytes(answer)
