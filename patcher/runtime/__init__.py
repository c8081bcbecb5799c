"""What ships with a user's program. It needs numpy and ncnn alone."""
