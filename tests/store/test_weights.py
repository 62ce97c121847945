import numpy as np
import pytest
import safetensors.torch
import torch

from wasmllm.store.weights import read_header


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (5,), (2, 3, 4)])
def test_a_tensor_of_any_shape_reads_as_it_was_written(tmp_path, dtype, shape):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    safetensors.torch.save_file({"a": torch.ones(3), "b": tensor}, tmp_path / "model.safetensors")
    stored = read_header(tmp_path / "model.safetensors")["b"]
    np.testing.assert_array_equal(stored.read(), tensor.float().numpy(), strict=True)
