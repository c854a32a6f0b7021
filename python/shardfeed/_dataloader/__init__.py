"""The drop-in `DataLoader`, its samplers and its state. This runs in the trainer."""
