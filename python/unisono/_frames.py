"""Telling the user's code from the rest of the stack, for messages and for `torch.compile`."""

import os
from types import CodeType, FunctionType
from typing import TypeVar

import torch

_Class = TypeVar("_Class", bound=type)

_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
# Modules whose frames lie between PyTorch's own, as those of decorators do.
_WRAPPERS = {
    "contextlib.py",
    "threading.py",
    "typing_extensions.py",
    "warnings.py",
    "_py_warnings.py",
}


def users_file(code: CodeType) -> str | None:
    """The name by which messages show the file of `code`, unless that is not the user's."""
    file = code.co_filename
    if file.startswith((*_FOLDERS, "<eval_with_key>")) or os.path.basename(file) in _WRAPPERS:
        return None
    try:
        file = file.removeprefix(os.getcwd() + os.sep)
    except FileNotFoundError:
        pass
    return file.encode(errors="backslashreplace").decode()


def never_compiled(cls: _Class) -> _Class:
    """Keeps `torch.compile` out of the methods, and out of what they call, after a graph break.

    `torch.compiler.disable` would import Dynamo, which takes seconds, and would slow each call.
    """
    eval_frame = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    strategy = eval_frame._FrameExecStrategy(skip, skip)
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            eval_frame.set_code_exec_strategy(method.__code__, strategy)
    return cls
