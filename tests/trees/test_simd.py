import numba
import numpy as np

from shapward.trees import simd


@numba.njit
def apply_vector_operations(floats, words, results):
    float_vector, word_vector = simd.load(floats, 3), simd.load(words, 0)
    simd.store(
        results,
        0,
        simd.multiply_add(float_vector, float_vector, simd.splat(np.float32(1)))
        - float_vector / (float_vector + float_vector),
    )
    simd.store(results, 16, simd.permute_lanes(float_vector, word_vector))
    simd.store(results, 32, simd.gather(floats, word_vector & simd.splat(np.uint32(31))))
    simd.store(
        results,
        48,
        simd.convert_dtype(
            simd.popcount(word_vector ^ (word_vector >> simd.splat(np.uint32(1)))), np.float32
        ),
    )
    bits = simd.to_bits(float_vector < simd.splat(np.float32(0)))
    simd.store(results, 64, simd.select(simd.from_bits(bits), float_vector * float_vector, float_vector))
    return simd.reduce_sum(float_vector), bits


def test_vector_operations_match_numpy():
    rng = np.random.default_rng(0)
    floats, words = rng.normal(size=32).astype("f4"), rng.integers(2**32, size=16, dtype="u4")
    results, float_vector = np.empty((5, 16), "f4"), floats[3:19]

    lane_sum, bits = apply_vector_operations(floats, words, results)

    expected = [
        float_vector * float_vector + 0.5,
        float_vector[words % 16],
        floats[words % 32],
        np.bitwise_count(words ^ words >> 1),
        np.where(float_vector < 0, float_vector * float_vector, float_vector),
    ]
    np.testing.assert_allclose(results, expected, rtol=1e-6)
    np.testing.assert_allclose(lane_sum, float_vector.sum(), rtol=1e-5)
    assert bits == (float_vector < 0) @ (1 << np.arange(16))
