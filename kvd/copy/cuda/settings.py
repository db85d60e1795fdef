"""What an operator can set about CUDA workers."""

from typing import Literal

from pydantic import BaseModel


class CudaSettings(BaseModel, frozen=True, extra="forbid", use_attribute_docstrings=True):
    cuda_mover: Literal["auto", "dma", "kernel"] = "auto"
    """`dma` or `kernel` forces one way to move a GPU's pages."""
    cuda_batches: bool = True
    """`false` makes one call for each GPU copy, for drivers whose batches crash or hang."""
