"""The ways a command ends short of success. The command line prints the message, without a traceback."""


class AlambiqueError(Exception):
    """The work was tried and failed: a checksum, a diverged run, a Hub that stayed down."""

    exit_code = 1


class InputError(AlambiqueError):
    """Bad input. The message names the file, line or key, the cause and the mend."""

    exit_code = 2


class RowError(InputError):
    """A data file cannot be read past some row. A run stopped by one accepts that file once it is mended."""

    def __init__(self, message: str, file: str) -> None:
        super().__init__(message)
        self.file = file


PAUSED_EXIT_CODE = 75  # EX_TEMPFAIL: the same command goes on from where this one stopped
