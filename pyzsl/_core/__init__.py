"""What all trained models share: losses, the loop, checkpoints and storage."""
