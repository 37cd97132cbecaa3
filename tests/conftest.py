import os

import pytest

# GPU tests start fresh processes with the environment as it was. All others fork, and must not touch a GPU.
OUTER_ENVIRONMENT = dict(os.environ)
os.environ.update(
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    DS_ACCELERATOR="cpu",
    CUDA_VISIBLE_DEVICES="",
    TORCHDYNAMO_DISABLE="1",
    TOKENIZERS_PARALLELISM="false",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
)
pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.buckets"]
