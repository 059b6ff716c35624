"""llama.cpp's OpenCL kernels for Adreno GPUs."""
