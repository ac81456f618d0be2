"""Tensors as the arrays that a session takes, and back."""

import numpy as np
import torch


def to_array(x: torch.Tensor) -> np.ndarray:
    return (x.float() if x.dtype is torch.bfloat16 else x).detach().numpy()


def to_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.asarray(array, np.float32 if array.dtype.name == "bfloat16" else None))
