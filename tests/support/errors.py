"""Assertions about the errors that kvkeep raises."""

import pytest

import kvkeep


def expect_error(pattern):
    """Returns a context manager that requires a kvkeep.Error whose message matches `pattern`."""
    return pytest.raises(kvkeep.Error, match=pattern)
