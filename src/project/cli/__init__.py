"""What the commands share: reading the command line, starting Hydra, and reporting mistakes."""
