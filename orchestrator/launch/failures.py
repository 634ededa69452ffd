"""Telling a worker's own exception, which a retry would only repeat, from the loss of a peer."""

import re
import socket
import traceback
from pathlib import Path

import torch

from orchestrator.engine.memory import is_out_of_memory
from orchestrator.errors import Failure, InputError, TrainingError
from orchestrator.installation import PACKAGE_FOLDER
from orchestrator.storage.retry import StorageFailure

_PEER_LOST = re.compile(r"gloo/transport|Connection (closed|reset) by peer")


def is_lost_peer(error: BaseException) -> bool:
    is_from_gloo = type(error) is RuntimeError and _PEER_LOST.search(str(error)) is not None
    return is_from_gloo or isinstance(error, torch.distributed.DistError)


def is_lost_loader(error: BaseException) -> bool:
    return type(error) is RuntimeError and str(error).startswith("DataLoader worker (pid")


def from_the_tasks_code(stack: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """The frames from where the loop calls the task, or from the loop itself if the task is not on the stack."""
    paths = [Path(frame.filename) for frame in stack]
    ours = next((depth for depth, path in enumerate(paths) if path.is_relative_to(PACKAGE_FOLDER)), 0)
    libraries = (PACKAGE_FOLDER, Path(torch.__file__).parent)
    theirs = (
        depth for depth, path in enumerate(paths) if depth > ours and not any(map(path.is_relative_to, libraries))
    )
    return stack[next(theirs, ours) :]


def describe_failure(error: BaseException, rank: int) -> Failure:
    """The error as text, with a traceback from the task's code and advice where we have some."""
    if isinstance(error, InputError):
        return InputError(str(error), key=error.key)
    if isinstance(error, StorageFailure):
        return TrainingError(str(error))
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = from_the_tasks_code(report.stack)
    text = f"Rank {rank} on {socket.gethostname()} failed.\n{''.join(report.format()).rstrip()}"
    if is_out_of_memory(error):
        text += (
            "\nA smaller training.micro_batch_size or evaluation.batch_size needs less memory, and keeps the "
            "global batch and schedule. Left at auto, they shrink by themselves, down to one example."
        )
    if "Expected more than 1 value per channel" in str(error):
        text += (
            "\nBatchNorm got a micro-batch of one example. Choose a training.micro_batch_size and global batch "
            "that leave no single example over, in an epoch's last batch too."
        )
    if "double backward" in str(error):
        text += "\nA loss that takes gradients itself cannot be compiled. Set training.compile to false."
    return TrainingError(text)
