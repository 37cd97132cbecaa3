import multiprocessing
import os

import pytest

ON_GPUS = os.environ.get("TEST_ON_GPUS") == "1"
if ON_GPUS:
    # Ranks are forked, so this process must not start CUDA. TF32 would be outside the tolerances.
    os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", NVIDIA_TF32_OVERRIDE="0", NCCL_SOCKET_IFNAME="lo")
    os.environ["USE_HUB_KERNELS"] = "0"  # Transformers would download them
else:
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
os.environ.update(
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    TORCHDYNAMO_DISABLE="1",
    TOKENIZERS_PARALLELISM="false",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
)
pytest.register_assert_rewrite("tests.support")
pytest_plugins = [] if ON_GPUS else ["tests.support.buckets"]


def pytest_pyfunc_call(pyfuncitem):
    """On GPUs each test gets a process, since one that starts CUDA would keep all later ranks from it."""
    if ON_GPUS:
        arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
        context = multiprocessing.get_context("fork")
        skipped = context.SimpleQueue()

        def run():
            try:
                pyfuncitem.obj(**arguments)
            except pytest.skip.Exception as skip:
                skipped.put(skip.msg)

        process = context.Process(target=run)
        process.start()
        process.join()
        if not skipped.empty():
            pytest.skip(skipped.get())
        assert process.exitcode == 0, "see the captured stderr"
        return True
