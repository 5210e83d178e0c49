"""What a node tells of itself: health, logs and metrics."""
