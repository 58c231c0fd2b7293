"""Lightning runs that are stopped and resumed, each with one of the manual's hooks."""

import lightning
import torch

import rollcage


class Model(lightning.LightningModule):
    def __init__(self, batch_size=2):
        super().__init__()
        self.layer, self.batch_size = torch.nn.Linear(1, 1), batch_size

    def train_dataloader(self):
        return rollcage.StatefulDataLoader(range(16), self.batch_size)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        with open(f"seen{self.global_rank}", "a") as seen:
            print(*batch.tolist(), file=seen)
        return self.layer(torch.ones(1)).sum()

    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            self.trainer.save_checkpoint("step2.ckpt")


def resumed(first, second, **options):
    """What rank 0 trained on in the second run, after the first had gone through the epoch."""
    options |= dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **options).fit(first)
    with open("seen0", "w+") as seen:
        lightning.Trainer(accelerator="cpu", max_epochs=1, **options).fit(second, ckpt_path="step2.ckpt")
        return seen.read().splitlines()


def on_two_ranks(hook):
    Model.on_save_checkpoint = hook
    fresh = resumed(Model(), Model(), devices=2, strategy="ddp_fork")
    assert len(fresh) == 2, fresh


def with_another_loader(hook):
    Model.on_load_checkpoint = hook
    fresh = resumed(Model(), Model(batch_size=4))
    assert fresh[0] == "0 1 2 3", fresh
