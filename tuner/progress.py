"""How long work tells of itself. The API is silent unless it is handed a listener."""


class Listener:
    """Subclass it to show progress."""

    def say(self, text: str) -> None:
        """A line that is worth keeping."""

    def advance(self, task: str, done: float, total: float) -> None:
        """How far a task has come."""
