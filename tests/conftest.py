import os

import pytest
from hypothesis import HealthCheck, settings

from wasmllm.runners.choice import may_have_gpu, torch_sees_gpu

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

HAS_GPU = may_have_gpu() and torch_sees_gpu()
VISIBLE_DEVICES = os.environ.get("CUDA_VISIBLE_DEVICES")
if HAS_GPU:
    import torch

    # Once CUDA has started and counted its devices, this process keeps them.
    torch.cuda.init()
    torch.cuda.device_count()
else:
    # Triton reads this when it is imported, and then runs kernels with numpy.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _no_gpu_unless_asked():
    """`device = "auto"` means the CPU on any machine, also in the processes that a test starts.

    Not set on import, since xdist's workers would inherit it and never learn of the GPU.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture
def gpu(monkeypatch):
    """Lets `auto` and new processes see the CUDA device. Skips without one."""
    if not HAS_GPU:
        pytest.skip("needs a CUDA device")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if VISIBLE_DEVICES is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE_DEVICES)


@pytest.fixture(scope="session")
def best_device():
    return "cuda" if HAS_GPU else "cpu"
