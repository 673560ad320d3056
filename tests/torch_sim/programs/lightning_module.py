"""Lightning on two devices of whatever kind there is. The argument is its strategy."""

import sys
import tempfile

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
        self.losses = []

    def training_step(self, batch):
        loss = self.layers(batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.05)

    def on_train_end(self):
        self.print("losses:", self.losses)


if __name__ == "__main__":
    lightning.seed_everything(0)
    batches = torch.utils.data.DataLoader(torch.randn(32, 8), 4, pin_memory=True)
    with tempfile.TemporaryDirectory() as folder:
        options = {"default_root_dir": folder, "enable_progress_bar": False, "max_epochs": 2}
        lightning.Trainer(devices=2, strategy=sys.argv[1], **options).fit(Model(), batches)
