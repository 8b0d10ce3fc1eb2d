"""Creates the errors that the pure Python modules raise."""

from kvkeep._core import Error


def make_error(message: str, code: str = "INVALID_ARGUMENT") -> Error:
    """Returns a `kvkeep.Error` whose `code` is the name of a gRPC status code."""
    error = Error(message)
    error.code = code
    return error
