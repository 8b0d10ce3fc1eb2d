"""Matches an engine's devices with the daemon's, whose ordinals can differ. Requires PyTorch."""

from collections.abc import Sequence

import torch

import kvkeep


def get_unique_name(device: torch.device) -> str:
    """Returns the daemon's `DeviceStatus.unique_name` for `device`."""
    if device.type != "cuda":
        return device.type
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    return "GPU-" + uuid.removeprefix("GPU-").replace("-", "")


def find_shard_devices(client: kvkeep.Client, unique_names: Sequence[str]) -> list[str]:
    """Returns the daemon's name for each rank's device. Raises `ValueError` if it lacks one."""
    names = {device.unique_name: device.name for device in client.status().devices}
    for rank, unique_name in enumerate(unique_names):
        if unique_name not in names:
            raise ValueError(
                f"rank {rank} is on {unique_name}, but the daemon's devices are "
                f"{', '.join(names)}; pass every GPU of the engine to kvkeepd --device"
            )
    return [names[unique_name] for unique_name in unique_names]
