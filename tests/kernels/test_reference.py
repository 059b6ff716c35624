import numpy as np

from kernels.reference import Expected, gguf_dequantizer, random_blocks


def test_nvfp4_scales_are_neither_nan_nor_negative_as_cuda_reads_them():
    blocks = random_blocks("NVFP4", 251, np.random.default_rng(0), gguf_dequantizer("NVFP4"))
    assert blocks[:, :4].max() < 0x7F
    assert blocks[:, 4:].max() > 0x7F


def test_whole_numbers_must_be_exact_however_large():
    expected = Expected(np.array([1 << 30, 5]), "int32")
    assert expected.error(np.array([1 << 30, 5], np.int32)) == 0
    assert expected.error(np.array([(1 << 30) + 1, 5], np.int32)) >= 1
