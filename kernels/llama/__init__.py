"""llama.cpp as a dependency: its source, gate sites, builds and benches."""
