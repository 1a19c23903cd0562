"""Real gloo processes on loopback, which run one job after another."""

import multiprocessing
import os
import pickle
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

# A hang must fail the test. The first job may also have to compile kernels.
PATIENCE = 300


class RankPool:
    """Ranks fork from one server that has imported PyTorch, so a pool starts in a fraction of a second."""

    def __init__(self, size, folder):
        context = multiprocessing.get_context("forkserver")
        # Checkpointing imports Dynamo, which takes seconds.
        context.set_forkserver_preload(["hybridattn.distributed", "torch._dynamo"])
        self.size, self.pipes, self.processes = size, [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, size, folder), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def attempt(self, job, arguments):
        """Runs `job(*arguments[rank])` on each rank, and returns what each returned or raised."""
        for pipe, own in zip(self.pipes, arguments, strict=True):
            pipe.send_bytes(pickle.dumps((job, own)))
        return [self._receive(pipe) for pipe in self.pipes]

    def run(self, job, arguments):
        results = self.attempt(job, arguments)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()

    def _receive(self, pipe):
        if not pipe.poll(PATIENCE):
            self.close()
            raise TimeoutError("a rank hangs")
        try:
            return pickle.loads(pipe.recv_bytes())
        except EOFError as death:
            return death


def _serve(pipe, rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(hours=1))
    while True:
        job, arguments = pickle.loads(pipe.recv_bytes())
        try:
            result = job(*arguments)
        except Exception as error:
            error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
            result = error
        pipe.send_bytes(pickle.dumps(result))
