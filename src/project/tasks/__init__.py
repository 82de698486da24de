"""What is trained: each task is a LightningModule, its loss and its scoring."""
