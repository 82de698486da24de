"""Finding dropout, which transformers' models hold as modules or as plain rates."""

from torch import nn

_RATES = ("attention_dropout", "dropout")


def is_active(root: nn.Module) -> bool:
    """If so, equal inputs can't share their work: their own draws may be all that tells a query from its positive."""
    return root.training and any(
        module.p if isinstance(module, nn.Dropout) else any(vars(module).get(rate) for rate in _RATES)
        for module in root.modules()
    )


def stop_own(model: nn.Module) -> None:
    """An adapter's dropout stays."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and ".lora_dropout." not in name:
            module.p = 0
        for rate in _RATES:
            if isinstance(getattr(module, rate, None), float):
                setattr(module, rate, 0.0)
