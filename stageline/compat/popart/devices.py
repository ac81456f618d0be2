"""Devices. Every kind is this machine's cores, and only the number of IPUs matters."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from stageline.compat.instances import DEVICE_IDS
from stageline.compat.popart.enums import DeviceConnectionType, DeviceSelectionCriterion, DeviceType, SyncPattern
from stageline.compat.popart.errors import refusal, translating
from stageline.ir.errors import whole_number

_TILES = {"ipu1": 1216}
_USUAL_TILES = 1472


@dataclass
class DeviceInfo:
    type: Any
    numIpus: int = 1
    tilesPerIpu: int = _USUAL_TILES
    id: int = 0
    connectionType: Any = DeviceConnectionType.Always
    isAttached: bool = False
    numWorkerContexts: int = 6
    version: str = "ipu2"

    @property
    def tilesPerIPU(self) -> int:
        return self.tilesPerIpu

    @property
    def ipuVersion(self) -> str:
        return self.version

    @property
    def driverIds(self) -> list[int]:
        return list(range(self.numIpus))

    def attach(self) -> bool:
        self.isAttached = self.type is not DeviceType.OfflineIpu
        return self.isAttached

    tryAttachUntilTimeout = attach

    def detach(self) -> None:
        self.isAttached = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()


def _described(kind: Any, options: Mapping[str, Any] | None) -> DeviceInfo:
    """Programs give the numbers as text too."""
    given = {key: int(x) if str(x).isdecimal() else x for key, x in (options or {}).items()}
    version = str(given.get("ipuVersion", "ipu2"))
    tiles = whole_number("tilesPerIPU", given.get("tilesPerIPU") or _TILES.get(version, _USUAL_TILES))
    return DeviceInfo(kind, whole_number("numIPUs", given.get("numIPUs", 1)), tiles, version=version)


@translating
class DeviceManager:
    def createCpuDevice(self) -> DeviceInfo:
        return DeviceInfo(DeviceType.Cpu, tilesPerIpu=1)

    def createIpuModelDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _described(DeviceType.IpuModel, opts)

    def createSimDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _described(DeviceType.Sim, opts)

    def createOfflineIPUDevice(self, opts: Mapping[str, Any] | None = None) -> DeviceInfo:
        return _described(DeviceType.OfflineIpu, opts)

    def createOfflineIpuFromDeviceInfo(self, deviceInfo: DeviceInfo) -> DeviceInfo:
        return replace(deviceInfo, type=DeviceType.OfflineIpu, isAttached=False)

    def createOfflineIpuFromSystemString(self, system: str, numIpus: int) -> DeviceInfo:
        return _described(DeviceType.OfflineIpu, {"numIPUs": numIpus})

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: Any = SyncPattern.Full,
        connectionType: Any = DeviceConnectionType.Always,
        selectionCriterion: Any = DeviceSelectionCriterion.First,
        **older: int,
    ) -> DeviceInfo:
        device = _described(DeviceType.Ipu, {"numIPUs": numIpus, "tilesPerIPU": tilesPerIpu, **older})
        device.connectionType, device.isAttached = connectionType, connectionType is DeviceConnectionType.Always
        return device

    tryAcquireAvailableDevice = acquireAvailableDevice

    def acquireDeviceById(
        self, id: int, pattern: Any = SyncPattern.Full, connectionType: Any = DeviceConnectionType.Always
    ) -> DeviceInfo:
        ipus = max(whole_number("id", id, least=0) - DEVICE_IDS, 1)
        device = self.acquireAvailableDevice(ipus, connectionType=connectionType)
        device.id = id
        return device

    tryAcquireDeviceById = acquireDeviceById

    def enumerateDevices(self, *arguments: Any, numIpus: int = 1, **_: Any) -> list[DeviceInfo]:
        count = next((x for x in arguments if isinstance(x, int)), numIpus)
        return [_described(DeviceType.Ipu, {"numIPUs": count})]

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """A device is always free."""


def syncPatternToString(pattern: Any) -> str:
    return str(pattern)


def syncPatternFromString(text: str) -> Any:
    for pattern in SyncPattern:
        if str(pattern) == text:
            return pattern
    raise refusal(f"Unknown syncPattern setting: {text}")
