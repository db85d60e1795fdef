"""What an operator can set about CUDA workers."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CudaSettings:
    cuda_mover: str = field(default="auto", metadata={"help": "auto, dma or kernel"})
