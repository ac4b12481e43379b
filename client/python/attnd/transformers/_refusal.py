"""The error for what a model asks and attnd can't honour."""

from typing import NoReturn


def refuse(what: str, way_out: str = "") -> NoReturn:
    raise NotImplementedError(f"attnd.transformers doesn't support {what}. {way_out}".strip())
