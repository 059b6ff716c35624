"""The project's words as frozen dataclasses, and the gates, devices and models that it knows as TOML."""
