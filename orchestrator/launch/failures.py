"""Telling a worker's own exception, which a retry would only repeat, from the loss of a peer."""

import re
import socket
import traceback
from pathlib import Path

import torch

from orchestrator.errors import InputError, TrainingError
from orchestrator.launch.messages import Failure

_OUR_FOLDER = Path(__file__).parents[1]
_PEER_LOST = re.compile(r"gloo/transport|Connection (closed|reset) by peer")


def is_lost_peer(error: BaseException) -> bool:
    is_from_gloo = type(error) is RuntimeError and _PEER_LOST.search(str(error)) is not None
    return is_from_gloo or isinstance(error, torch.distributed.DistError)


def describe_failure(error: BaseException, rank: int) -> Failure:
    if isinstance(error, InputError):
        return InputError(str(error), key=error.key)
    report = traceback.TracebackException.from_exception(error)
    # Start at the task's own code, where the exception passed through it.
    for depth, frame in enumerate(report.stack):
        path = Path(frame.filename)
        if not path.is_relative_to(_OUR_FOLDER) and not path.is_relative_to(Path(torch.__file__).parent):
            del report.stack[:depth]
            break
    text = f"Rank {rank} on {socket.gethostname()} failed.\n{''.join(report.format()).rstrip()}"
    if isinstance(error, torch.OutOfMemoryError):
        text += "\nA smaller training.micro_batch_size needs less memory, and keeps the global batch and schedule."
    if "Expected more than 1 value per channel" in str(error):
        text += (
            "\nBatchNorm got a micro-batch of one example. Choose a training.micro_batch_size and global batch "
            "that leave no single example over, in an epoch's last batch too."
        )
    if "double backward" in str(error):
        text += "\nA loss that takes gradients itself cannot be compiled. Set training.compile to false."
    return TrainingError(text)
