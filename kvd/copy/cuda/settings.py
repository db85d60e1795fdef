"""What an operator can set about CUDA workers."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class CudaSettings:
    cuda_mover: str = field(
        default="auto",
        metadata={
            "help": "what moves a GPU's pages; auto takes the kernel only for runs under 32 KiB",
            "choices": ("auto", "dma", "kernel"),
        },
    )
    cuda_batches: str = field(
        default="on",
        metadata={
            "help": "off makes one call for each copy, for drivers whose batched copies fail",
            "choices": ("on", "off"),
        },
    )
