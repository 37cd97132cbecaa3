"""DLRover's flash checkpoint as a contender of `benchmarks.recovery`, with no master and no launcher of its own."""

import logging
import os
import shutil
import time
from pathlib import Path

import unified_ckpt


def _quieten():
    from dlrover.python.common.log import default_logger

    default_logger.setLevel(logging.ERROR)


class Agent:
    """What `dlrover-run` does on a node: it keeps the shared memory while the ranks come and go."""

    def __init__(self, job):
        self._job = job
        os.environ.pop("DLROVER_MASTER_ADDR", None)
        os.environ.update(ROLE_NAME="dlrover-trainer", TORCHELASTIC_RUN_ID=job)
        from dlrover.python.elastic_agent.torch.ckpt_saver import AsyncCheckpointSaver

        _quieten()
        self._savers = AsyncCheckpointSaver
        self._savers.start_async_saving_ckpt()

    def after_kill(self):
        self._savers.reset()
        self._savers.get_ckpt_saver().release_locks()

    def close(self):
        from dlrover.python.common.multi_process import SOCKET_TMP_DIR

        for segment in Path("/dev/shm").glob(f"{self._job}_*"):
            segment.unlink()
        shutil.rmtree(Path(SOCKET_TMP_DIR, self._job), ignore_errors=True)


class DLRover:
    """Both ranks count as one node, so only rank 0 copies the 16-bit model."""

    def __init__(self, engine, disk):
        from dlrover.trainer.torch.flash_checkpoint import deepspeed as flash

        _quieten()
        self._engine, self._folder, self._kinds = engine, str(disk / "dlrover"), flash.StorageType
        self._checkpointer = flash.DeepSpeedCheckpointer(engine, self._folder)
        # It stands in for torch.save and torch.load, but lacks keywords that today's DeepSpeed passes.
        agent = self._checkpointer._ckpt_agent
        save, load = agent.save, agent.load
        agent.save = lambda state, path, **_: save(state, path)
        agent.load = lambda path, map_location=None, **_: load(path, map_location)
        native_load = flash.torch_native_load
        flash.torch_native_load = lambda *args, **given: native_load(*args, **{"weights_only": False} | given)

    def take_over(self):
        unified_ckpt.disable()

    def begin_run(self):
        """It cannot load from memory unless there is a save on the disk too."""
        self._checkpointer.save_checkpoint(self._folder, self._engine.global_steps, storage_type=self._kinds.DISK)
        while not os.path.exists(os.path.join(self._folder, "dlrover_latest.txt")):
            time.sleep(0.1)
        self._checkpointer.wait_latest_checkpoint()

    def save(self):
        step = self._engine.global_steps
        self._checkpointer.save_checkpoint(self._folder, step, storage_type=self._kinds.MEMORY)
        assert self._checkpointer._async_save_engine._cached_step == step, "DLRover has skipped the save"

    def wait(self):
        pass

    def load(self):
        assert self._checkpointer.load_checkpoint(self._folder)[0]
        # Each rank would save rank 0's model, which it has just loaded, into memory that has no place for it.
        self._checkpointer._ckpt_agent.state_dict = {}
