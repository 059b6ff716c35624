"""The errors that reach users. Each message is one line that names the cause and the remedy."""

FREE_SPACE = "free some space and run the same command again"


class GatetuneError(Exception):
    """The work could not be done. The command line exits with 1."""

    exit_status = 1


class InputError(GatetuneError):
    """An argument or a file is wrong. The command line exits with 2."""

    exit_status = 2
