"""Metrics, ablations, attribution, circuits and faithfulness."""
