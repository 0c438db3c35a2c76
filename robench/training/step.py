"""One optimiser step on a loss: micro-batches, loss scaling, and the sum over processes."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from robench import progress
from robench.errors import CellError, is_out_of_memory
from robench.search import Seeds
from robench.training.contract import Loss, Training
from robench.training.feed import TrainingBatch
from robench.training.memory import largest_batch, room_for_activations

_FIRST_LOSS_SCALE = 2.0**10
_LEAST_LOSS_SCALE = 2.0**-10  # an overflow below this is not float16's doing


class _AsModule(nn.Module):
    """DDP expects one forward pass for each backward pass, and a loss runs the model many times."""

    def __init__(self, loss: Loss, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.loss, self.weights = loss, nn.ParameterList(parameters)

    def forward(self, batch: TrainingBatch, seeds: Seeds) -> Tensor:
        return self.loss(batch, seeds)


class Stepper:
    attacked = False
    """Whether the loss has asked for an attack's gradients."""

    def __init__(self, loss: Loss, training: Training, parameters: list[nn.Parameter]) -> None:
        self.recipe, self.backstage, self.parameters = training.recipe, training.backstage, parameters
        self.optimizer = self.recipe.make_optimizer(parameters)
        self.scaler = torch.amp.GradScaler(
            parameters[0].device.type, _FIRST_LOSS_SCALE, enabled=self.recipe.precision == "fp16"
        )
        size = self.recipe.micro_batch or self.recipe.batch_size
        self.micro_batch = self._largest_batch(loss) if size == "auto" else size
        module = _AsModule(loss, parameters)
        self.loss: nn.Module = module
        if self.backstage.team.size > 1:
            # LLaVA never runs its tower's last block.
            self.loss = DistributedDataParallel(module, find_unused_parameters=bool(self.backstage.heads))

    def step(self, batch: TrainingBatch, seeds: Seeds, lr: float) -> tuple[float, float]:
        """Returns the whole batch's mean loss, and the norm of its gradient."""
        self.optimizer.param_groups[0]["lr"] = lr
        while True:
            try:
                value = self._accumulate(batch, seeds)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                # A loss without micro-batches may tie its samples together. And one process of several cannot go back.
                if not self.recipe.micro_batch or self.micro_batch == 1 or self.backstage.team.size > 1:
                    error.add_note("Lower the defense's micro_batch or batch_size.")
                    raise
                self.micro_batch = max(1, min(self.micro_batch, len(batch)) // 2)
                progress.say(f"Out of memory. Going on with micro-batches of {self.micro_batch}.")
                continue
            self.scaler.unscale_(self.optimizer)
            norm = torch.nn.utils.get_total_norm([each.grad for each in self.parameters if each.grad is not None])
            if norm.isfinite():
                break
            if not self.scaler.is_enabled() or self.scaler.get_scale() <= _LEAST_LOSS_SCALE:
                hint = ", or precision=bf16" if self.scaler.is_enabled() else ""
                raise CellError(f"Training diverged: a loss or a gradient is not finite. Try a lower lr{hint}.")
            # The batch is tried again, not skipped, so that a short run in float16 takes all its steps.
            self.scaler.update(self.scaler.get_scale() / 4)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.backstage.end_step()
        return sum(self.backstage.team.gather([value])), norm.item()

    def _accumulate(self, batch: TrainingBatch, seeds: Seeds) -> float:
        """Back-propagate this process's share of the mean loss, and return that share."""
        self.optimizer.zero_grad()
        self.backstage.start_step()
        total = batch.images.new_zeros(())
        for start in range(0, len(batch), self.micro_batch):
            rows = range(len(batch))[start : start + self.micro_batch]
            more = isinstance(self.loss, DistributedDataParallel) and rows.stop < len(batch)
            with self.loss.no_sync() if more else nullcontext():  # type: ignore[operator]
                value = self.loss(batch[rows], seeds[rows]) * (len(rows) / self.recipe.batch_size)
                total += value.detach()
                # NaN if anything here was not finite. Through the gradients, every process learns of it.
                health = 1 + 0 * sum(self.backstage.gradient_sums, total)
                self.attacked |= bool(self.backstage.gradient_sums)
                self.backstage.gradient_sums.clear()
                self.scaler.scale(value * health * self.backstage.team.size).backward()  # DDP takes the mean
        return total.item()

    def _largest_batch(self, loss: Loss) -> int:
        feed = self.backstage.feed
        room = room_for_activations(feed.load.device)
        return largest_batch(lambda n: loss(*feed.batch([feed.dataset.samples[0]] * n, "memory")), room)
