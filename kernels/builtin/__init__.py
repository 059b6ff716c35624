"""The kernels that `search_spaces/builtin.toml` declares, with their data and reference."""
