"""The plugin for SGLang."""


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
