"""Transfers by NCCL or gloo, where a send waits for its receive, in an order that all ranks agree on."""
