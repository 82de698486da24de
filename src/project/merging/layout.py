"""How peft stores one layer's factors, to and from `LowRank`."""

from dataclasses import dataclass

from torch import Tensor

from project.merging.lowrank import LowRank

PREFIX = "base_model.model."
WRAPPED = ".base_layer"
"""What peft adds to the path of a module when it wraps it."""


@dataclass(frozen=True)
class Layout:
    """All about a layer's factors but their rank and values. Layers with equal layouts can be merged."""

    embedding: bool
    parameter: bool
    """Reached through `target_parameters`."""
    experts: int
    outputs: int
    inputs: tuple[int, ...]
    """(in,), and then a convolution's kernel size."""

    def unpack(self, a: Tensor, b: Tensor) -> LowRank:
        """A is (experts·r, in, *kernel), and B is (out, r·experts, 1…): the experts interleave differently."""
        up = b.reshape(self.outputs, -1, self.experts).permute(2, 0, 1)
        return LowRank(up, a.reshape(self.experts, up.shape[2], -1))

    def pack(self, update: LowRank) -> tuple[Tensor, Tensor]:
        """The inverse of `unpack`."""
        pointwise = [1] * (len(self.inputs) - 1)
        return update.down.reshape(-1, *self.inputs), update.up.permute(1, 2, 0).reshape(self.outputs, -1, *pointwise)


def factor_keys(layer: str, embedding: bool) -> tuple[str, str]:
    """The keys of A and B."""
    a, b = ("lora_embedding_A", "lora_embedding_B") if embedding else ("lora_A.weight", "lora_B.weight")
    return f"{PREFIX}{layer}.{a}", f"{PREFIX}{layer}.{b}"


def bias_key(layer: str) -> str:
    """The key of the bias that `lora_bias` gives to B."""
    return f"{PREFIX}{layer}.lora_B.bias"


def magnitude_key(layer: str) -> str:
    """The key of DoRA's magnitudes."""
    return f"{PREFIX}{layer}.lora_magnitude_vector"


def unwrapped(path: str) -> str:
    """A path as the base model knows it. Several targeted parameters of one module nest their wrappers."""
    return path.replace(WRAPPED, "")
