"""The bench that runs llama-bench itself, here or on a device that adb or ssh reaches."""
