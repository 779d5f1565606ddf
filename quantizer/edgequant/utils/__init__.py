"""Atomic file writes, torch.distributed, and private upstream APIs."""
