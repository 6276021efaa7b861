"""The pipeline: requests, replies, scores, outcomes, windows."""
