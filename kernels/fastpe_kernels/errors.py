"""The one exception that both backends raise."""


class BackendError(RuntimeError):
    """A backend cannot run. The message says why, and what to install or change."""

    __module__ = "fastpe"
