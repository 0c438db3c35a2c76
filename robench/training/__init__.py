"""The one fine-tuning loop. A defense that needs training supplies only its loss."""

from robench.training.contract import Loss, Training, finetune

__all__ = ["Loss", "Training", "finetune"]
