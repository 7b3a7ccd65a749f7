"""The device presets: the makers' peak figures, and whose measurements stand for each device.

docs/machines.md gives the sources. A figure that no source gives is listed in the device's `assumed`.
"""

from __future__ import annotations

from typing import NamedTuple


class Device(NamedTuple):
    """An accelerator in its usual server. Units are bytes and seconds; bandwidths are per device, each way."""

    title: str
    #: Dense operations a second with 16-bit, 8-bit and 32-bit operands. The last is without TF32.
    flops: float
    flops_8bit: float | None
    flops_32bit: float
    #: The total that `nvidia-smi` shows.
    memory_mib: int
    memory_bandwidth: float
    intra_node: float
    inter_node: float
    #: The devices whose measured kernels, and whose measured collectives, this one's curves were fitted on.
    kernels_from: str
    collectives_from: str
    source: str
    #: The keys of the machine whose values are assumptions.
    assumed: tuple[str, ...] = ()
    devices_per_node: int = 8
    #: How many devices `intra_node` joins, where that is more than a node.
    link_domain: int | None = None
    full_mesh: bool = False
    bridge: float | None = None
    #: The best published rate of a 16-bit product. Borrowed curves are scaled to it.
    best_matmul: float | None = None


_NVIDIA = "NVIDIA's figures, in ai-dynamo/aiconfigurator and NVIDIA/dgxc-benchmarking"
_DATASHEET = "the maker's datasheet, as third parties quote it"
_AMD = "AMD's figures, as compiled in stas00/ml-engineering"

_FLOAT32 = ("flops_32bit",)
_NETWORK = ("inter_node",)
_DESKTOP = (*_FLOAT32, "devices_per_node", "intra_node", *_NETWORK)
#: A node's only network card, of 100 Gb/s, shared by eight devices.
_ONE_CARD = 12.5e9 / 8

# fmt: off
PRESETS = {
    "a100": Device(
        "A100 SXM 80 GB", 312e12, None, 19.5e12, 81920, 2039e9, 300e9, 25e9,
        "a100", "a100", _NVIDIA, best_matmul=264.5e12),
    "a100-40gb": Device(
        "A100 SXM 40 GB", 312e12, None, 19.5e12, 40960, 1555e9, 300e9, 25e9,
        "a100", "a100", _DATASHEET),
    "h100": Device(
        "H100 SXM", 989e12, 1979e12, 67e12, 81559, 3350e9, 450e9, 50e9,
        "h100", "h100", _NVIDIA, best_matmul=794.5e12),
    "h100-pcie": Device(
        "H100 PCIe", 756.5e12, 1513e12, 51e12, 81559, 2000e9, 64e9, 12.5e9,
        "h100", "a100", _NVIDIA, ("memory_bytes", *_NETWORK), best_matmul=495.9e12),
    "h100-nvl": Device(
        "H100 NVL", 835.5e12, 1670.5e12, 60e12, 95830, 3900e9, 64e9, 12.5e9,
        "h100", "a100", _DATASHEET, (*_FLOAT32, "devices_per_node", *_NETWORK), bridge=300e9),
    "h200": Device(
        "H200 SXM", 989e12, 1979e12, 67e12, 143771, 4800e9, 450e9, 50e9,
        "h200", "h200", _NVIDIA),
    "b200": Device(
        "B200 HGX", 2250e12, 4500e12, 75e12, 183359, 7700e9, 900e9, 50e9,
        "b200", "b200", _NVIDIA, _FLOAT32, best_matmul=1745e12),
    "b300": Device(
        "B300 HGX", 2250e12, 4500e12, 75e12, 275040, 7700e9, 900e9, 100e9,
        "b200", "b200", _NVIDIA, _FLOAT32, best_matmul=1769e12),
    "gb200": Device(
        "GB200 NVL72", 2500e12, 5000e12, 80e12, 189471, 8000e9, 900e9, 100e9,
        "gb200", "gb200", _NVIDIA, (*_FLOAT32, *_NETWORK), devices_per_node=4, link_domain=72),
    "gb300": Device(
        "GB300 NVL72", 2500e12, 5000e12, 80e12, 284208, 8000e9, 900e9, 100e9,
        "gb200", "gb200", _NVIDIA, _FLOAT32, devices_per_node=4, link_domain=72),
    "l4": Device(
        "L4", 121e12, 242e12, 30.3e12, 23034, 300e9, 32e9, _ONE_CARD,
        "l40s", "a100", _NVIDIA, (*_FLOAT32, *_NETWORK)),
    "l40s": Device(
        "L40S", 362.05e12, 733e12, 91.6e12, 46068, 864e9, 32e9, 6.25e9,
        "l40s", "a100", _NVIDIA, _NETWORK),
    "a10g": Device(
        "A10G", 70e12, None, 35e12, 23028, 600e9, 32e9, _ONE_CARD,
        "a100", "a100", _DATASHEET, (*_FLOAT32, "intra_node", *_NETWORK)),
    "rtx4090": Device(
        "GeForce RTX 4090", 165.2e12, 330.3e12, 82.6e12, 24564, 1008e9, 32e9, _ONE_CARD,
        "a100", "a100", _DATASHEET, _DESKTOP, best_matmul=170.1e12),
    "rtx5090": Device(
        "GeForce RTX 5090", 209.5e12, 419e12, 104.8e12, 32607, 1792e9, 64e9, _ONE_CARD,
        "a100", "a100", _DATASHEET, _DESKTOP, best_matmul=236e12),
    "rtx-pro-6000": Device(
        "RTX PRO 6000 Workstation", 503.8e12, 1007.6e12, 125e12, 97887, 1792e9, 64e9, _ONE_CARD,
        "a100", "a100", _DATASHEET, _DESKTOP, best_matmul=418e12),
    "rtx-pro-6000-server": Device(
        "RTX PRO 6000 Server", 467.8e12, 935.6e12, 120e12, 97887, 1597e9, 64e9, 25e9,
        "a100", "a100", _NVIDIA, ("flops", "flops_8bit", *_FLOAT32, *_NETWORK)),
    "mi300x": Device(
        "Instinct MI300X", 1307e12, 2610e12, 163.4e12, 196592, 5300e9, 448e9, 50e9,
        "h100", "a100", _AMD, _NETWORK, full_mesh=True, best_matmul=668.4e12),
    "mi355x": Device(
        "Instinct MI355X", 2500e12, 5000e12, 157.3e12, 294896, 8000e9, 535.5e9, 50e9,
        "b200", "a100", _AMD, (*_FLOAT32, *_NETWORK), full_mesh=True, best_matmul=1565e12),
}
# fmt: on

#: Other names that people use, without their hyphens.
SPELLINGS = {
    "a10080gb": "a100",
    "a10040gb": "a100-40gb",
    "gb200nvl72": "gb200",
    "gb300nvl72": "gb300",
    "nvl72": "gb200",
    "4090": "rtx4090",
    "5090": "rtx5090",
}
