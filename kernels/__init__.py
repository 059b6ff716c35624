"""Devices, compilers and llama.cpp: everything that builds, checks and times kernels."""
