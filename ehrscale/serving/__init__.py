"""Fitted features at work outside a batch job."""
