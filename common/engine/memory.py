"""How much memory a model or its chains need, known before any of it is taken."""

from typing import Any

import psutil
import torch
import transformers

from ..errors import AuditError

_COPIES = 9  # of a chain's weights: two places and their gradients, noise, and what a move adds up


def bytes_per_weight(device: torch.device, stored: torch.dtype, fast: torch.dtype) -> int:
    """The weight itself, and the copy that `Linear` keeps for each direction of a product."""
    converts = fast != stored or device.type == "cpu"  # a CPU wants a layout of its own
    copies = 2 * fast.itemsize if converts and fast.itemsize <= stored.itemsize else 0
    return stored.itemsize + copies


def require_room(config: Any, device: torch.device, stored: torch.dtype, fast: torch.dtype) -> None:
    """Refuses what cannot fit even with one prompt at a time, and the machine otherwise idle."""
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None):
        needed = count * stored.itemsize  # experts run as the model's own code, with no copies
    else:
        needed = count * bytes_per_weight(device, stored, fast)
    if needed > (total := _total(device)):
        least = count * bytes_per_weight(device, torch.bfloat16, torch.float32)
        advice = "--dtype bfloat16 --float32 would take" if least < needed else "it takes at least"
        raise AuditError(
            f"the model's {count / 1e9:.1f} billion weights need {needed / 1e9:.0f} GB, and "
            f"{device} has {total / 1e9:.0f} GB; {advice} {least / 1e9:.0f} GB"
        )


def require_room_for_chains(n_chains: int, n_weights: int, device: torch.device) -> None:
    if (needed := _COPIES * 4 * n_chains * n_weights) > (total := _total(device)):
        raise AuditError(
            f"{n_chains} chains of {n_weights / 1e6:,.0f} million weights need {needed / 1e9:.0f} "
            f"GB, and {device} has {total / 1e9:.0f} GB; name smaller --components"
        )


def _total(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return torch.cuda.mem_get_info(device)[1] if on_gpu else psutil.virtual_memory().total
