"""A pretend GPU: CPU tensors that claim to be on a card, and keep a card's rules. CONTRIBUTING.md lists the rules."""

from pretend_cuda import api, nccl, tensors


def install():
    """Give this process and its forks the cards, for good."""
    api.install()
    nccl.install()
    tensors.install()
