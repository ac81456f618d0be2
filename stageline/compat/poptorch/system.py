"""What programs ask about the hardware."""


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    return False


def ipuHardwareVersion() -> int:
    """PopTorch's answer when there is none."""
    return 0
