"""A save reads its tensors once it has opened its file, and a read may raise a deferred error."""

import contextlib
import functools
import inspect
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_tpu import _C


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[str]:
    """Gives the name of a draft, which takes the place of the file if all goes well."""
    target = os.path.realpath(path)
    exists = os.path.exists(target)
    folder = os.path.dirname(target)
    is_plain = os.path.isfile(target) and os.access(target, os.W_OK)
    if not is_plain and (exists or not os.access(folder, os.W_OK | os.X_OK)):
        yield path  # A pipe or a device, or else the save has its own error to give.
        return
    near = folder if os.access(folder, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=near) as drafts:
        # The archive is named after its file.
        draft = os.path.join(drafts, os.path.basename(path))
        yield draft
        try:
            if exists:
                old = os.stat(target)
                if old.st_nlink > 1:
                    raise OSError("its other names must see the new contents too")
                shutil.copymode(target, draft)
                os.chown(draft, old.st_uid, old.st_gid)
            os.replace(draft, target)
        except OSError:
            shutil.copyfile(draft, target)


@contextlib.contextmanager
def _errors_last(raises: bool) -> Iterator[None]:
    """What an open file held is gone already, so it had better be written to its end."""
    downloaded, held = _C.metrics()["bytes_to_host"], _C.hold_back_errors(True)
    try:
        yield
    finally:
        _C.hold_back_errors(held)
    if raises and _C.metrics()["bytes_to_host"] > downloaded:
        _C.raise_errors()


def _protected(save: Callable[..., Any]) -> Callable[..., Any]:
    """`save` takes an object, and then a file named `f`."""
    signature = inspect.signature(save)

    @functools.wraps(save)
    def protected(*args: Any, **kwargs: Any) -> Any:
        if not _C.started() or _C.in_bad_fork():
            return save(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        saved, file = call.args[:2]
        if isinstance(file, (str, os.PathLike)):
            with _replacing(os.fsdecode(file)) as call.arguments["f"]:
                return save(*call.args, **call.kwargs)
        # A storage is saved by itself when it is pickled, perhaps into the middle of a file.
        is_part = isinstance(saved, (torch.UntypedStorage, torch.TypedStorage))
        if isinstance(file, io.BytesIO) and not is_part:
            return save(*args, **kwargs)
        with _errors_last(raises=not is_part):
            return save(*args, **kwargs)

    return protected


def protect_checkpoints(module: Any) -> None:
    vars(torch)["save"] = module.save = _protected(module.save)


def protect_programs(module: Any) -> None:
    module.save = _protected(module.save)


def raise_before_writing_shards(module: Any) -> None:
    prepare = module._FileSystemWriter.prepare_local_plan

    @functools.wraps(prepare)
    def prepare_local_plan(self: Any, plan: Any) -> Any:
        if _C.started() and not _C.in_bad_fork():
            torch.accelerator.synchronize()
        return prepare(self, plan)

    module._FileSystemWriter.prepare_local_plan = prepare_local_plan
