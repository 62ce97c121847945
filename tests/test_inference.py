import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from wasmllm.inference import Embeddings, Usage


def unit(vectors):
    return Embeddings(vectors, Usage()).unit_vectors()


@given(st.integers(0, 2**32), st.integers(1, 4096), st.floats(1e-6, 1e6))
def test_a_vector_of_length_one_keeps_its_bits(seed, width, scale):
    vectors = np.random.default_rng(seed).normal(0, scale, (8, width)).astype(np.float32)
    vectors[0] = 0
    once = unit(vectors)
    assert np.allclose(np.linalg.norm(once, axis=-1), [0, *[1] * 7], rtol=0, atol=2e-6)
    assert unit(once).tobytes() == once.tobytes()
